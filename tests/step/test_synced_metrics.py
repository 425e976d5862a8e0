"""Metrics that are logged with sync_dist=True are matched by name, and their means are true."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, TQDMProgressBar
from torchmetrics import SumMetric

from lightning_cgx import CgxStrategy
from support.small_fit import QUIET, Model, fit, launch

SHARDS = [[[0.0, 1.0, 2.0], [3.0], [4.0, 5.0]], [[6.0, 7.0]], [[8.0], [9.0, 10.0]]]


def in_own_order(values):
    rank = dist.get_rank()
    items = [*values.items()]
    return dict(items[rank:] + items[:rank])


class Evaluated(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.ones, self.hundreds = SumMetric(), SumMetric()
        self.pair = dist.new_group([0, 1]) if dist.is_initialized() else None

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        batch = batch + 100 * dataloader_idx
        self.log_dict(in_own_order({"low": 1.0, "high": 100.0, "mean": batch.mean()}), sync_dist=True)
        for name, op in in_own_order({"sum": torch.sum, "min": torch.min, "max": torch.max}).items():
            self.log(name, op(batch), sync_dist=True, reduce_fx=name)
        if self.global_rank > 0:
            self.log("rare", batch.mean(), sync_dist=True)
        if self.global_rank < 2:
            self.log("pair", batch.mean(), sync_dist=True, sync_dist_group=self.pair)
        if dataloader_idx == 0:
            self.ones(1.0), self.hundreds(100.0)
            self.log_dict(in_own_order({"ones": self.ones, "hundreds": self.hundreds}))


def evaluate(rank):
    def run(loaders):
        trainer = pl.Trainer(strategy=CgxStrategy(), devices=3, **QUIET)
        results = trainer.test(
            Evaluated(), [iter(map(torch.tensor, SHARDS[rank])) for _ in range(loaders)], verbose=False
        )
        return {name: value for each in results for name, value in each.items()}

    dist.init_process_group("cgx")
    return run(1), run(2)


@pytest.mark.smoke
def test_an_epochs_metrics_are_those_of_all_samples_whatever_the_order_and_the_shards():
    expected = {"low": 1, "high": 100, "mean": 5, "sum": 55, "min": 0, "max": 10, "rare": 8}
    expected |= {"ones": 6, "hundreds": 600}
    for rank, (alone, of_two) in enumerate(launch(evaluate, 3)):
        assert alone == pytest.approx(expected | ({"pair": 3.5} if rank < 2 else {}))
        assert {name: of_two[f"{name}/dataloader_idx_0"] for name in expected} == pytest.approx(expected)
        assert [of_two[f"{name}/dataloader_idx_1"] for name in ("mean", "rare")] == pytest.approx([105, 108])


class Logging(Model):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch):
        rank, step = self.global_rank, float(self.global_step)
        values = {"low": step + rank, "high": 100 * step + rank}
        self.log_dict(in_own_order(values), sync_dist=True, on_epoch=True, prog_bar=True)
        if rank == 0:  # reading is no collective
            assert self.trainer.callback_metrics["low"] == step + 0.5
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        self.seen.append([self.trainer.callback_metrics[name].item() for name in ("low", "high")])

    def on_train_epoch_end(self):
        self.log("both", float(self.global_rank), sync_dist=True)
        if self.global_rank == 1:
            self.log("tokens", 640.0, sync_dist=True, reduce_fx="sum")


def log_in_training(rank):
    trainer = fit(CgxStrategy(), Logging(), enable_progress_bar=True, callbacks=TQDMProgressBar())
    assert trainer.lightning_module.seen == [[step + 0.5, 100 * step + 0.5] for step in range(8)]
    names = "low_epoch", "high_epoch", "both", "tokens"
    assert [trainer.callback_metrics[name] for name in names] == [6, 550.5, 0.5, 640]

    with pytest.raises(RuntimeError, match=r"only rank 0 \S+ acted on the metric 'own'"):
        fit(CgxStrategy(), Monitored(), callbacks=EarlyStopping("own", strict=False))


class Monitored(Model):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.log("own", 1.0, rank_zero_only=True)


def test_a_steps_metrics_are_matched_by_name_and_a_monitor_on_one_rank_is_named():
    launch(log_in_training, 2)
