"""Each ordinary way to use the Trainer, beside stock DDP."""

import functools

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision

from lightning_cgx import CgxStrategy
from support.small_fit import (
    BATCHES,
    QUIET,
    Layers,
    Model,
    adam,
    assert_identical,
    fit,
    launch,
    loader,
    ratio,
    squared_error,
    stock,
    weights,
)
from support.workflows import WORKFLOWS


def three_fits(rank, name):
    workflow = WORKFLOWS[name]
    dtype = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(name)
    start = weights(workflow.model().to(dtype) if dtype else workflow.model())
    compressed, exact, reference = (
        fit(make(**workflow.ddp), workflow.model(), **workflow.trainer)
        for make in (CgxStrategy, functools.partial(CgxStrategy, bits=32), stock)
    )
    update = weights(reference) - start
    assert squared_error(weights(exact) - start, update) <= workflow.rounding
    assert 1e-4 < squared_error(weights(compressed) - start, update) < 0.03
    stats = compressed.strategy.stats()
    assert stats["steps"] == workflow.steps
    assert ratio(stats) > workflow.least_ratio
    assert {name: stats["parameters"].get(name, {}).get("bits") for name in workflow.bits} == workflow.bits
    return weights(compressed)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("compiled" in name)) for name in WORKFLOWS]
)
def test_trains_as_stock_ddp_does(name):
    if name == "complex" and torch.__version__ < "2.8":
        pytest.skip("stock DDP cannot broadcast complex parameters over Gloo")
    assert_identical(launch(three_fits, 2, name))


def rerun_and_compare(rank):
    first, again = fit(CgxStrategy()), fit(CgxStrategy(bucket_cap_mb=0.03))
    assert_identical([weights(first), weights(again)])
    torch.testing.assert_close(weights(fit(CgxStrategy(bits=32))), weights(fit(stock())), rtol=0, atol=1e-6)
    return weights(first)


@pytest.mark.parametrize("world_size", [pytest.param(2, marks=pytest.mark.smoke), 3, 4])
def test_replicas_and_reruns_are_identical_whatever_the_buckets(world_size):
    assert_identical(launch(rerun_and_compare, world_size))


def alone(rank):
    trainer = fit(CgxStrategy(bits=1))
    assert_identical([weights(trainer), weights(fit(stock()))])
    stats = trainer.strategy.stats()
    assert ratio(stats) == 1
    assert all(each == {"bits": 32, "error": 0} for each in stats["parameters"].values())


def test_one_process_changes_no_gradient():
    launch(alone, 1)


def in_float64(rank):
    trainer = fit(CgxStrategy(), precision="64-true")
    torch.testing.assert_close(
        weights(trainer), weights(fit(stock(), precision="64-true")), rtol=0, atol=1e-13
    )
    assert {each["bits"] for each in trainer.strategy.stats()["parameters"].values()} == {32}


def test_float64_is_exact():
    launch(in_float64, 3)


class Overflowing(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1e30 if self.global_rank == 1 and batch_idx in (0, 2) else 1)

    def on_train_batch_start(self, *_):
        self.before = weights(self)

    def on_train_batch_end(self, _outputs, _batch, batch_idx):
        assert torch.equal(weights(self), self.before) == (batch_idx in (0, 2))


def overflow_twice(rank, bits):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    precision = MixedPrecision("16-mixed", "cpu", scaler)
    trainer = fit(CgxStrategy(bits=bits), Overflowing(adam), plugins=precision, max_epochs=1)
    assert scaler.get_scale() == 256
    assert trainer.strategy.stats()["parameters"]["head.weight"]["error"] is None  # measured at step 0
    return weights(trainer)


@pytest.mark.parametrize("bits", [4, 2])
def test_an_overflow_on_one_rank_makes_all_skip_the_step(bits):
    assert_identical(launch(overflow_twice, 2, bits))


class EveryStage(Layers):
    def validation_step(self, batch):
        self.log("rank", float(self.global_rank), sync_dist=True)
        self.log("loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])


def every_stage(rank, package_name):
    if package_name == "pytorch_lightning":
        import pytorch_lightning as package

        from lightning_cgx.pytorch_lightning import CgxStrategy as Strategy
    else:
        import lightning.pytorch as package

        Strategy = CgxStrategy
    model = type("Module", (EveryStage, package.LightningModule), {})()
    trainer = package.Trainer(strategy=Strategy(), devices=2, max_epochs=3, **QUIET)
    (before,) = trainer.validate(model, loader(), verbose=False)
    trainer.fit(model, loader(), loader())
    (after,) = trainer.test(model, loader(), verbose=False)
    assert after["rank"] == 0.5
    assert after["loss"] < 0.95 * before["loss"]
    assert len(trainer.predict(model, loader())) == BATCHES
    assert dist.get_backend() == "cgx"
    assert ratio(trainer.strategy.stats()) > 6
    return weights(model)


def test_both_packages_validate_fit_test_and_predict_alike():
    env = {"CGX_COMPRESSION_QUANTIZATION_BITS": "4"}  # which must not reach the metrics
    assert_identical(
        [
            each
            for name in ("lightning", "pytorch_lightning")
            for each in launch(every_stage, 2, name, env=env)
        ]
    )


def fit_twice(rank):
    model = Model()
    trainer = Trainer(strategy=CgxStrategy(), devices=2, max_epochs=2, **QUIET)
    trainer.fit(model, loader())
    model.head.requires_grad_(False)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, loader())
    stats = trainer.strategy.stats()
    assert stats["steps"] == BATCHES
    assert "embedding.weight" in stats["parameters"] and "head.weight" not in stats["parameters"]
    return weights(model)


def test_a_second_fit_starts_afresh():
    assert_identical(launch(fit_twice, 2))
