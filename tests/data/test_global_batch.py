"""global_batch_size, balance and exact_evaluation."""

import time

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_cgx import CgxStrategy
from support.regression import Model, assert_close, fit, global_steps, make_trainer, plain, shard, streamed
from support.small_fit import launch, weights


class Logging(Model):
    def training_step(self, samples):
        self.log("sample", samples.float().mean(), on_epoch=True, sync_dist=True)
        return super().training_step(samples)


def _fit_global_batches(rank):
    seen = []
    for samples, size, accumulation, options in [
        (23, 7, 1, {}),
        (22, 7, 3, {"num_workers": 1, "persistent_workers": True}),
        (5, 2, 1, {}),
    ]:
        pl.seed_everything(5 + rank)
        model, loader = Logging(), DataLoader(range(samples), batch_size=100, shuffle=True, **options)
        trainer = fit(
            model, loader, strategy={"global_batch_size": size}, accumulate_grad_batches=accumulation
        )
        assert_close(model, plain(global_steps(samples, size, 2, accumulation, seed=5)))
        assert trainer.callback_metrics["sample_epoch"].item() == pytest.approx((samples - 1) / 2)
        last = global_steps(samples, size, 2, seed=5)[-1]
        assert trainer.callback_metrics["sample"].isfinite()
        assert trainer.logged_metrics["sample_step"].item() == pytest.approx(
            torch.tensor(last).float().mean()
        )
        is_first_a_stand_in = rank >= size  # whose step is run once, to learn if it makes collectives
        seen.append(model.seen[is_first_a_stand_in:])
    model = Model()
    fit(model, DataLoader(range(23), drop_last=True), strategy={"global_batch_size": 7}, max_epochs=1)
    assert_close(model, plain(global_steps(23, 7, 1, seed=5)[:3]))
    return seen


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_any_number_of_ranks_gives_the_same_training_on_every_sample_once(ranks):
    for samples, seen in zip((23, 22, 5), zip(*launch(_fit_global_batches, ranks), strict=True), strict=True):
        assert sorted(each for own in seen for batch in own for each in batch) == sorted(
            [*range(samples)] * 2
        )


def _fit_with_samplers(rank):
    def weighted(seed):
        return WeightedRandomSampler(range(1, 21), 20, generator=torch.Generator().manual_seed(seed))

    fit(
        model := Model(), DataLoader(range(20), sampler=weighted(5 + rank)), strategy={"global_batch_size": 7}
    )
    drawn = [torch.tensor([*weighted(epoch)]) for epoch in range(2)]  # which Lightning then shuffles
    steps = [[drawn[step // 3][batch].tolist()] for step, (batch,) in enumerate(global_steps(20, 7, 2))]
    assert_close(model, plain(steps))
    model = Model()
    torch.manual_seed(rank)
    fit(model, StatefulDataLoader(range(20), 2, shuffle=True), strategy={"global_batch_size": 7})
    return model.seen, weights(model)


def test_a_weighted_sampler_and_a_stateful_loader_train_as_in_one_process():
    (first, found), (second, _) = launch(_fit_with_samplers, 2)
    batches = [one + other for one, other in zip(first, second, strict=True)]
    assert sorted(each for batch in batches for each in batch) == sorted([*range(20)] * 2)
    assert_close(found, plain([[each] for each in batches]))


class Own(DistributedSampler):
    pass


def _refuse_loaders(rank):
    samples = range(8)
    for loader, options, reason in [
        (streamed(shard(rank, 2)), {}, "Stream is an IterableDataset"),
        ([torch.arange(2)], {}, "it is a Tensor|it is a list"),
        (DataLoader(samples, sampler=Own(samples, 2, rank)), {}, "a DistributedSampler of its own"),
        (
            DataLoader(
                samples, batch_sampler=type("Own", (BatchSampler,), {})(SequentialSampler(samples), 2, False)
            ),
            {},
            "batch_sampler",
        ),
        (DataLoader(samples, batch_size=None), {}, "must have a batch_size"),
        (DataLoader(samples), {"use_distributed_sampler": False}, "Remove use_distributed_sampler=False"),
        (DataLoader(range(8 + rank)), {}, "8 samples on one rank and 9 on another"),
        ([DataLoader(samples), DataLoader(samples)], {}, "one training loader, and there are 2"),
    ]:
        with pytest.raises(ValueError, match=f"global_batch_size.*({reason})"):
            fit(Model(), loader, strategy={"global_batch_size": 4}, **options)
        torch.distributed.destroy_process_group()


def test_a_loader_that_cannot_be_rebatched_is_refused_with_the_reason():
    launch(_refuse_loaders, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"global_batch_size": 0}, "at least 1, got 0"),
        ({"global_batch_size": 8.0}, "must be int or None, got 8.0"),
        ({"balance": True}, "Add global_batch_size"),
        ({"exact_evaluation": "no"}, "must be bool, got 'no'"),
        ({"rescue_dir": 3}, "rescue_dir must be str or None, got 3"),
        ({"rescue_dir": "s3://bucket/run"}, "mounted file system, got 's3://bucket/run'"),
    ],
)
def test_a_bad_argument_is_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CgxStrategy(**arguments)


class Paced(Model):
    """Rank 0 is by far the slower in the first epoch, and rank 1 in the second."""

    def __init__(self):
        super().__init__()
        self.register_buffer("broadcast", torch.zeros(1))

    def training_step(self, samples):
        time.sleep(0.02 * len(samples) * (self.global_rank == self.current_epoch))
        return super().training_step(samples)


def _balance(_rank):
    model, loader = Paced(), DataLoader(range(16 * 20), num_workers=1)
    fit(model, loader, strategy={"global_batch_size": 16, "balance": True})
    assert_close(model, plain(global_steps(16 * 20, 16, 2)))
    return [len(batch) for batch in model.seen]


@pytest.mark.slow
def test_shares_follow_the_speeds_within_their_bound_and_change_no_result():
    first, second = launch(_balance, 2)
    assert (first[0], first[19], first[39]) == (8, 4, 12)
    assert max(first + second) == 12


class Evaluated(Model):
    def __init__(self):
        super().__init__()
        self.layers.insert(1, torch.nn.BatchNorm1d(16))
        self.count, self.evaluated = torchmetrics.SumMetric(), []

    def validation_step(self, samples, _index, dataloader_idx=None):
        self(samples)
        self.evaluated += samples.tolist()
        self.log("mean", samples.float().mean(), sync_dist=True)
        if dataloader_idx is None:
            self.count(len(samples))
            self.log("count", self.count)

    test_step = validation_step


def _evaluate_exactly(_rank):
    exact, evaluated = {"exact_evaluation": True}, []
    for samples in (2, 7, 11):
        model, loader = Evaluated(), DataLoader(range(samples), batch_size=2, drop_last=samples == 11)
        expected = pytest.approx({"mean": (samples - 1) / 2, "count": samples})
        assert make_trainer(exact).test(model, loader, verbose=False) == [expected]
        trainer = fit(model, DataLoader(range(12), batch_size=2), loader, strategy=exact)
        assert {name: value.item() for name, value in trainer.callback_metrics.items()} == expected
        evaluated.append(model.evaluated)
    trainer = make_trainer(exact)
    trainer.validate(Evaluated(), [DataLoader(range(1)), DataLoader(range(5))], verbose=False)
    assert [trainer.callback_metrics[f"mean/dataloader_idx_{each}"] for each in range(2)] == [0, 2]
    with pytest.raises(ValueError, match=r"exact_evaluation=True cannot .* a DistributedSampler of its own"):
        make_trainer(exact).test(Evaluated(), DataLoader(range(4), sampler=Own(range(4))))
    return evaluated


def test_exact_evaluation_sees_each_sample_once():
    for samples, seen in zip((2, 7, 11), zip(*launch(_evaluate_exactly, 3), strict=True), strict=True):
        assert sorted(each for own in seen for each in own) == sorted([*range(samples)] * 3)
