"""sync_every under sharding: replicas train apart as hosts do under CgxStrategy."""

import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint

from faults.jobs import suffer
from lightning_cgx import CgxShardedStrategy, CgxStrategy, fabric
from sharded import blocks
from sharded.blocks import needs_custom_collectives, whole
from support.hosts import run_on_hosts
from support.regression import Model, Net, assert_close, listed, shard, streamed
from support.small_fit import QUIET, assert_identical, ratio

pytestmark = needs_custom_collectives

APART = {"bits": 32, "sync_every": 4, "sync_warmup": 3}
LENGTHS = 21, 9, 22, 22


class Validated(Model):
    def training_step(self, samples):
        self.trainer.strategy.set_batch_weight(1 + self.global_rank)
        self.log("sample", samples.float().mean(), sync_dist=True, on_epoch=True, batch_size=1)
        return self(samples)

    def validation_step(self, samples):
        self.log("held_out", self(samples))


def _fit(rank, strategy, model, ckpt_path=None, **options):
    options = {**QUIET, "max_epochs": 1, "use_distributed_sampler": False, "val_check_interval": 9, **options}
    trainer = pl.Trainer(strategy=strategy, **options)
    trainer.fit(model, streamed(shard(rank, LENGTHS[rank])), listed([[0, 1]]), ckpt_path=ckpt_path)
    return whole(model), [trainer.callback_metrics[name].item() for name in ("sample_epoch", "held_out")]


def _loop(rank, strategy):
    runner = Fabric(accelerator="cpu", strategy=strategy)
    runner.launch()
    model = runner.setup_module(net := Net())
    optimizer = runner.setup_optimizers(torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.5))
    for batch in runner.setup_dataloaders(listed(shard(rank, 13)), use_distributed_sampler=False):
        optimizer.zero_grad()
        runner.backward(model(batch))
        optimizer.step()
    return whole(net)


def _compare_with_whole_models(rank):
    for options in {}, {"accumulate_grad_batches": 2}:
        expected, metrics = _fit(rank, CgxStrategy(**APART), Validated(), **options)
        found, own_metrics = _fit(rank, CgxShardedStrategy(**APART), Validated(), **options)
        # The momentum is rounded to bfloat16, which magnifies a difference in the last bit.
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
        assert own_metrics == pytest.approx(metrics, rel=1e-3)
    assert_close(_loop(rank, fabric.CgxShardedStrategy(**APART)), _loop(rank, fabric.CgxStrategy(**APART)))
    with pytest.raises(ValueError, match="sync_every=4 cannot be used with a single replica"):
        _fit(rank, CgxShardedStrategy(**APART, shard_size=4), Validated())
    return found


def test_it_gives_the_weights_of_the_strategy_without_shards():
    assert_identical(run_on_hosts(_compare_with_whole_models, [2, 2], backend=None))


class Adam(blocks.Model):
    def configure_optimizers(self):
        return torch.optim.Adam(super().configure_optimizers().param_groups[0]["params"], lr=0.01)

    def on_save_checkpoint(self, _checkpoint):
        self.saved = self.moments()

    def on_train_start(self):
        self.loaded = self.moments()

    def moments(self):
        states = [self.trainer.optimizers[0].state.get(each) for each in self.blocks.parameters()]
        return [
            state[name].to_local().tolist() for state in states if state for name in ("exp_avg", "exp_avg_sq")
        ]


def _compress_and_resume(_rank, directory):
    saver = ModelCheckpoint(directory, "{step}", every_n_train_steps=10, save_top_k=-1)
    options = {"max_epochs": 3, "limit_val_batches": 0}
    strategy = CgxShardedStrategy(sync_every=16, sync_warmup=0)
    blocks.fit(strategy, model := Adam(), callbacks=[saver], enable_checkpointing=True, **options)
    resumed = Adam()
    blocks.fit(
        CgxShardedStrategy(sync_every=16, sync_warmup=0),
        resumed,
        ckpt_path=directory / "step=10.ckpt",
        **options,
    )
    losses = [each(blocks.TEXT).item() for each in (blocks.Net(), model, resumed)]
    return whole(model), whole(resumed), model.saved, resumed.loaded, losses, ratio(strategy.stats())


@pytest.mark.slow
def test_it_compresses_and_resumes_with_one_replicas_optimizer(tmp_path):
    results = run_on_hosts(_compress_and_resume, [2, 2], tmp_path, backend=None)
    for part in 0, 1:
        assert_identical([each[part] for each in results])
    for rank, (_, _, saved, loaded, (untrained, *losses), saving) in enumerate(results):
        assert loaded == results[rank % 2][2] and (rank < 2 or loaded != saved)
        assert max(losses) < untrained / 2 and saving > 12


class Dying(Validated):
    def on_train_batch_start(self, *_):
        if (self.global_rank, self.global_step) == (1, 13) and self.dies:
            suffer(signal.SIGKILL)


def _fit_with_a_rescue(rank, directory, dies):
    (model := Dying()).dies = dies
    return _fit(rank, CgxShardedStrategy(**APART, rescue_dir=directory / str(rank // 2)), model)[0]


@pytest.mark.slow
def test_the_replica_that_survives_writes_a_rescue(start, tmp_path):
    job = start(_fit_with_a_rescue, [2, 2], tmp_path, True, backend=None)
    assert all("rank 1 (node0) died" in job.error(rank) for rank in (0, 2, 3))
    job = start(_fit_with_a_rescue, [2, 2], tmp_path, False, backend=None)
    assert_identical(job.values())
    assert any(f"at step {step} " in job.outcome(0).log for step in (13, 14, 15))
