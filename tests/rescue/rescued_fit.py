"""A fit with a rescue_dir, which leaves its progress and its result in a directory.

python rescued_fit.py DIRECTORY: Slurm takes the job back, or the signal in MISHAP strikes this torchrun node.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_cgx import CgxStrategy
from support.regression import Model, global_steps, listed
from support.small_fit import QUIET, weights

SAMPLES, SIZE, EPOCHS = 40, 7, 4


def steps(accumulation=1):
    return global_steps(SAMPLES, SIZE, EPOCHS, accumulation)


class Struck(Model):
    """Calls `strike(moment, step)` all through a step."""

    def __init__(self, directory, strike):
        super().__init__()
        self.directory, self.strike = directory, lambda moment: strike(moment, self.global_step)

    def training_step(self, samples):
        self.strike("forward")
        return super().training_step(samples)

    def on_after_backward(self):
        self.strike("backward")

    def on_before_optimizer_step(self, _optimizer):
        self.strike("optimizer")

    def on_train_batch_end(self, *_):
        (self.directory / f"step-{self.global_step}").touch()
        self.strike("end")

    def validation_step(self, samples):
        self.strike("validation")
        self.log("held_out", self(samples), sync_dist=True)

    def on_train_end(self):
        if self.global_rank == 0:
            torch.save(weights(self), self.directory / "weights.pt")


class Manual(Struck):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, samples):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(samples))
        self.optimizers().step()
        self.strike("between")
        self.trainer.strategy.barrier()
        self.lr_schedulers().step()


def fit(directory, strike=lambda *_: None, *, model=Struck, samples=SAMPLES, size=SIZE, workers=0, **options):
    """Returns the trainer."""
    strategy = CgxStrategy(bits=32, global_batch_size=size, rescue_dir=directory / "rescue")
    options = {**QUIET, "max_epochs": EPOCHS, "num_sanity_val_steps": 0, **options}
    trainer = pl.Trainer(strategy=strategy, **options)
    context = "fork" if workers else None
    loader = DataLoader(range(samples), shuffle=True, num_workers=workers, multiprocessing_context=context)
    trainer.fit(model(directory, strike), loader, listed([[0], [1], [2]]))
    return trainer


def main():
    directory = Path(sys.argv[1])

    def strike(*now):
        if now != ("forward", 9) or (directory / "struck").exists():
            return
        if torch.distributed.get_world_size() == 1:
            time.sleep(60)  # torchrun starts anew when the other node has come
        elif "SLURM_JOB_ID" in os.environ and torch.distributed.get_rank() == 0:
            (directory / "struck").touch()
            subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
            time.sleep(3)
        elif name := os.environ.get("MISHAP"):
            (directory / "struck").write_text(str(os.getpid()))
            for process in (os.getppid(), os.getpid()):
                os.kill(process, signal.Signals[name])

    fit(directory, strike)


if __name__ == "__main__":
    main()
