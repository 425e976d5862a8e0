"""With dropout and any kind of loader, a resumed fit has the bits of the unbroken one."""

import itertools
import os

import lightning.pytorch as pl
import numpy
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from support.regression import Model, fit
from support.small_fit import launch, weights


class Noisy(Model):
    def __init__(self, make_loader):
        super().__init__()
        self.layers.insert(2, torch.nn.Dropout(0.5))
        self.make_loader = make_loader
        pl.seed_everything(7, verbose=False)
        torch.manual_seed(int(os.environ["RANK"]))

    def train_dataloader(self):
        return self.make_loader(self)


class Augmented(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index + 20 * int(torch.randint(3, ())) + 100 * numpy.random.randint(2)


class SeldomAugmented(Augmented):
    """Most batches are the same whatever it draws."""

    def __getitem__(self, index):
        return index + 20 * int(torch.randint(9, ())) * (index > 7)


class LateAugmented(Augmented):
    """Draws only for the third and the fifth batch of each rank."""

    def __getitem__(self, index):
        return super().__getitem__(index) if index // 4 in (2, 4) else index


class OwnNoise(Augmented):
    def __getitem__(self, index):
        return index + 20 * int(self.noise.integers(14))

    @staticmethod
    def seed(_worker):
        info = torch.utils.data.get_worker_info()
        info.dataset.noise = numpy.random.default_rng(info.seed)


def _by_workers(dataset, workers, **options):
    sampler = DistributedSampler(dataset, shuffle=False)
    options |= {"sampler": sampler, "num_workers": workers, "multiprocessing_context": "fork"}
    return DataLoader(dataset, 2, **options)


def _persistent(dataset, kind=DataLoader):
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    return kind(dataset, batch_size=2, sampler=WeightedRandomSampler(range(1, 21), 20), **options)


class Endless(Sampler):
    def __iter__(self):
        generator = torch.Generator().manual_seed(dist.get_rank())
        return (int(torch.randint(300, (), generator=generator)) for _ in itertools.count())


class Drawn(IterableDataset):
    def __iter__(self):
        return (int(torch.randint(300, ())) for _ in range(10 - 4 * dist.get_rank()))


class Counted(IterableDataset):
    def __init__(self):
        self.count = 0

    def __iter__(self):
        while self.count < 10:
            self.count += 1
            yield 100 * int(os.environ["RANK"]) + self.count
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def _weighted(_model):
    return DataLoader(range(20), batch_size=2, sampler=WeightedRandomSampler(range(1, 21), 20))


KINDS = {
    "augmented": (lambda _: DataLoader(Augmented(), batch_size=2, shuffle=True), {}),
    "augmented by workers": (
        lambda _: DataLoader(Augmented(), 2, num_workers=1, multiprocessing_context="fork"),
        {},
    ),
    "seldom augmented by workers": (lambda _: _by_workers(SeldomAugmented(), 1), {}),
    "augmented late by workers": (lambda _: _by_workers(LateAugmented(), 1), {}),
    "workers with their own generator": (
        lambda _: _by_workers(OwnNoise(), 2, worker_init_fn=OwnNoise.seed),
        {},
    ),
    "persistent workers": (lambda _: _persistent(range(20)), {}),
    "torchdata with persistent workers": (lambda _: _persistent(range(20), StatefulDataLoader), {}),
    "weighted": (_weighted, {}),
    "weighted global batches": (_weighted, {"strategy": {"global_batch_size": 5}}),
    "endless": (
        lambda _: DataLoader(range(300), batch_size=2, sampler=Endless()),
        {"use_distributed_sampler": False, "limit_train_batches": 5},
    ),
    "random stream": (lambda _: DataLoader(Drawn(), batch_size=2), {}),
    "stream with a state": (lambda _: DataLoader(Counted(), batch_size=2), {}),
    "torchdata": (lambda _: StatefulDataLoader(range(20), batch_size=2, shuffle=True), {}),
    "torchdata stream": (
        lambda _: StatefulDataLoader(Counted(), 2, num_workers=1, multiprocessing_context="fork"),
        {},
    ),
    "torchdata global batches": (
        lambda _: StatefulDataLoader(range(20), batch_size=2, shuffle=True),
        {"strategy": {"global_batch_size": 5}},
    ),
    "reloaded": (
        lambda model: DataLoader(range(12 + 4 * model.current_epoch), batch_size=2, shuffle=True),
        {"reload_dataloaders_every_n_epochs": 2},
    ),
    "accumulation": (lambda _: DataLoader(range(24), batch_size=2, shuffle=True), {}),
}


def _resume(rank, directory, kinds, steps=(3, 5, 7, 8)):
    for kind in kinds:
        make_loader, options = KINDS[kind]

        def run(*callbacks, kind=kind, make_loader=make_loader, options=options, **more):
            callbacks += (GradientAccumulationScheduler({1: 2}),) * (kind == "accumulation")
            fit(model := Noisy(make_loader), max_epochs=3, callbacks=list(callbacks), **options, **more)
            return model

        saver = ModelCheckpoint(directory / kind, "{step}", every_n_train_steps=1, save_top_k=-1)
        unbroken = run(saver, enable_checkpointing=True)
        for step in steps:
            path = directory / kind / f"step={step}.ckpt"
            torch.load(path, weights_only=True)
            model = run(ckpt_path=path if rank == 0 or step != 7 else directory / "on-another-disk.ckpt")
            assert model.seen == unbroken.seen[len(unbroken.seen) - len(model.seen) :], (
                kind,
                step,
                model.seen,
                unbroken.seen,
            )
            assert torch.equal(weights(model), weights(unbroken)), (kind, step)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_any_loader(tmp_path, kind):
    launch(_resume, 2, tmp_path, [kind])


@pytest.mark.smoke
def test_a_random_stream_with_unequal_shards(tmp_path):
    launch(_resume, 2, tmp_path, ["random stream"])


def _resume_with_persistent_noise(_rank, directory):
    def run(**options):
        fit(model := Noisy(lambda _: _persistent(Augmented())), **options)
        return model.seen

    def samples(batches):
        return [[each % 20 for each in batch] for batch in batches]

    saver = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
    at_end = ModelCheckpoint(directory, "{epoch}", save_top_k=-1)
    unbroken = run(max_epochs=3, callbacks=[saver, at_end], enable_checkpointing=True)
    assert run(max_epochs=3, ckpt_path=directory / "step=3.ckpt") == unbroken[3:]
    for name, step in ("step=5", 5), ("epoch=0", 5), ("step=7", 7):
        assert samples(run(max_epochs=3, ckpt_path=directory / f"{name}.ckpt")) == samples(unbroken[step:]), (
            name
        )


def test_persistent_workers_keep_their_samples_and_in_the_first_epoch_their_noise(tmp_path):
    launch(_resume_with_persistent_noise, 2, tmp_path)


def _resume_with_bit_generators(rank, directory):
    for name in ("PCG64", "Philox", "SFC64"):
        numpy.random.set_bit_generator(getattr(numpy.random, name)())
        _resume(rank, directory / name, ["augmented"], steps=[3])


def test_any_bit_generator_of_numpy(tmp_path):
    launch(_resume_with_bit_generators, 2, tmp_path)


class Scored(Model):
    """Has a metric of a few sums, one of lists and one of a large tensor."""

    def __init__(self):
        super().__init__()
        self.mean, self.all = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.pairs = torchmetrics.ConfusionMatrix("multiclass", num_classes=70)

    def training_step(self, samples):
        self.mean.update(samples)
        self.all.update(samples)
        self.pairs.update(samples, samples // 2)
        return super().training_step(samples)

    def on_train_epoch_end(self):
        self.scores = [each.compute().tolist() for each in (self.mean, self.all, self.pairs)]


def _resume_with_metrics(_rank, directory):
    data = DataLoader(range(20), batch_size=2, shuffle=True)
    saver = ModelCheckpoint(directory, "{step}", every_n_train_steps=3, save_top_k=-1)
    fit(unbroken := Scored(), data, max_epochs=1, callbacks=[saver], enable_checkpointing=True)
    torch.load(directory / "step=3.ckpt", weights_only=True)
    fit(resumed := Scored(), data, max_epochs=1, ckpt_path=directory / "step=3.ckpt")
    assert len(resumed.seen) == 2 and resumed.scores == unbroken.scores


def test_torchmetrics_of_any_kind_cover_the_whole_epoch(tmp_path):
    launch(_resume_with_metrics, 2, tmp_path)
