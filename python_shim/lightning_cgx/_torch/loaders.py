"""Makes copies of a DataLoader that draw other indices: by global batches, without padding, or resumed."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_cgx._backend.purpose import purpose
from lightning_cgx._own_group import cgx_group


def is_indexed(loader: Any) -> bool:
    """Whether its length is exact, and its samples can be had by their indices."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def distributed_sampler(loader: Any) -> Any:
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if isinstance(sampler := getattr(owner, "sampler", None), DistributedSampler):
            return sampler
    return None


class Dealer:
    """A loader's samples as all ranks see them. To make one is a collective."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._obstacle = _obstacle(loader)
        own = None
        if not self._obstacle:
            lead = loader.num_workers * (loader.prefetch_factor or 0)
            own = len(loader.dataset), loader.sampler.seed, lead
        found: list[Any] = [None] * dist.get_world_size()
        with purpose("the comparison of the ranks' loaders", "loaders"):
            dist.all_gather_object(found, own, cgx_group())
        if None in found:
            self._obstacle = self._obstacle or f"rank {found.index(None)} has another kind of loader"
            return
        lengths, seeds, leads = zip(*found, strict=True)
        if min(lengths) != max(lengths):
            self._obstacle = (
                f"its dataset has {min(lengths)} samples on one rank and {max(lengths)} on another. "
                "Give every rank the whole dataset"
            )
        self._samples, self._lead = lengths[0], max(leads)
        self._sampler = copy.copy(loader.sampler)
        self._sampler.seed = seeds[0]  # a program may seed each rank differently

    def by_global_batches(self, size: int) -> DataLoader[Any]:
        loader = self._loader
        if not self._obstacle and (loader.batch_size is None or not loader.in_order):
            self._obstacle = "it must have a batch_size, and in_order=True"
        self._check(f"global_batch_size={size}")
        batches = GlobalBatches(self._sampler, size, loader.drop_last, self._lead)
        batch_size = math.ceil(size / self._sampler.num_replicas)
        return _changed(loader, sampler=self._sampler, batch_sampler=batches, batch_size=batch_size)

    def without_padding(self) -> Any:
        if not distributed_sampler(self._loader):  # the program has split the samples itself
            return self._loader
        self._check("exact_evaluation=True")
        # DistributedSampler cuts its order to total_size, and takes every so many from its rank on.
        sampler = copy.copy(self._sampler)
        sampler.drop_last, sampler.total_size = True, self._samples
        sampler.num_samples = len(range(sampler.rank, self._samples, sampler.num_replicas))
        batches = self._loader.batch_size and BatchSampler(sampler, self._loader.batch_size, drop_last=False)
        return _changed(self._loader, sampler=sampler, batch_sampler=batches, drop_last=False)

    def _check(self, argument: str) -> None:
        if self._obstacle:
            raise ValueError(f"{argument} cannot be used with this loader: {self._obstacle}")


def _obstacle(loader: Any) -> str:
    """Returns why the loader's samples cannot be dealt anew, or nothing."""
    if not isinstance(loader, DataLoader):
        return f"it is a {type(loader).__name__}. Use a DataLoader"
    if not is_indexed(loader):
        return f"{type(loader.dataset).__name__} is an IterableDataset. Use a map-style dataset"
    if loader.batch_sampler is not None and loader.batch_size is None:
        return "it has a batch_sampler of its own. Give it a batch_size instead"
    if not isinstance(loader.sampler, DistributedSampler):
        return "its sampler is not a DistributedSampler. Remove use_distributed_sampler=False"
    if type(loader.sampler) is not DistributedSampler:
        return "it has a sampler of its own. Use shuffle=True or False, and a Subset to choose samples"
    if (loader.sampler.rank, loader.sampler.num_replicas) != (dist.get_rank(), dist.get_world_size()):
        return "its DistributedSampler has another rank or num_replicas than the job. Leave them out"
    return ""


class GlobalBatches:
    """A batch sampler over the C++ Shares. `sampler` is there to be told the epoch."""

    def __init__(self, sampler: Any, size: int, drop_last: bool, lead: int) -> None:
        self.sampler = sampler
        self.lead = lead  # how many batches the workers of any rank draw ahead
        seed = sampler.seed if sampler.shuffle else None
        self._arguments = sampler.rank, sampler.num_replicas, len(sampler.dataset), size, drop_last, seed
        self.shares = torch.classes.cgx._Shares(*self._arguments)

    def __len__(self) -> int:
        return self.shares.batches()

    def __iter__(self) -> Iterator[list[int]]:
        self.shares.begin_epoch(self.sampler.epoch)
        for batch in range(len(self)):
            yield self.shares.draw(batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return GlobalBatches, (self.sampler, *self._arguments[3:5], self.lead)


class Resumed:
    """Yields a loader's batches, but loads only the first of the `skipped` ones, and repeats that."""

    def __init__(self, loader: DataLoader[Any], skipped: int) -> None:
        self._loader, self._skipped = loader, min(skipped, len(loader))

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        name = "sampler" if self._loader.batch_sampler is None else "batch_sampler"
        indices = enumerate(getattr(self._loader, name))
        wanted = (each for number, each in indices if number == 0 or number >= self._skipped)
        batches = iter(_changed(self._loader, **{name: wanted}, persistent_workers=False))
        for first in itertools.islice(batches, 1):
            yield from itertools.repeat(first, self._skipped)
        yield from batches


def _changed(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """Keeps the loader's class and all else. Its constructor may take other arguments than DataLoader's."""
    loader = copy.copy(loader)
    vars(loader).update(attributes, _iterator=None)
    return loader
