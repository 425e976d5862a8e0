"""A small regression, and the plain arithmetic of one process that every uneven fit must match."""

import os

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_cgx import CgxStrategy
from support.small_fit import QUIET, weights

WIDTH = 6
ROWS = torch.randn(400, WIDTH + 1, generator=torch.Generator().manual_seed(3))


class Net(nn.Module):
    """A batch is the indices of its samples."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, samples):
        rows = ROWS[samples]
        return (self.layers(rows[:, 1:]).squeeze(1) - rows[:, 0]).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Model(Net, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, samples):
        self.seen.append(samples.tolist())
        return self(samples)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return map(torch.tensor, self.batches)


def shard(rank, batches, size=4):
    """Returns batches of samples that no other rank has."""
    return [list(range(100 * rank + size * each, 100 * rank + size * (each + 1))) for each in range(batches)]


def listed(batches, **options):
    return DataLoader([torch.tensor(each) for each in batches], batch_size=None, **options)


def streamed(batches, **options):
    return DataLoader(Stream(batches), batch_size=None, **options)


def steps_of(shards, accumulation=1):
    """Returns the batches of each step of one epoch."""
    starts = range(0, max(map(len, shards)), accumulation)
    return [[batch for each in shards for batch in each[start : start + accumulation]] for start in starts]


def global_steps(samples, size, epochs, accumulation=1, seed=0):
    """In DistributedSampler's order."""
    orders = [
        torch.randperm(samples, generator=torch.Generator().manual_seed(seed + e)) for e in range(epochs)
    ]
    return [[batch.tolist()] for order in orders for batch in order.split(size * accumulation)]


def plain(steps, weight=lambda batch: 1, net=Net):
    """Returns the weights after one process has taken the weighted mean over each step's batches."""
    model = net()
    [optimizer], [config] = model.configure_optimizers()
    for batches in steps:
        optimizer.zero_grad()
        if total := sum(map(weight, batches)):
            losses = [weight(each) * model(torch.tensor(each)) for each in batches if weight(each)]
            (sum(losses) / total).backward()
        optimizer.step()
        config["scheduler"].step()
    return weights(model)


def make_trainer(strategy=None, **options):
    options = {**QUIET, "max_epochs": 2, "num_sanity_val_steps": 0, **options}
    strategy = CgxStrategy(**{"bits": 32, **(strategy or {})})
    return pl.Trainer(strategy=strategy, devices=int(os.environ["WORLD_SIZE"]), **options)


def fit(model, *loaders, ckpt_path=None, **options):
    trainer = make_trainer(**options)
    trainer.fit(model, *loaders, ckpt_path=ckpt_path)
    return trainer


def assert_close(source, expected):
    torch.testing.assert_close(
        source if torch.is_tensor(source) else weights(source), expected, atol=1e-5, rtol=0
    )
