"""Ranks that use different parameters get one process's weights, or an error that names the modules."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_cgx import CgxShardedStrategy, fabric
from sharded.blocks import needs_custom_collectives, whole
from support.hosts import run_on_hosts
from support.regression import listed
from support.small_fit import QUIET, launch

pytestmark = needs_custom_collectives

ROWS = torch.randn(4, 5, 32, generator=torch.Generator().manual_seed(0))
# For each batch, each rank's expert. Some are used by one rank, some by all, and some by none for a while.
ROUTES = [[0, 1, 1, 0], [1, 1, 1, 1], [2, 0, 1, 1], [0, 0, 0, 2], [1, 0, 0, 0], [0, 1, 0, 0]]


def expert():
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh())


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.choices = nn.ModuleList(expert() for _ in range(4))

    def forward(self, values, choice):
        return values + self.choices[choice](values)


class Mixture(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.experts = nn.ModuleList(expert() for _ in range(3))
        self.outputs = nn.ModuleDict({name: nn.Linear(32, 32) for name in "abc"})

    def forward(self, batch):
        rank, choice = batch.tolist()
        values = self.layers[1](self.layers[0](ROWS[rank], choice), 2 - choice)
        return self.outputs["abc"[choice]](self.experts[choice](values)).square().mean()

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):  # which would move a parameter whose gradient is zero
        return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.5, weight_decay=0.1)


def batches_of(rank):
    return listed([[rank, each[rank]] for each in ROUTES])


def alone(ranks, accumulation):
    optimizer = (model := Mixture()).configure_optimizers()
    for count, batches in enumerate(zip(*map(batches_of, range(ranks)), strict=True), 1):
        (sum(map(model, batches)) / ranks / accumulation).backward()
        if count % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    return whole(model)


def with_trainer(rank, arguments, accumulation, model=None):
    options = {"accumulate_grad_batches": accumulation, "use_distributed_sampler": False, **QUIET}
    trainer = pl.Trainer(strategy=CgxShardedStrategy(**arguments), max_epochs=1, **options)
    trainer.fit(model := model or Mixture(), batches_of(rank))
    return model


def with_fabric(rank, arguments, accumulation):
    runner = Fabric(accelerator="cpu", strategy=fabric.CgxShardedStrategy(**arguments))
    runner.launch()
    model, optimizer = runner.setup(module := Mixture(), module.configure_optimizers())
    for count, batch in enumerate(batches_of(rank), 1):
        with runner.no_backward_sync(model, enabled=count % accumulation > 0):
            runner.backward(model(batch) / accumulation)
        if count % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    return module


def route(rank, ranks, cases):
    for train, arguments, accumulation in cases:
        model = train(rank, arguments, accumulation)
        error = (whole(model) - alone(ranks, accumulation)).abs().max()
        assert error < (1e-5 if arguments["bits"] == 32 else 2e-3), (train, arguments, accumulation, error)
        assert [name for name, each in model.named_modules() if hasattr(each, "unshard")][1:] == [
            "layers.0",
            "layers.1",
        ]


def test_ranks_may_route_to_different_experts():
    exact = {"bits": 32}
    cases = [
        (with_trainer, exact, 1),
        (with_trainer, {"bits": 8, "shard_size": 1}, 2),
        (with_fabric, exact, 2),
    ]
    launch(route, 2, 2, cases)


@pytest.mark.slow
def test_they_may_on_any_layout_and_with_any_accumulation():
    cases = [
        (train, {"bits": bits, "shard_size": size}, accumulation)
        for train in (with_trainer, with_fabric)
        for bits, size, accumulation in [(32, 2, 1), (32, 2, 3), (32, 4, 2), (8, 2, 2), (8, 4, 1), (8, 4, 3)]
    ]
    run_on_hosts(route, [2, 2], 4, cases, backend=None)


class EachExpertSharded(Mixture):
    def configure_model(self):
        for each in self.experts:
            fully_shard(each, mesh=self.device_mesh["replicate", "shard"])

    def validation_step(self, batch):
        self(batch)


def shard_each_expert(rank, shard_size, fits):
    if fits:
        with_trainer(rank, {"bits": 32, "shard_size": shard_size}, 1, EachExpertSharded())
    else:
        trainer = pl.Trainer(strategy=CgxShardedStrategy(), use_distributed_sampler=False, **QUIET)
        trainer.validate(EachExpertSharded(), batches_of(rank))


@pytest.mark.parametrize(
    ("shard_size", "fits"), [(2, True), (1, True), pytest.param(2, False, marks=pytest.mark.slow)]
)
def test_ranks_that_run_different_sharded_modules_are_told_which_and_the_fix(start, shard_size, fits):
    job = start(shard_each_expert, [2], shard_size, fits, backend=None)
    for error in map(job.error, range(2)):
        assert all(each in error for each in ("'experts.0'", "'experts.1'", "give fully_shard only")), error
