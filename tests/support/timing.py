"""A model with planted delays, a slow link, and what a run prints about them."""

import logging.handlers
import os
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from support.hosts import require_namespaces
from support.mpirun import run_to_end

SLOW_LINK = Path(__file__).parents[1] / "tools" / "slow-link"
DELAY = 0.15


class Delayed(pl.LightningModule):
    def __init__(self, data=0.0, compute=0.0, width=64, buffers=0):
        super().__init__()
        self.data, self.compute, self.layer = data, compute, nn.Linear(width, width)
        self.register_buffer("mask", torch.ones(buffers) if buffers else None)

    def forward(self, batch):
        time.sleep(self.compute)
        return self.layer(batch).square().mean()

    def collate(self, rows):
        time.sleep(self.data)
        return torch.randn(len(rows), self.layer.in_features)

    def train_dataloader(self):
        return DataLoader(range(400), collate_fn=self.collate)

    def training_step(self, batch):
        return self(batch)

    def val_dataloader(self):
        return DataLoader(range(2))

    def validation_step(self, _batch):
        time.sleep(2 * DELAY)  # which is no part of a step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def listen():
    handler = logging.handlers.BufferingHandler(1000)
    for name in "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_cgx":
        logging.getLogger(name).addHandler(handler)
    return lambda: "\n".join(dict.fromkeys(each.getMessage() for each in handler.buffer))


def on_a_slow_link(rate, layout, *arguments, **variables):
    require_namespaces()
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    variables["PYTHONPATH"] = path
    done = run_to_end([SLOW_LINK, rate, layout, sys.executable, *arguments], env=variables)
    assert done.returncode == 0, done.stderr
    return done.stdout
