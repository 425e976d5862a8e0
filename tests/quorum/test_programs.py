"""min_ranks with what programs bring along, and beside the other features."""

import functools
import os
import random
import time
from pathlib import Path
from signal import SIGKILL

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from faults.jobs import mark
from lightning_cgx import CgxStrategy
from quorum.lasting_fit import HELD_OUT, HOOKS, SAMPLES, SIZE, Fates, Validated, make_trainer
from support.regression import ROWS, Model, Net, assert_close, global_steps, plain
from support.small_fit import weights


class Elaborate(Validated):
    """Has a sampler, metrics, collectives and a list of its own, and a layer that is unfrozen."""

    def __init__(self):
        super().__init__()
        self.layers.insert(2, nn.Dropout(0))
        self.mean, self.losses, self.history = torchmetrics.MeanMetric(), [], []

    def train_dataloader(self):
        data = range(SAMPLES)
        return DataLoader(
            data, sampler=DistributedSampler(data), num_workers=1, multiprocessing_context="fork"
        )

    def val_dataloader(self):
        return DataLoader(HELD_OUT, 2)

    def training_step(self, samples):
        assert self.layers[2].training
        everyones = self.trainer.strategy.gather(ROWS[samples, 1:])
        return self(samples) + 0.1 * self.layers(everyones).mean().square()

    def validation_step(self, samples):
        self.mean.update(self(samples), len(samples))
        self.losses.append(self(samples))
        self.log("held_out", self.mean)

    def on_validation_epoch_end(self):
        assert len(self.all_gather(torch.stack(self.losses))) and len(self.losses) <= 6
        self.losses.clear()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs"] = self.all_gather(self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.layers[3].parameters(), lr=0.05, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, patience=0, threshold=0.5, factor=0.5
        )
        return [optimizer], [{"scheduler": scheduler, "monitor": "held_out"}]


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1 and len(optimizer.param_groups) == 1:
            self.unfreeze_and_add_param_group(module.layers[0], optimizer)


def _fit_elaborately(_rank, fates, awaits, accumulation):
    best = callbacks.ModelCheckpoint("best", monitor="held_out")
    own = [Thaw(), best, *[callbacks.WeightAveraging()] * hasattr(callbacks, "WeightAveraging")]
    trainer = make_trainer(
        Fates(fates, awaits),
        None,
        own,
        enable_checkpointing=True,
        accumulate_grad_batches=accumulation,
        max_epochs=4,
    )
    trainer.fit(model := Elaborate())
    saved = torch.load(best.best_model_path, weights_only=False)["global_step"]
    rates = [each["lr"] for each in trainer.optimizers[0].param_groups]
    return weights(model), best.best_model_score.item(), saved, rates, trainer.world_size


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_losses_in_any_hooks_and_a_return_end_as_the_unbroken_fit(start, seed):
    accumulation, hooks = 1 + seed % 2, random.Random(0).sample(HOOKS, len(HOOKS))[4 * seed :][:5]
    victims, epoch = random.Random(seed).sample(range(7), 5), 6 // accumulation
    steps = [4 * epoch if hook == "on_train_end" else epoch * (1 + n % 2) for n, hook in enumerate(hooks)]
    fates = [(*moment, SIGKILL) for moment in zip(victims, hooks, steps, strict=False)][
        : 5 if seed == 2 else 4
    ]
    unbroken = start(_fit_elaborately, [2], (), None, accumulation, backend=None).value(0)
    job = start(_fit_elaborately, [7], fates, (2 * epoch + 1, 4), accumulation, backend=None)
    job.restart(back := next(fate[0] for fate in fates if fate[1] != "on_train_end"))
    for rank in {*range(7)} - {fate[0] for fate in fates} | {back}:
        found = job.value(rank)
        assert_close(found[0], unbroken[0])
        assert found[1:] == (pytest.approx(unbroken[1], abs=1e-5), *unbroken[2:4], 8 - len(fates))


class Steady(Model):
    """Its learning rate stays, so a wrong step shows however late it comes."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9, weight_decay=0.01)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 1), "interval": "step"}
        ]


class Shard(IterableDataset):
    """Every so many of 48 samples, by the ranks that are there when it is started."""

    def __iter__(self):
        return iter(range(dist.get_rank(), 48, dist.get_world_size()))


class Noted(Steady):
    def training_step(self, samples):
        with Path(f"seen-{os.environ['RANK']}").open("a") as file:
            print(self.current_epoch, self.global_step, *samples.tolist(), file=file)
        return self(samples)


def _fit_a_stream(_rank, fates, awaits, kind):
    accumulation, make_loader = STREAMS[kind]
    trainer = make_trainer(
        Fates(fates, awaits), {"global_batch_size": None}, max_epochs=2, accumulate_grad_batches=accumulation
    )
    trainer.fit(model := Noted(), make_loader(Shard(), batch_size=1))
    return weights(model)


STREAMS = {
    "plain": (1, DataLoader),
    "accumulated": (2, functools.partial(DataLoader, num_workers=1, multiprocessing_context="fork")),
    "torchdata": (1, StatefulDataLoader),
}


@pytest.mark.parametrize(
    ("kind", "returns"),
    [
        ("plain", True),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("accumulated", False), ("torchdata", True)]
        ),
    ],
)
def test_a_stream_keeps_its_place_and_no_sample_is_used_twice(start, kind, returns):
    fates = [(1, "on_train_batch_start", 4 // STREAMS[kind][0], SIGKILL)]
    job = start(_fit_a_stream, [3], fates, (6, 3 * returns), kind, backend=None)
    if returns:
        job.await_marks("dawdling")
        job.restart(1)
    results = [job.value(rank) for rank in (0, 2, 1)[: 2 + returns]]
    steps, epochs = {}, [[], []]
    for line in {line for path in job.directory.glob("seen-*") for line in path.read_text().splitlines()}:
        epoch, step, sample = map(int, line.split())
        steps.setdefault(step, []).append([sample])
        epochs[epoch].append(sample)
    left_out = [] if returns else range(13, 48, 3)
    assert sorted(epochs[0]) == [each for each in range(48) if each not in left_out]
    assert sorted(epochs[1]) == [*range(48)]
    for result in results:
        assert_close(result, plain([steps[step] for step in sorted(steps)], net=Steady))
    assert "shard is left out of this epoch" in job.outcome(0).log


class Reshuffled(IterableDataset):
    """Begins with other samples in every process."""

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(300), 24))


def _fit_a_reshuffled_stream(_rank):
    fates = Fates([(1, "on_train_batch_start", 2, SIGKILL)], (3, 3))
    make_trainer(fates, {"global_batch_size": None}, max_epochs=2).fit(
        model := Steady(), DataLoader(Reshuffled(), 3)
    )
    return weights(model), len(model.seen)


@pytest.mark.slow
def test_a_rank_that_cannot_find_its_place_rests_until_the_next_epoch(start):
    job = start(_fit_a_reshuffled_stream, [3], backend=None)
    job.await_marks("dawdling")
    job.restart(1)
    (first, _), (returned, batches), _ = job.values()
    assert torch.equal(first, returned) and 8 <= batches <= 9  # it may run one stand-in
    assert "cannot find its place" in job.outcome(1).log


def _fit_apart(_rank, fates, awaits, every):
    strategy = {
        "sync_every": every,
        "sync_warmup": 2,
        "bits": 4,
        "layer_min_size": 1,
        "global_batch_size": SAMPLES,
    }
    trainer = make_trainer(Fates(fates, awaits), strategy, max_epochs=2)
    trainer.fit(model := Steady(), DataLoader([*range(SAMPLES)] * 24, shuffle=True))
    return weights(model), model(torch.arange(SAMPLES)).item(), trainer.global_step, trainer.world_size


@pytest.mark.parametrize("every", [4, pytest.param(16, marks=pytest.mark.slow)])
def test_hosts_that_train_apart_come_and_go(start, every):
    unbroken = start(_fit_apart, [2, 1, 1], (), None, every, backend=None).value(0)
    fates = [(2, "on_after_backward", 8, SIGKILL), (0, "on_train_batch_end", 15, SIGKILL)]
    job = start(_fit_apart, [2, 1, 1], fates, (20, 3), every, backend=None)
    job.await_marks("dawdling")
    job.restart(2)
    for rank in (1, 2, 3):
        found = job.value(rank)
        assert torch.equal(found[0], job.value(1)[0]) and found[2:] == (48, 3)
        assert found[1] == pytest.approx(unbroken[1], rel=0.05)
    assert unbroken[1] < 0.9 * Net()(torch.arange(SAMPLES))


class Paced(Steady, Validated):
    def on_train_batch_start(self, *_):
        time.sleep(0.02)
        if self.trainer.world_size == 5:
            mark(f"step-of-{os.getpid()}")
        self.trainer.should_stop = Path("enough").exists()


def _fit_until_enough(_rank):
    trainer = make_trainer(Fates(), max_epochs=-1)
    trainer.fit(model := Paced(), DataLoader(range(SAMPLES), shuffle=True), DataLoader(HELD_OUT, 2))
    return weights(model), trainer.global_step


@pytest.mark.slow
def test_kills_at_random_moments_also_amid_a_regrouping(start):
    draw, job = random.Random(0), start(_fit_until_enough, [2, 2, 1], backend=None)
    for _ in range(6):
        job.await_marks(*(f"step-of-{each.pid}" for each in job.processes))
        for victim in (victims := draw.sample(range(5), 2)):
            time.sleep(draw.uniform(0, 0.4))
            job.signal(SIGKILL, victim)
        for victim in victims:
            job.restart(victim)
    job.await_marks(*(f"step-of-{each.pid}" for each in job.processes))
    (job.directory / "enough").touch()
    for found, steps in job.values():
        assert_close(found, plain(global_steps(SAMPLES, SIZE, steps // 6 + 1)[:steps], net=Steady))


class Augmented(Dataset):
    def __len__(self):
        return 30 * SIZE

    def __getitem__(self, index):
        with Path("loads").open("a") as file:
            print(index, torch.rand(()).item(), file=file)
        return index


def _fit_with_augmentation(_rank):
    trainer = make_trainer(Fates([(1, "on_train_batch_start", 25, SIGKILL)]), max_epochs=1)
    trainer.fit(Steady(), DataLoader(Augmented(), num_workers=1, multiprocessing_context="fork"))
    return trainer.global_step


def test_workers_that_use_random_numbers_do_not_load_the_epoch_again(start):
    job = start(_fit_with_augmentation, [3], backend=None)
    assert job.value(0) == job.value(2) == 30
    assert len((job.directory / "loads").read_text().splitlines()) < 45 * SIZE


class Keeper(Steady):
    def on_train_batch_start(self, _batch, _number):
        vars(self).setdefault("kept", self.trainer.strategy.model)


def _use_a_kept_wrapper(_rank):
    trainer = make_trainer(Fates([(1, "on_train_batch_start", 2, SIGKILL)]), max_epochs=1)
    trainer.fit(model := Keeper(), DataLoader(range(SAMPLES)))
    with pytest.raises(RuntimeError, match="the ranks have regrouped since"):
        model.kept(torch.arange(2))
    return trainer.global_step


def test_a_wrapper_from_before_a_regrouping_is_refused(start):
    job = start(_use_a_kept_wrapper, [3], backend=None)
    assert job.value(0) == job.value(2) == 6


def _be_refused(_rank):
    with pytest.raises(ValueError, match="min_ranks is 3, but the job has only 2 ranks"):
        make_trainer(Fates(), {"min_ranks": 3}).fit(Model(), DataLoader(range(8)))
    with pytest.raises(ValueError, match=r"min_ranks needs global_batch_size .* pass global_batch_size=6"):
        make_trainer(Fates(), {"global_batch_size": None}).fit(Model(), DataLoader(range(8), 3))


def test_what_cannot_work_is_refused_with_the_fix(start):
    start(_be_refused, [2], backend=None).values()
    for other in ({"transport": "mpi"}, {"process_group_backend": "gloo"}):
        with pytest.raises(ValueError, match=f"min_ranks=2 cannot be used with {next(iter(other))}"):
            CgxStrategy(min_ranks=2, **other)
