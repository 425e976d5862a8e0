"""Checkpoints: a resumed run repeats an unbroken one, and nothing ties a checkpoint to this package."""

import functools
import zipfile

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_cgx import CgxStrategy, fabric
from support.small_fit import (
    BATCHES,
    Model,
    adam,
    assert_identical,
    fabric_run,
    fit,
    launch,
    own_batches,
    stock,
    weights,
)
from support.workflows import Convolving, TwoOptimizers

RUNS = {
    "default": (Model, {}, {}),
    "convolving": (Convolving, {"bits": 2, "bucket_cap_mb": 0.03}, {}),
    "accumulation": (Model, {"bits": 2}, {"accumulate_grad_batches": 3}),
    "two-optimizers": (TwoOptimizers, {"bits": 2, "find_unused_parameters": True}, {}),
}


def break_and_resume(rank, name, folder):
    model, arguments, options = RUNS[name]
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    unbroken = fit(
        CgxStrategy(**arguments),
        model(adam),
        callbacks=saver,
        enable_checkpointing=True,
        max_epochs=3,
        **options,
    )
    for epoch in 0, 1:
        path = folder / f"epoch={epoch}.ckpt"
        resumed = fit(CgxStrategy(**arguments), model(adam), ckpt_path=path, max_epochs=3, **options)
        assert resumed.strategy.stats()["steps"] == unbroken.strategy.stats()["steps"] * (2 - epoch) // 3
        assert_identical([weights(unbroken), weights(resumed)])


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_is_identical_to_an_unbroken_one(name, tmp_path):
    launch(break_and_resume, 3 if name == "convolving" else 2, name, tmp_path)


class DataByStep(Model):
    """Stands in for a data loader that can resume within an epoch."""

    def training_step(self, _batch):
        return self.loss(own_batches(self.global_rank)[self.global_step % BATCHES])


def resume_within_an_epoch(rank, folder):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    run = functools.partial(fit, max_epochs=-1, max_steps=7)
    unbroken = run(CgxStrategy(bits=2), DataByStep(adam), callbacks=saver, enable_checkpointing=True)
    resumed = run(CgxStrategy(bits=2), DataByStep(adam), ckpt_path=folder / "step=3.ckpt")
    assert_identical([weights(unbroken), weights(resumed)])


def test_a_run_resumes_within_an_epoch(tmp_path):
    launch(resume_within_an_epoch, 2, tmp_path)


def save_both(rank, folder):
    fit(CgxStrategy(bits=2), Model(adam), max_epochs=1).save_checkpoint(folder / "cgx.ckpt")
    fit(stock(), Model(adam), max_epochs=1).save_checkpoint(folder / "stock.ckpt")


def resume_each_under_the_other(rank, folder):
    here = fit(CgxStrategy(bits=2), Model(adam), ckpt_path=folder / "stock.ckpt")
    there = fit(stock(), Model(adam), ckpt_path=folder / "cgx.ckpt")
    assert here.global_step == there.global_step == 2 * BATCHES
    assert here.strategy.stats()["steps"] == BATCHES
    return weights(here)


def test_checkpoints_move_between_strategies_and_world_sizes(tmp_path):
    launch(save_both, 2, tmp_path)
    ours, theirs = (torch.load(tmp_path / f"{name}.ckpt", weights_only=True) for name in ("cgx", "stock"))
    assert ours.keys() - {"lightning_cgx"} == theirs.keys()
    with zipfile.ZipFile(tmp_path / "cgx.ckpt") as archive:
        (pickled,) = [name for name in archive.namelist() if name.endswith("data.pkl")]
        assert b"lightning_cgx." not in archive.read(pickled)  # no class of ours
    assert_identical(launch(resume_each_under_the_other, 3, tmp_path))


def resume_in_fabric(rank, folder):
    strategy = functools.partial(fabric.CgxStrategy, bits=2)
    unbroken, _ = fabric_run(strategy(), range(6))
    fabric_run(strategy(), range(3), save=folder / "ours")
    resumed, remainder = fabric_run(strategy(), range(3, 6), load=folder / "ours")
    assert_identical([unbroken, resumed])
    assert remainder == {}

    _, remainder = fabric_run(FabricDDPStrategy(), range(3, 4), load=folder / "ours", save=folder / "stock")
    assert remainder == {"lightning_cgx": {"version": 3, "step": 3}}  # the stored format
    fabric_run(strategy(), range(4, 6), load=folder / "stock")

    if rank == 0:
        torch.save({**torch.load(folder / "ours"), "lightning_cgx": {"version": 4}}, folder / "newer")
    dist.barrier()
    with pytest.raises(ValueError, match="has version 4"):
        fabric_run(strategy(), [], load=folder / "newer")


def test_fabric_resumes_exactly_and_shares_checkpoints_with_stock_ddp(tmp_path):
    launch(resume_in_fabric, 2, tmp_path)
