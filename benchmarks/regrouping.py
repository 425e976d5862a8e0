"""What a lost rank costs four ranks of the small GPT, with min_ranks and with a restart from a rescue.

Ranks 0 to 2 are killed in turn, and started again. Rank 3 lives throughout, and reports on each of its steps.
"""

import argparse
import multiprocessing
import os
import random
import socket
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch

from lightning_cgx import CgxStrategy

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from language_model import LanguageModel, windows_of

RANKS, BATCH, DEADLINE = 4, 8, 300


class Report(NamedTuple):
    time: float
    step: int
    ranks: int
    megabytes: float
    descriptors: int


class Model(LanguageModel):
    """Rounding differs with the number of ranks, and ReLU and AdamW would magnify it."""

    def __init__(self, reports: Any, enough: Any, trains_apart: bool) -> None:
        super().__init__()
        self.reports, self.enough, self.trains_apart = reports, enough, trains_apart
        for block in self.blocks:
            block.activation = torch.nn.functional.gelu

    def on_train_batch_end(self, *_: object) -> None:
        if self.reports:
            memory = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
            counts = self.global_step, self.trainer.world_size, memory, len(os.listdir("/proc/self/fd"))
            self.reports.put(Report(time.monotonic(), *counts))
            self.trainer.should_stop = self.enough.is_set()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.trains_apart:
            return super().configure_optimizers()
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)


def train(rank: int, job: "Job") -> None:
    variables = {"RANK": rank, "WORLD_SIZE": RANKS, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": job.port}
    os.environ.update({name: str(each) for name, each in variables.items()})
    os.dup2(os.open(job.directory / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    pl.seed_everything(0, verbose=False)
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = CgxStrategy(**{"bits": 32, "global_batch_size": BATCH, **job.arguments})
    trainer = pl.Trainer(
        strategy=strategy, accelerator="cpu", max_steps=job.steps, limit_val_batches=0, **quiet
    )
    model = Model(job.reports if rank == RANKS - 1 else None, job.enough, "sync_every" in job.arguments)
    trainer.fit(model, windows_of(text[: (split := len(text) * 9 // 10)], 40_000))
    loss = model.loss(windows_of(text[split:], 256).dataset[:][0]).item()
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    torch.save((trainer.global_step, weights, loss), job.directory / f"{rank}.pt")


class Job:
    """With "forkserver", a process starts without importing anything."""

    def __init__(self, directory: Path, method: str, steps: int = 10**6, **arguments: object) -> None:
        self.directory, self.method, self.steps, self.arguments = directory, method, steps, arguments
        context = multiprocessing.get_context(method)
        self.reports, self.enough = context.Queue(), context.Event()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start(self, rank: int) -> Any:
        process = multiprocessing.get_context(self.method).Process(
            target=train, args=(rank, self), daemon=True
        )
        process.start()
        return process

    def next_step(self, is_wanted: Callable[[Report], bool]) -> Report:
        while not is_wanted(report := self.reports.get(timeout=DEADLINE)):
            pass
        return report

    def finish(self, processes: list[Any]) -> tuple[int, torch.Tensor, float]:
        while processes[-1].is_alive():  # it cannot end before its reports are read
            time.sleep(0.1) if self.reports.empty() else self.reports.get()
        for each in processes:
            each.join(DEADLINE)
        return torch.load(self.directory / f"{RANKS - 1}.pt")


def kill_and_return(directory: Path, kills: int, steps_between: int, **arguments: object) -> None:
    job, draw, pauses, reports = (
        Job(directory, "forkserver", min_ranks=2, **arguments),
        random.Random(0),
        [],
        [],
    )
    processes = [job.start(rank) for rank in range(RANKS)]
    for kill in range(kills + 1):
        first = job.next_step(lambda each: each.ranks == RANKS)
        reports.append(job.next_step(lambda each, first=first: each.step > first.step + steps_between))
        if kill < kills:
            time.sleep(draw.uniform(0, 0.2))
            processes[victim := kill % (RANKS - 1)].kill()
            killed = time.monotonic()
            pauses.append(job.next_step(lambda each: each.ranks < RANKS).time - killed)
            processes[victim].join()
            processes[victim] = job.start(victim)
    job.enough.set()
    steps, weights, loss = job.finish(processes)
    unbroken = Job(directory, "forkserver", steps, **arguments)
    _, expected, unbroken_loss = unbroken.finish([unbroken.start(rank) for rank in range(RANKS)])
    print(
        f"from a kill to the next step's end: {statistics.median(pauses):.2f} s, at most {max(pauses):.2f} s"
    )
    for kill in range(0, kills + 1, max(1, kills // 5)):
        print(
            f"after {kill} returns: {reports[kill].megabytes:.0f} MB, {reports[kill].descriptors} descriptors"
        )
    print(
        f"after {steps} steps, the weights are within {(weights - expected).abs().max():.1e} of the unbroken"
    )
    print(f"the held-out loss is {loss:.4f}, and {unbroken_loss:.4f} in the unbroken run")


def kill_and_restart(directory: Path) -> None:
    job = Job(directory, "spawn", rescue_dir=directory / "rescue")
    processes = [job.start(rank) for rank in range(RANKS)]
    job.next_step(lambda each: each.step > 5)
    processes[1].kill()
    killed = time.monotonic()
    for each in processes:
        each.join(DEADLINE)
    job = Job(directory, "spawn", rescue_dir=directory / "rescue")
    processes = [job.start(rank) for rank in range(RANKS)]
    print(f"the same with a restart, and no queue to wait in: {job.next_step(bool).time - killed:.1f} s")
    job.enough.set()
    job.finish(processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--apart", action="store_true", help="three kills under sync_every=16, with AdamW")
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["torch._dynamo", "lightning.pytorch", "lightning_cgx"])
    directory = Path(tempfile.mkdtemp(prefix="regrouping-"))
    print(f"the ranks' logs are in {directory}", flush=True)
    if options.apart:
        return kill_and_return(directory, 3, 120, sync_every=16, sync_warmup=50, bits=2)
    kill_and_return(directory, options.kills, 2)
    kill_and_restart(directory)


if __name__ == "__main__":
    main()
