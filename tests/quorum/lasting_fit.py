"""A fit with min_ranks whose ranks meet their fates at given moments. Its files are in the working directory.

python lasting_fit.py STORY runs one of the stories at the end.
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
from support.regression import Model, global_steps, plain
from support.small_fit import QUIET, weights

SAMPLES, SIZE, EPOCHS, HELD_OUT = 40, 7, 3, range(300, 310)
HOOKS = [
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_save_checkpoint",
    "on_train_epoch_end",
    "on_train_end",
]


def expected_weights(epochs=EPOCHS, accumulation=1):
    return plain(global_steps(SAMPLES, SIZE, epochs, accumulation))


def is_first_time(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Fates(pl.Callback):
    """A fate is a rank of the launch, a hook, a step, and a signal, exception or call. Each strikes once.

    `awaits` is a step and a number of ranks. From that step on, the fit dawdles while it has fewer.
    """

    def __init__(self, fates=(), awaits=None):
        self.fates, self.awaits = fates, awaits or (0, 0)

    def setup(self, trainer, *_, **__):
        self.seat = trainer.global_rank

    def call(self, hook, trainer):
        for number, (*moment, fate) in enumerate(self.fates):
            if moment == [self.seat, hook, trainer.global_step] and is_first_time(f"fate-{number}"):
                if isinstance(fate, Exception):
                    raise fate
                fate() if callable(fate) else os.kill(os.getpid(), fate)
        step, ranks = self.awaits
        if hook == "on_train_batch_start" and trainer.global_step >= step and trainer.world_size < ranks:
            Path("dawdling").touch()
            end = time.monotonic() + 60
            while not any(Path().glob("ready-*")) and time.monotonic() < end:
                time.sleep(0.05)
            time.sleep(1)

    def on_fit_start(self, trainer, _module):
        if not is_first_time(f"started-{self.seat}"):
            Path(f"ready-{self.seat}").touch()


for _hook in HOOKS:
    setattr(Fates, _hook, lambda self, trainer, *_, hook=_hook, **__: self.call(hook, trainer))


class Validated(Model):
    def __init__(self):
        super().__init__()
        self.sizes = []  # of the world, in each step

    def on_train_batch_end(self, *_):
        self.sizes.append(self.trainer.world_size)
        self.log("step_", float(self.global_step))

    def validation_step(self, samples):
        self.log("held_out", self(samples), sync_dist=True, batch_size=len(samples))


def make_trainer(fates, strategy=None, callbacks=(), **options):
    strategy = CgxStrategy(**{"bits": 32, "min_ranks": 2, "global_batch_size": SIZE, **(strategy or {})})
    options = {**QUIET, "max_epochs": EPOCHS, "num_sanity_val_steps": 0, **options}
    return pl.Trainer(strategy=strategy, callbacks=[fates, *callbacks], **options)


def fit(_rank, fates=(), awaits=None, strategy=None, options=None):
    trainer = make_trainer(Fates(fates, awaits), strategy, **options or {})
    trainer.fit(model := Validated(), DataLoader(range(SAMPLES), shuffle=True), DataLoader(HELD_OUT, 2))
    return {"weights": weights(model), "sizes": model.sizes, "held_out": trainer.callback_metrics["held_out"]}


def cut_off_this_host():
    rules = """table inet cut {
      chain in { type filter hook input priority 0; iifname eth0 drop; }
      chain out { type filter hook postrouting priority 0; oifname eth0 drop; }
    }"""
    subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)


if __name__ == "__main__":
    death = [(1, "on_after_backward", 4, signal.SIGKILL)]
    stories = {
        "whole": {},
        "self": {"fates": death, "options": {"devices": 3}},
        "srun": {"fates": death, "awaits": (8, 3)},
        "cut": {"fates": [(2, "on_before_backward", 4, cut_off_this_host)]},
    }
    torch.save(fit(None, **stories[sys.argv[1]]), f"result-{os.getpid()}.pt")
