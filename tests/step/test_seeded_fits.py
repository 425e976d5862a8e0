"""Set-ups drawn from seeds: exact gradients are stock DDP's, and any uneven fit is that of one process."""

import dataclasses
import functools
import os
import random
from unittest import mock

import pytest
import torch
from lightning.fabric import Fabric

from lightning_cgx import CgxStrategy, fabric
from support import regression, small_fit
from support.regression import assert_close, listed, plain, shard, steps_of, streamed
from support.small_fit import launch, stock, weights
from support.workflows import WORKFLOWS

OPTIONS = {
    "accumulate_grad_batches": [1, 2, 3],
    "gradient_clip_val": [None, 0.1],
    "precision": ["32-true", "64-true", "bf16-mixed", "bf16-true"],
    "limit_train_batches": [1.0, 3],
    "max_steps": [-1, 3],
    "reload_dataloaders_every_n_epochs": [0, 1],
}
DDP_OPTIONS = {
    "gradient_as_bucket_view": [False, True],
    "find_unused_parameters": [False, True],
    "broadcast_buffers": [False, True],
    "bucket_cap_mb": [0.03, 25],
}
MODELS = ["clipping", "two-optimizers", "unused", "frozen", "tied", "channels-last"]


def beside_stock_ddp(_rank, seeds):
    for seed in seeds:
        choose, workflow = random.Random(seed).choice, WORKFLOWS[MODELS[seed % len(MODELS)]]
        options = {name: choose(values) for name, values in OPTIONS.items()}
        arguments = {name: choose(values) for name, values in DDP_OPTIONS.items()} | workflow.ddp
        optimizer, results = choose([small_fit.sgd, small_fit.adam]), []
        for strategy in functools.partial(CgxStrategy, bits=32), stock:
            model = workflow.model()
            model.make_optimizer = optimizer
            if not model.automatic_optimization:
                options |= {"accumulate_grad_batches": 1, "gradient_clip_val": None}
            with mock.patch.dict(os.environ):  # Lightning's own environment removes WORLD_SIZE
                results.append(weights(small_fit.fit(strategy(**arguments), model, **options)))
        assert torch.equal(*results), (seed, type(model), options, arguments)


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.slow)], ids=str)
def test_exact_gradients_give_the_bits_of_stock_ddp(seeds):
    launch(beside_stock_ddp, 2, seeds)  # more ranks would add in another order than Gloo's


@dataclasses.dataclass
class Uneven:
    shards: list
    skipped: set  # the first samples of batches
    weighs: bool
    accumulation: int
    make_loader: object
    arguments: dict

    def weight(self, batch):
        return 0 if batch[0] in self.skipped else len(batch) if self.weighs else 1


def draw(seed, ranks):
    chance = random.Random(seed)
    lengths = [chance.randint(0, 6) for _ in range(ranks)]
    lengths[chance.randrange(ranks)] += 1
    shards = [[batch[: chance.randint(1, 4)] for batch in shard(*each)] for each in enumerate(lengths)]
    skipping = chance.choice([0, 0.3])
    return Uneven(
        shards,
        skipped={batch[0] for each in shards for batch in each if chance.random() < skipping},
        weighs=chance.random() < 0.5,
        accumulation=chance.randint(1, 3),
        make_loader=chance.choice([listed, streamed]),
        arguments={name: chance.choice(values) for name, values in DDP_OPTIONS.items()},
    )


def with_trainer(rank, case):
    class Model(regression.Model):
        def training_step(self, samples):
            if case.weighs:
                self.trainer.strategy.set_batch_weight(len(samples))
            return None if samples[0].item() in case.skipped else self(samples)

    options = {"accumulate_grad_batches": case.accumulation, "use_distributed_sampler": False}
    regression.fit(model := Model(), case.make_loader(case.shards[rank]), strategy=case.arguments, **options)
    return model


def with_fabric(rank, case):
    strategy = fabric.CgxStrategy(bits=32, **case.arguments)
    runner = Fabric(accelerator="cpu", devices=len(case.shards), strategy=strategy)
    runner.launch()
    [optimizer], [config] = (net := regression.Net()).configure_optimizers()
    model, optimizer = runner.setup(net, optimizer)
    loader = runner.setup_dataloaders(case.make_loader(case.shards[rank]), use_distributed_sampler=False)
    for _ in range(2):
        for index, samples in enumerate(loader):
            first = index - index % case.accumulation
            batches = min(case.accumulation, max(map(len, case.shards)) - first)  # of this step
            steps = index == first + batches - 1
            with runner.no_backward_sync(model, enabled=not steps):
                if case.weighs or case.skipped:
                    strategy.set_batch_weight(case.weight(samples.tolist()))
                runner.backward(model(samples) / batches)
            if steps:
                optimizer.step()
                optimizer.zero_grad()
                config["scheduler"].step()
    return net


def beside_one_process(rank, seeds):
    for seed in seeds:
        case = draw(seed, int(os.environ["WORLD_SIZE"]))
        expected = plain(steps_of(case.shards, case.accumulation) * 2, case.weight)
        for train in with_trainer, with_fabric:
            try:
                assert_close(train(rank, case), expected)
            except Exception as error:
                raise AssertionError(f"seed {seed}, {train.__name__}: {case}") from error


@pytest.mark.parametrize(
    ("ranks", "seeds"),
    [
        pytest.param(2, range(4), marks=pytest.mark.smoke),
        pytest.param(2, range(4, 50), marks=pytest.mark.slow),
        pytest.param(3, range(50, 100), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_uneven_fits_give_the_weights_of_one_process(ranks, seeds):
    launch(beside_one_process, ranks, seeds)
