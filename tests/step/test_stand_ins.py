"""A stand-in leaves no trace, and keeps its rank in step with a training_step that makes collectives."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from support.regression import (
    ROWS,
    Model,
    Net,
    assert_close,
    fit,
    global_steps,
    plain,
    shard,
    steps_of,
    streamed,
)
from support.small_fit import launch


class Contrastive(Net):
    """Every row's loss depends on all the others."""

    def gather(self, rows):
        return rows

    def forward(self, samples):
        rows = self.gather(self.layers[:2](ROWS[samples, 1:]))
        return (rows @ rows.T).logsumexp(1).mean() + self.layers[2](rows).square().mean()


class Gathering(Contrastive, Model):
    def gather(self, rows):
        return self.trainer.strategy.gather(rows)


class GatheringAlike(Contrastive, Model):
    def gather(self, rows):
        return self.all_gather(rows, sync_grads=True).flatten(0, 1)


def _gather(rank):
    shards = [shard(0, 1, 2), shard(1, 4, 3), shard(2, 0)]
    fit(model := Gathering(), streamed(shards[rank]))
    joined = [[[each for batch in batches for each in batch]] for batches in steps_of(shards)]
    assert_close(model, plain(joined * 2, net=Contrastive))

    fit(model := Gathering(), DataLoader(range(22), shuffle=True), strategy={"global_batch_size": 7})
    assert_close(model, plain(global_steps(22, 7, 2), net=Contrastive))

    with pytest.raises(RuntimeError, match=r"strategy\.gather"):
        fit(GatheringAlike(), DataLoader(range(22)), strategy={"global_batch_size": 7})


def test_gather_gives_the_result_of_one_process_whatever_the_shares():
    launch(_gather, 3)


class Counter(pl.Callback):
    def __init__(self):
        self.samples = SumMetric()

    def on_train_batch_end(self, _trainer, module, _outputs, samples, _index):
        self.samples.update(len(samples))
        module.log(
            "samples", float(len(samples)), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True
        )


class TwoHeads(Model):
    """Only rank 0's one batch uses the spare head, and its stand-ins are that batch again."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(1, 1)

    def training_step(self, samples):
        dist.all_reduce(torch.zeros(1))  # so that the step is run on stand-ins
        return self(samples) + (self.spare(torch.ones(1)).sum() if samples[0] == 0 else 0)

    def on_train_batch_end(self, *_):
        self.seen.append(self.spare.weight.item())


def _leave_no_trace(rank):
    model, counter, options = TwoHeads(), Counter(), {"strategy": {"find_unused_parameters": True}}
    trainer = fit(model, streamed(shard(rank, (1, 4)[rank])), callbacks=[counter], max_epochs=1, **options)
    assert counter.samples.compute() == trainer.callback_metrics["samples"] == 20
    assert model.seen == model.seen[:1] * 4


@pytest.mark.smoke
def test_no_trace_in_metrics_logs_or_parameters():
    launch(_leave_no_trace, 2)


class Constant(Model):
    """Its loss reaches no parameter on the given ranks."""

    def __init__(self, ranks, **options):
        super().__init__()
        self.ranks, self.options = ranks, options

    def training_step(self, samples):
        if self.global_rank == 0:
            self.log("rare", 5.0, sync_dist=True)
        return torch.zeros((), **self.options) if self.global_rank in self.ranks else self(samples)


class ByHand(Model):
    def training_step(self, samples):
        self.loss = self(samples)
        return self.loss.detach()

    def backward(self, _loss):
        self.loss.backward()


def _skip(rank):
    fit(model := ByHand(), streamed(shard(rank, 3)))
    assert_close(model, plain(steps_of([shard(0, 3), shard(1, 3)]) * 2))
    for options in ({}, {"requires_grad": True}):
        trainer = fit(model := Constant([1], **options), streamed(shard(rank, 3)))
        assert_close(model, plain(steps_of([shard(0, 3)]) * 2))
        assert trainer.callback_metrics["rare"] == 5
    with pytest.raises(RuntimeError, match="return None"):
        fit(Constant([0, 1]), streamed(shard(rank, 3)))


def test_a_loss_without_parameters_is_a_skipped_batch_unless_it_is_so_on_all_ranks():
    launch(_skip, 2)
