"""Ranks with different numbers of batches, batches that are skipped, and batches with weights."""

import copy
import math

import pytest
import torch
import torch.distributed.nn
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from support.regression import (
    ROWS,
    WIDTH,
    Model,
    Net,
    assert_close,
    fit,
    listed,
    plain,
    shard,
    steps_of,
    streamed,
)
from support.small_fit import assert_identical, launch, weights

BY_HAND = {"use_distributed_sampler": False}


def _fit_unequal_shards(rank):
    for lengths, make, accumulation, strategy in [
        ((5, 3, 0), streamed, 1, {}),
        ((0, 2, 5), listed, 2, {}),
        ((2, 5, 3), lambda batches: streamed(batches, num_workers=1), 3, {"gradient_as_bucket_view": True}),
        ((0, 4, 1), lambda batches: listed(batches, num_workers=1), 1, {"find_unused_parameters": True}),
        ((1, 3, 0), streamed, 1, {"static_graph": True}),
    ]:
        shards = [shard(each, length) for each, length in enumerate(lengths)]
        model, steps = Model(), steps_of(shards, accumulation) * 2
        options = {"strategy": strategy, "accumulate_grad_batches": accumulation, **BY_HAND}
        trainer = fit(model, make(shards[rank]), **options)
        assert trainer.global_step == len(steps)
        # A rank that has never had a batch runs one step on a stand-in, to learn if it makes collectives.
        assert model.seen[not shards[rank] :] == shards[rank] * 2 or "static_graph" in strategy
        assert_close(model, plain(steps))


def test_every_batch_is_used_once_and_a_step_averages_over_the_ranks_that_had_one():
    launch(_fit_unequal_shards, 3)


def _fit_with_limits(rank):
    shards = [shard(0, 2), shard(1, 5)]
    model = Model()
    fit(model, streamed(shards[rank]), max_steps=7, max_epochs=-1)
    assert_close(model, plain((steps_of(shards) * 2)[:7]))
    for make in (streamed, listed):
        model = Model()
        fit(model, make(shards[rank]), limit_train_batches=4, reload_dataloaders_every_n_epochs=1, **BY_HAND)
        assert_close(model, plain(steps_of(shards)[:4] * 2))

    class Estimates(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 10
            return super().configure_optimizers()

    fit(Estimates(), listed(shards[rank]), **BY_HAND)
    assert fit(Model(), listed([]), **BY_HAND).global_step == 0


def test_limits_and_estimates_go_by_the_longest_shard():
    launch(_fit_with_limits, 2)


class Skipping(Model):
    """A batch whose first sample is listed is left out, in one of three ways."""

    def __init__(self, skipped, how):
        super().__init__()
        self.skipped, self.how = skipped, how

    def training_step(self, samples):
        loss = self(samples)
        if samples[0].item() not in self.skipped:
            return loss
        if self.how == "weight":
            self.trainer.strategy.set_batch_weight(0)
            return loss * math.nan
        return None if self.how == "none" else {"loss": loss.detach(), "extra": 1}


def _skip_batches(rank):
    shards, skipped = [shard(each, 6) for each in range(2)], {0, 8, 108, 12, 112, 120}
    for how, accumulation, options in [
        ("none", 1, {}),
        ("none", 2, {"strategy": {"find_unused_parameters": True}}),
        ("no graph", 3, {}),
        ("weight", 2, {}),
    ]:
        model = Skipping(skipped, how)
        fit(model, listed(shards[rank]), accumulate_grad_batches=accumulation, **options, **BY_HAND)
        assert_close(model, plain(steps_of(shards, accumulation) * 2, lambda batch: batch[0] not in skipped))


def test_a_skipped_batch_counts_as_none_and_without_any_the_optimizer_stays():
    launch(_skip_batches, 2)


def _ragged(rank):
    return [batch[: 1 + (5 * rank + 3 * index) % 7] for index, batch in enumerate(shard(rank, 5 + rank, 8))]


class Tokens(Model):
    def training_step(self, samples):
        self.trainer.strategy.set_batch_weight(torch.tensor(1000 * len(samples)))
        return self(samples)


class Manual(Model):
    """Accumulates two batches. Under `syncs_each` it averages after both."""

    def __init__(self, syncs_each):
        super().__init__()
        self.automatic_optimization, self.syncs_each = False, syncs_each

    def training_step(self, samples, index):
        optimizer, steps = self.optimizers(), index % 2 == 1
        self.trainer.strategy.set_batch_weight(len(samples))
        with optimizer.toggle_model(sync_grad=steps or self.syncs_each):
            self.manual_backward(self(samples) / 2)
        if steps:
            optimizer.step()
            optimizer.zero_grad(set_to_none=not self.syncs_each)
            self.lr_schedulers().step()


def _weigh_batches(rank):
    shards = [_ragged(each) for each in range(2)]
    for model, accumulation in [(Tokens(), 1), (Tokens(), 4), (Manual(False), 2), (Manual(True), 2)]:
        given = accumulation if model.automatic_optimization else 1
        fit(model, listed(shards[rank]), accumulate_grad_batches=given, **BY_HAND)
        assert_close(model, plain(steps_of(shards, accumulation) * 2, len))


@pytest.mark.smoke
def test_weights_give_the_true_mean_over_ranks_and_accumulated_batches():
    launch(_weigh_batches, 2)


class SparseNet(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(len(ROWS), 1, sparse=True)

    def forward(self, samples):
        return super().forward(samples) + self.table(samples).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}
        ]


class SummedNorm(nn.SyncBatchNorm):
    """torch's needs a GPU. This one also takes its statistics over all ranks, in both passes."""

    def _check_input_dim(self, values):
        pass

    def forward(self, values):
        own = torch.cat([values.sum(0), values.square().sum(0), values.new_full((1,), len(values))])
        sums = torch.distributed.nn.all_reduce(own) if self.is_synced else own
        mean, square = (sums[:-1] / sums[-1]).chunk(2)
        return (values - mean) / (square - mean**2 + self.eps).sqrt()


def _with_norm(base, make_norm):
    class Normed(base):
        def __init__(self):
            super().__init__()
            self.layers.insert(1, make_norm())

    return Normed


def _summed_norm(is_synced):
    norm = SummedNorm(16, affine=False, track_running_stats=False)
    norm.is_synced = is_synced
    return norm


def _fit_special_layers(rank):
    shards = [shard(0, 2), shard(1, 5)]
    model = type("Sparse", (SparseNet, Model), {})()
    fit(model, streamed(shards[rank]), max_epochs=1)
    assert_close(model, plain(steps_of(shards), net=SparseNet))

    model = _with_norm(Model, lambda: nn.BatchNorm1d(16))()
    fit(model, streamed(shards[rank]), max_epochs=1)
    assert_close(model, plain(steps_of(shards), net=_with_norm(Net, lambda: nn.BatchNorm1d(16))))
    assert model.layers[1].num_batches_tracked == 5
    statistics = model.layers[1].running_mean

    # DDP refuses a SyncBatchNorm on a CPU, so it comes in afterwards.
    model = _with_norm(Model, nn.Identity)()
    model.on_fit_start = lambda: model.layers.__setitem__(1, _summed_norm(True))
    fit(model, streamed(shards[rank]), max_epochs=1)
    joined = [[[sample for batch in step for sample in batch]] for step in steps_of(shards)]
    assert_close(model, plain(joined, net=_with_norm(Net, lambda: _summed_norm(False))))
    return statistics


def test_sparse_gradients_and_batch_norm_follow_the_ranks_that_had_a_batch():
    assert_identical(launch(_fit_special_layers, 2))


class Logging(Model):
    def __init__(self):
        super().__init__()
        self.mean, self.held_out = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
        self.layers.insert(1, nn.BatchNorm1d(16))
        self.of_steps = []

    def training_step(self, samples):
        self.mean(samples)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.log("sample", samples.float().mean(), on_epoch=True, sync_dist=True)
        self.log(
            "least", samples.float().min(), on_step=False, on_epoch=True, sync_dist=True, reduce_fx="min"
        )
        return {"loss": self(samples), "size": len(samples)}

    def on_train_batch_end(self, outputs, *_):
        assert outputs["loss"].isfinite()
        self.of_steps.append(self.trainer.callback_metrics["sample_step"].item())

    def validation_step(self, samples):
        self(samples)
        self.held_out(samples)
        self.log("held_out", self.held_out)
        self.log("largest", samples.float().max(), sync_dist=True, reduce_fx="max")


def _log_unevenly(rank, directory):
    shards = [shard(each, length) for each, length in enumerate((0, 2, 4))]
    held_out = [shard(each, length) for each, length in enumerate((2, 0, 1))]
    savers = [
        ModelCheckpoint(directory / "step", monitor="sample_step", every_n_train_steps=1),
        ModelCheckpoint(directory / "epoch", monitor="mean", save_on_train_epoch_end=True),
        ModelCheckpoint(directory / "validation", monitor="held_out", save_on_train_epoch_end=False),
    ]
    for make in (streamed, listed):
        model, callbacks = Logging(), copy.deepcopy(savers)
        options = {"callbacks": callbacks, "enable_checkpointing": True, "enable_progress_bar": True}
        loaders = make(shards[rank]), make(held_out[rank])
        trainer = fit(model, *loaders, val_check_interval=2, num_sanity_val_steps=1, **options, **BY_HAND)
        assert model.of_steps == [torch.tensor(step).float().mean() for step in steps_of(shards)] * 2
        mean = torch.tensor(shards[1] + shards[2]).float().mean().item()
        held_out_mean = torch.tensor(held_out[0] + held_out[2]).float().mean().item()
        expected = {
            "mean": mean,
            "sample_epoch": mean,
            "least": 100,
            "largest": 203,
            "held_out": held_out_mean,
        }
        assert {name: trainer.callback_metrics[name].item() for name in expected} == pytest.approx(expected)
        assert all(each.best_model_score is not None for each in trainer.checkpoint_callbacks)
    return weights(model)


@pytest.mark.smoke
def test_metrics_validation_and_checkpoints_stay_in_step(tmp_path):
    assert_identical(launch(_log_unevenly, 3, tmp_path))


class Wide(Model):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 256), nn.Linear(256, 64), nn.Tanh(), nn.Linear(64, 1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.002)


def _compress_unevenly(rank):
    moves = []
    for bits in (32, 4):
        trainer = fit(Wide(), streamed(shard(rank, (1, 6)[rank], 16)), strategy={"bits": bits})
        moves.append(weights(trainer) - weights(Wide()))
    assert trainer.strategy.stats()["raw_bytes"] > 3 * trainer.strategy.stats()["sent_bytes"]
    assert torch.cosine_similarity(*moves, 0) > 0.9
    return weights(trainer)


def test_uneven_steps_are_compressed_too():
    assert_identical(launch(_compress_unevenly, 2))


def _refuse_weights(_rank):
    for weight in (-1, math.nan, math.inf, "3", None, torch.ones(2)):
        model = Model()
        model.on_train_batch_start = lambda *_, m=model, w=weight: m.trainer.strategy.set_batch_weight(w)
        with pytest.raises((TypeError, ValueError), match=r"set_batch_weight takes .*, got "):
            fit(model, listed(shard(0, 1)))
        torch.distributed.destroy_process_group()


def test_a_weight_must_be_one_finite_number_that_is_not_negative():
    launch(_refuse_weights, 1)
