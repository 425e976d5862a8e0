"""Trains each task with each method on the same seeds, and writes one JSON file a run.

    python benchmarks/accuracy/paired.py RESULTS

A run that is already in RESULTS is not repeated.
"""

import argparse
import json
import multiprocessing
import multiprocessing.connection
import os
import socket
from pathlib import Path
from typing import Any

import lightning
import torch._dynamo
import torch.distributed as dist
from tasks import SMALL_TASKS, TASKS
from training import ALL_METHODS, METHODS, train


class Evaluation(lightning.Callback):
    def __init__(self) -> None:
        self.curve: list[dict[str, float]] = []

    def on_train_start(self, trainer: lightning.Trainer, task: Any) -> None:
        self.on_train_batch_end(trainer, task)

    def on_train_batch_end(self, trainer: lightning.Trainer, task: Any, *_: Any) -> None:
        steps = [trainer.max_steps * fifths // 5 for fifths in task.evaluated_fifths]
        if trainer.global_step not in steps[len(self.curve) :]:
            return
        if hasattr(trainer.strategy, "synchronize"):
            trainer.strategy.synchronize()
        loss, accuracy = task.held_out() if trainer.is_global_zero or task.device_mesh else (0, 0)
        step = trainer.global_step * trainer.accumulate_grad_batches
        self.curve.append({"step": step, "loss": loss, "accuracy": accuracy})


def rank_main(
    rank: int, port: int, task: str, method: str, seed: int, options: argparse.Namespace, result: Path
) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(options.ranks), LOCAL_WORLD_SIZE=str(options.ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    evaluation = Evaluation()
    train(task, method, seed, options.steps, evaluation, options.rate_factor)
    dist.destroy_process_group()
    if rank == 0:
        result.write_text(
            json.dumps({"task": task, "method": method, "seed": seed, "curve": evaluation.curve})
        )


def run(task: str, method: str, seed: int, options: argparse.Namespace) -> None:
    result = options.results / f"{task}_{method}_{seed}.json"
    if result.exists():
        return
    TASKS[task].data()  # once, before the forks
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork").Process
    ranks = [
        fork(target=rank_main, args=(rank, port, task, method, seed, options, result), daemon=True)
        for rank in range(options.ranks)
    ]
    for rank in ranks:
        rank.start()
    while any(rank.is_alive() for rank in ranks) and not any(rank.exitcode for rank in ranks):
        multiprocessing.connection.wait([rank.sentinel for rank in ranks if rank.is_alive()], timeout=1)
    if any(rank.exitcode for rank in ranks):
        for rank in ranks:
            rank.kill()
        raise SystemExit(f"{result.stem} failed")
    print(result.stem, json.loads(result.read_text())["curve"][-1], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=SMALL_TASKS)
    parser.add_argument("--methods", nargs="+", choices=ALL_METHODS, default=[*METHODS])
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rate-factor", type=float, default=1, help="on the learning rate")
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for seed in range(arguments.seeds):
        for task in arguments.tasks:
            for method in arguments.methods:
                run(task, method, seed, arguments)


if __name__ == "__main__":
    main()
