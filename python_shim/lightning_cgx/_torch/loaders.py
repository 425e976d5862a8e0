"""Says what can be known of a loader, and makes copies of it that draw other indices."""

import contextlib
import copy
import functools
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Protocol, TypeGuard, cast

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from lightning_cgx._team import Team
from lightning_cgx._torch.patches import Patches, lookup

Loader = DataLoader[object]  # a program may pass any iterable as one
Sampler = DistributedSampler[int]


class Stateful(Protocol):
    def state_dict(self) -> object: ...
    def load_state_dict(self, state: object, /) -> None: ...


# Their order follows from the epoch and the generators alone, so a program cannot move them on.
_STOCK_SAMPLERS = DistributedSampler, RandomSampler, SequentialSampler, WeightedRandomSampler


def is_indexed(loader: object) -> TypeGuard[Loader]:
    """Whether its samples can be had by their indices."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def length_of(loader: object) -> float:
    try:
        return len(loader)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return math.inf


def sampler_of(loader: object) -> object:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def copy_epoch(source: Loader, target: Loader) -> None:
    cast(Sampler, sampler_of(target)).set_epoch(cast(Sampler, sampler_of(source)).epoch)


def _wrapped_sampler(sampler: object) -> Iterable[int] | None:
    """Lightning shards a program's own sampler by a DistributedSampler over a list of its indices."""
    is_wrapper = type(sampler).__name__ == "DistributedSamplerWrapper"
    return sampler.dataset._sampler if is_wrapper else None  # type: ignore[attr-defined]


def _has_stock_batches(loader: Loader) -> bool:
    """torchdata has a BatchSampler of its own, which differs only by its state."""
    kind = type(loader.batch_sampler)
    return kind.__name__ == "BatchSampler" and kind.__module__.startswith(("torch.", "torchdata."))


def is_predictable(loader: object) -> bool:
    """Whether it has as many batches as it says, and starts afresh in every iteration."""
    if not is_indexed(loader):
        return isinstance(loader, list | tuple | range)
    if isinstance(loader.batch_sampler, GlobalBatches):
        return True
    sampler = sampler_of(loader)
    is_stock = type(_wrapped_sampler(sampler) or sampler) in _STOCK_SAMPLERS
    return is_stock and (loader.batch_sampler is None or _has_stock_batches(loader))


def _parts_of(loader: object) -> list[object]:
    sampler = sampler_of(loader)
    dataset = None if is_indexed(loader) else getattr(loader, "dataset", None)
    return [getattr(loader, "batch_sampler", None), sampler, _wrapped_sampler(sampler), dataset]


def generators_in(loader: object) -> list[torch.Generator]:
    found = (getattr(each, "generator", None) for each in (loader, *_parts_of(loader)))
    return [each for each in found if isinstance(each, torch.Generator)]


@contextlib.contextmanager
def drawing_one_order(loaders: Iterable[object]) -> Iterator[None]:
    """torchdata starts a sampler again when it loads a state, and a random one would draw anew."""
    with Patches() as patches:
        for sampler in (each for each in map(sampler_of, loaders) if _wrapped_sampler(each) is not None):
            patches.wrap(sampler, "dataset.reset", functools.cache(lambda reset: reset()))
        yield


def has_state(part: object) -> TypeGuard[Stateful]:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def holders_of_state(loader: object) -> list[Stateful]:
    """Returns what knows the loader's place. With workers its parts do not, as those draw ahead."""
    if has_state(loader):
        return [loader]
    return [] if getattr(loader, "num_workers", 0) else list(filter(has_state, _parts_of(loader)))


class Dealer:
    """A loader's samples as all ranks see them. To make one is a collective."""

    def __init__(self, loader: object, team: Team, sharding: dict[str, int]) -> None:
        """`sharding` has the rank and num_replicas that the job's DistributedSampler must have."""
        self.obstacle = _obstacle(loader, sharding)
        # They are these unless there is an obstacle.
        self._loader, sampler = cast(Loader, loader), cast(Sampler, sampler_of(loader))
        own = None
        if not self.obstacle:
            lead = self._loader.num_workers * (self._loader.prefetch_factor or 0)
            own = _samples_of(sampler), sampler.seed, lead
        found = team.gather(own, "the comparison of the ranks' loaders")
        if None in found:
            self.obstacle = self.obstacle or f"rank {found.index(None)} has another kind of loader"
            return
        lengths, seeds, leads = zip(*filter(None, found), strict=True)
        if min(lengths) != max(lengths):
            self.obstacle = (
                f"its dataset has {min(lengths)} samples on one rank and {max(lengths)} on another. "
                "Give every rank the whole dataset"
            )
        self._samples, self._lead = lengths[0], max(leads)
        self._sampler = copy.copy(sampler)
        self._sampler.seed = seeds[0]  # a program may seed each rank differently

    def by_global_batches(self, size: int) -> Loader:
        loader = self._loader
        if not self.obstacle and (loader.batch_sampler is None or not loader.in_order):
            self.obstacle = "it must have a batch_size, and in_order=True"
        self._check(f"global_batch_size={size}")
        batches = GlobalBatches(self._sampler, size, lookup(loader, "batch_sampler.drop_last"), self._lead)
        batch_size = math.ceil(size / self._sampler.num_replicas)
        return changed(loader, sampler=self._sampler, batch_sampler=batches, batch_size=batch_size)

    def without_padding(self) -> Loader:
        if not isinstance(sampler_of(self._loader), DistributedSampler):  # the program has split the samples
            return self._loader
        self._check("exact_evaluation=True")
        # DistributedSampler cuts its order to total_size, and takes every so many from its rank on.
        sampler = copy.copy(self._sampler)
        sampler.drop_last, sampler.total_size = True, self._samples
        sampler.num_samples = len(range(sampler.rank, self._samples, sampler.num_replicas))
        if batches := copy.copy(self._loader.batch_sampler):
            vars(batches).update(sampler=sampler, drop_last=False)
        return changed(self._loader, sampler=sampler, batch_sampler=batches, drop_last=False)

    def _check(self, argument: str) -> None:
        if self.obstacle:
            raise ValueError(f"{argument} cannot be used with this loader: {self.obstacle}")


def _obstacle(loader: object, sharding: dict[str, int]) -> str:
    """Returns why the loader's samples cannot be dealt anew, or nothing."""
    if not isinstance(loader, DataLoader):
        return f"it is a {type(loader).__name__}. Use a DataLoader"
    if not is_indexed(loader):
        return f"{type(loader.dataset).__name__} is an IterableDataset. Use a map-style dataset"
    if not (loader.batch_sampler is None or _has_stock_batches(loader) or is_predictable(loader)):
        return "it has a batch_sampler of its own. Give it a batch_size instead"
    if not isinstance(sampler := sampler_of(loader), DistributedSampler):
        return "its sampler is not a DistributedSampler. Remove use_distributed_sampler=False"
    if not _pads_at_the_end(sampler):
        return "it has a DistributedSampler of its own. Give it a sampler that is the same on all ranks"
    if (sampler.rank, sampler.num_replicas) != (sharding["rank"], sharding["num_replicas"]):
        return "its DistributedSampler has another rank or num_replicas than the job. Leave them out"
    return ""


def _pads_at_the_end(sampler: object) -> TypeGuard[Sampler]:
    return type(sampler) is DistributedSampler or _wrapped_sampler(sampler) is not None


def _samples_of(sampler: Sampler) -> int:
    return len(cast(Sized, sampler.dataset))


class GlobalBatches:
    """A batch sampler over the C++ Shares. `sampler` is there to be told the epoch."""

    def __init__(self, sampler: Sampler, batch_size: int, drop_last: bool, lead: int) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last
        self._lead = lead  # how many batches the workers of any rank draw ahead
        seed = sampler.seed if sampler.shuffle else None
        layout = sampler.rank, sampler.num_replicas, _samples_of(sampler)
        self.shares = torch.classes.cgx._Shares(*layout, batch_size, drop_last, seed)

    def __len__(self) -> int:
        return self.shares.batches()

    def __iter__(self) -> Iterator[list[int]]:
        self.shares.begin_epoch(self.sampler.epoch)
        indices: Sequence[int] = range(_samples_of(self.sampler))
        if (own := _wrapped_sampler(self.sampler)) is not None:
            with torch.random.fork_rng(devices=[]):  # the ranks' generators differ, and their draws must not
                generator = torch.default_generator.manual_seed(self.sampler.seed + self.sampler.epoch)
                if isinstance(getattr(own, "generator", None), torch.Generator):
                    own = copy.copy(own)
                    vars(own)["generator"] = generator
                indices = list(own)
        for batch in range(len(self)):
            yield [indices[each] for each in self.shares.draw(batch)]

    def balance(self, batch: int, paces: list[float]) -> None:
        self.shares.balance(batch + self._lead + 1, paces)

    def __reduce__(self) -> tuple[object, ...]:
        return GlobalBatches, (self.sampler, self.batch_size, self.drop_last, self._lead)


class LastSampleApart:
    """A batch sampler in which each rank's last sample is a batch of its own.

    DistributedSampler repeats samples until they divide among the ranks. That batch is then a stand-in where
    it is such a repeat, and the ranks' batches keep equal shapes.
    """

    def __init__(self, batches: BatchSampler) -> None:
        self._batches, self.sampler, self.count = batches, cast(Sampler, batches.sampler), 0

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __len__(self) -> int:
        is_stock = type(self._batches).__name__ == "BatchSampler"
        return len(self._batches) + (not is_stock or (len(self.sampler) - 1) % self._batches.batch_size > 0)

    def __iter__(self) -> Iterator[list[int]]:
        batches = [list(each) for each in self._batches]
        last = batches[-1][-1] if type(self._batches).__name__ == "BatchSampler" else list(self.sampler)[-1]
        for holder in [each for each in batches if last in each][-1:]:
            del holder[~holder[::-1].index(last)]
            batches = [*filter(None, batches), [last]]
        self.count = len(batches)
        return iter(batches)


def for_evaluation(loader: Loader) -> Loader:
    """Returns a loader whose padding `padding_in` can name, or the same if there is none to name."""
    batches = getattr(loader, "batch_sampler", None)
    if not _is_padded(loader) or batches is None or isinstance(batches, LastSampleApart):
        return loader
    # Its last batch is dropped, and the padding with it, unless that is full.
    if getattr(batches, "drop_last", False) and len(batches.sampler) % getattr(batches, "batch_size", 1):
        return loader
    return changed(loader, batch_sampler=LastSampleApart(batches))


def padding_in(loader: object) -> int | None:
    """Returns the number of this rank's batch that is only padding, once the loader has been started."""
    sampler = sampler_of(loader)
    if not (_is_padded(loader) and _pads_at_the_end(sampler)):
        return None
    if sampler.rank < _samples_of(sampler) % sampler.num_replicas:
        return None
    if loader.batch_sampler is None:
        return len(loader) - 1
    return loader.batch_sampler.count - 1 if isinstance(loader.batch_sampler, LastSampleApart) else None


def _is_padded(loader: object) -> TypeGuard[Loader]:
    sampler = sampler_of(loader)
    return is_indexed(loader) and _pads_at_the_end(sampler) and sampler.total_size > _samples_of(sampler)


def resharded(loader: Loader, sharding: dict[str, int]) -> Loader:
    """Returns it with a DistributedSampler for these ranks, if it has one that was made for others."""
    sampler = sampler_of(loader)
    if not (is_indexed(loader) and _pads_at_the_end(sampler)):
        return loader
    sampler = copy.copy(sampler)
    sampler.rank, sampler.num_replicas = sharding["rank"], sharding["num_replicas"]
    rounded = math.floor if sampler.drop_last else math.ceil
    sampler.num_samples = rounded(_samples_of(sampler) / sampler.num_replicas)
    sampler.total_size = sampler.num_samples * sampler.num_replicas
    batches = loader.batch_sampler
    if batches := copy.copy(batches._batches if isinstance(batches, LastSampleApart) else batches):
        vars(batches)["sampler"] = sampler
    return changed(loader, sampler=sampler, batch_sampler=batches)


def changed(loader: Loader, **attributes: object) -> Loader:
    """Keeps the loader's class and all else. Its constructor may take other arguments than DataLoader's."""
    loader = copy.copy(loader)
    vars(loader).update(attributes, _iterator=None)
    return loader
