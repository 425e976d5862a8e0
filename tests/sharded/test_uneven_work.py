"""A sharded fit takes weights, unequal shards and global batches as a replicated one does."""

import math
import os
import time

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

from faults.jobs import await_marks, mark
from lightning_cgx import CgxShardedStrategy, fabric
from sharded.blocks import needs_custom_collectives, whole
from support.regression import Model, Net, assert_close, global_steps, plain, shard, steps_of, streamed
from support.small_fit import QUIET, launch

pytestmark = needs_custom_collectives

LENGTHS = 4, 0, 1, 3


class Weighing(Model):
    def training_step(self, samples):
        self.trainer.strategy.set_batch_weight(len(samples))
        return self(samples)


class Dawdling(Model):
    def training_step(self, samples):
        time.sleep(0.005 * len(samples) * (self.global_rank == 0))
        return super().training_step(samples)


class Drifting(Model):
    def on_train_batch_end(self, *_):
        self.layers[0].weight.data.mul_(1 + 0.1 * (self.global_rank >= 2))


class TwoHeads(Model):
    """Only rank 0's first batch uses the spare head, and it is lent to the rank that has none."""

    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Linear(4, 4)

    def training_step(self, samples):
        return self(samples) + (self.spare(torch.ones(4)).sum() if samples[0] == 0 else 0)

    def on_train_batch_end(self, *_):
        self.seen.append(whole(self.spare).tolist())


def _fit(model, loader, accumulation=1, **arguments):
    strategy = CgxShardedStrategy(**{"bits": 32, "shard_size": 2, **arguments})
    trainer = pl.Trainer(
        strategy=strategy, devices=4, max_epochs=2, accumulate_grad_batches=accumulation, **QUIET
    )
    trainer.fit(model, loader)
    return whole(model)


def _fit_unevenly(rank):
    shards = [shard(each, length, 1 + each) for each, length in enumerate(LENGTHS)]
    for size, accumulation in [(2, 1), (4, 2)]:
        weights = _fit(Model(), streamed(shards[rank]), accumulation, shard_size=size)
        assert_close(weights, plain(steps_of(shards, accumulation) * 2))
    assert_close(_fit(Weighing(), streamed(shards[rank]), 2), plain(steps_of(shards, 2) * 2, len))
    _fit(model := TwoHeads(), streamed(shard(rank, (1, 0, 3, 3)[rank])))
    assert model.seen[0] == model.seen[2] != model.seen[3]
    with pytest.raises(RuntimeError, match=r"layers\.0\.weight"):
        _fit(Drifting(), streamed(shard(rank, 3)))


@pytest.mark.slow
def test_the_trainer_gives_the_weights_of_one_process_and_finds_drift():
    launch(_fit_unevenly, 4)


class Skipping(Model):
    """Rank 1's first batch is bad, and so is every rank's second."""

    def training_step(self, samples):
        loss = self(samples) * (math.nan if samples[0] == 100 or samples[0] % 100 == 4 else 1)
        self.trainer.strategy.set_batch_weight(loss.isfinite())
        return loss


class WithoutLoss(Model):
    def training_step(self, samples):
        return None if self.global_rank == 1 else self(samples)


def _share_out(rank):
    shards = [shard(each, length, 1 + each) for each, length in enumerate(LENGTHS)]
    assert_close(_fit(Model(), streamed(shards[rank]), 3), plain(steps_of(shards, 3) * 2))
    loader = DataLoader(range(105), shuffle=True)
    weights = _fit(model := Dawdling(), loader, global_batch_size=21, balance=True)
    assert_close(weights, plain(global_steps(105, 21, 2)))
    return len(model.seen[-1])


def test_unequal_shards_and_balanced_global_batches_give_the_weights_of_one_process():
    assert sum(launch(_share_out, 4)) == 21


def _skip(rank, directory):
    def weight(batch):
        return batch[0] != 100 and batch[0] % 100 != 4

    shards = [shard(each, 3) for each in range(4)]
    assert_close(_fit(Skipping(), streamed(shards[rank])), plain(steps_of(shards) * 2, weight))
    with pytest.raises(RuntimeError, match="training_step cannot return None"):
        _fit(WithoutLoss(), streamed(shards[rank]))
    os.chdir(directory)
    mark(f"told-{rank}")  # although no rank has exited
    await_marks(*(f"told-{each}" for each in range(4)))


def test_a_batch_is_skipped_by_its_weight_and_not_by_none(tmp_path):
    launch(_skip, 4, tmp_path)


def _in_fabric(loader, backward=None, **arguments):
    strategy = fabric.CgxShardedStrategy(bits=32, shard_size=2, **arguments)
    (runner := Fabric(accelerator="cpu", devices=4, strategy=strategy)).launch()
    model = runner.setup_module(net := Net())
    [optimizer], [config] = net.configure_optimizers()
    optimizer = runner.setup_optimizers(optimizer)
    for samples in runner.setup_dataloaders(loader):
        runner.strategy.set_batch_weight(torch.tensor(len(samples)))
        (backward or runner.backward)(model(samples))
        optimizer.step()
        optimizer.zero_grad()
        config["scheduler"].step()
    return whole(net)


def _train_in_fabric(rank):
    shards = [shard(each, length, 1 + each) for each, length in enumerate(LENGTHS)]
    assert_close(_in_fabric(streamed(shards[rank])), plain(steps_of(shards), len))
    weights = _in_fabric(DataLoader(range(30), shuffle=True), global_batch_size=9, balance=True)
    assert_close(weights, plain(global_steps(30, 9, 1)))
    with pytest.raises(RuntimeError, match=r"Call fabric\.backward\(loss\)"):
        _in_fabric(streamed(shards[rank]), torch.Tensor.backward)


def test_fabric_gives_the_weights_of_one_process():
    launch(_train_in_fabric, 4)
