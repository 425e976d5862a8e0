"""Measures each method's time and bytes per step on a slow link, and prints them as JSON.

    tests/tools/slow-link 100mbit 1,1 python benchmarks/accuracy/link.py > RESULTS/link.json

Bytes are what left the first host, by the kernel's count, so they include every header.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning
import torch._dynamo
import torch.distributed as dist
from tasks import SMALL_TASKS, TASKS
from training import ALL_METHODS, METHODS, ROUND, train

UNMEASURED_STEPS = 12  # DDP rebuilds its buckets, and PowerSGD starts exact
WHOLE_ROUNDS = 16 * ROUND  # steps, in which sync_every measures its error once


def bytes_sent() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if line.strip().startswith("eth0:"))


class Meter(lightning.Callback):
    def __init__(self, unmeasured_steps: int = UNMEASURED_STEPS) -> None:
        self.unmeasured_steps = unmeasured_steps
        self.readings: list[tuple[float, int]] = []
        self.result: dict[str, float] = {}

    def on_train_batch_end(self, *_: Any) -> None:
        self.readings.append((time.perf_counter(), bytes_sent()))

    def on_train_end(self, trainer: lightning.Trainer, task: Any) -> None:
        times, counts = zip(*self.readings[self.unmeasured_steps :], strict=True)
        self.result = {
            "seconds": statistics.median(end - begin for begin, end in itertools.pairwise(times)),
            "mean_seconds": (times[-1] - times[0]) / (len(times) - 1),
            "bytes": (counts[-1] - counts[0]) / (len(counts) - 1),
        }
        if trainer.is_global_zero and hasattr(task, "held_out") and task.device_mesh is None:
            self.result["loss"] = task.held_out()[0]


def measure(task: str, method: str, steps: int, pipe: Connection) -> None:
    train(task, method, 0, steps, meter := Meter())
    dist.destroy_process_group()
    pipe.send(meter.result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=SMALL_TASKS)
    parser.add_argument("--methods", nargs="+", choices=ALL_METHODS, default=[*METHODS])
    parser.add_argument("--steps", type=int, default=UNMEASURED_STEPS + 51)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    results: dict[str, dict[str, Any]] = {task: {} for task in arguments.tasks}
    for task in arguments.tasks:
        TASKS[task].data()
        for method in arguments.methods:
            os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
            ours, theirs = multiprocessing.Pipe(duplex=False)
            steps = UNMEASURED_STEPS + 1 + WHOLE_ROUNDS if method == "sync-warm" else arguments.steps
            fork = multiprocessing.get_context("fork").Process
            (rank := fork(target=measure, args=(task, method, steps, theirs))).start()
            theirs.close()
            results[task][method] = ours.recv()
            rank.join()
    if os.environ["RANK"] == "0":
        print(json.dumps(results))


if __name__ == "__main__":
    main()
