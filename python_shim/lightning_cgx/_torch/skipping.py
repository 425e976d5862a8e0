"""Takes a loader past its first batches without loading them, and sees whether its workers need them."""

import random
from collections.abc import Callable, Iterator

import numpy
import torch
from torch.utils.data import DataLoader

from lightning_cgx._formats import GeneratorStates
from lightning_cgx._torch import loaders
from lightning_cgx._torch.generators import Generators


def can_skip(loader: object) -> bool:
    return loaders.is_indexed(loader) and type(loader).__iter__ is DataLoader.__iter__


def with_only(
    loader: loaders.Loader, is_wanted: Callable[[int], bool]
) -> tuple[loaders.Loader, torch.Tensor]:
    """Returns one that loads only the batches whose numbers are wanted.

    The tensor becomes true if a worker draws random numbers for its first batch, before that batch arrives.
    """
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"

    def wanted() -> Iterator[object]:
        yield from (each for number, each in enumerate(getattr(loader, name)) if is_wanted(number))

    watch = _Watch(loader)
    changes = {name: wanted(), "worker_init_fn": watch.begin, "collate_fn": watch.collate}
    return loaders.changed(loader, **changes, persistent_workers=False), watch.has_drawn


class _Watch:
    """Each worker has a copy."""

    def __init__(self, loader: loaders.Loader) -> None:
        self._begin, self._collate = loader.worker_init_fn, loader.collate_fn
        self.has_drawn = torch.tensor(False, device="cpu")
        if loader.num_workers:
            self.has_drawn.share_memory_()
        self._states: GeneratorStates | None = None

    def begin(self, worker: int) -> None:
        if self._begin:
            self._begin(worker)
        # A dataset may seed a generator of its own from these. That then shows in its first batch.
        torch.default_generator.seed()
        random.seed()
        numpy.random.seed()
        self._states = Generators(torch.device("cpu")).save()

    def collate(self, samples: list[object]) -> object:
        batch, states, self._states = self._collate(samples), self._states, None
        if states and states != Generators(torch.device("cpu")).save():
            self.has_drawn.fill_(True)
        return batch
