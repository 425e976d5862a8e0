"""Takes a loader past its first batches without loading them, and sees whether its workers need them."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch.utils.data import DataLoader

from lightning_cgx._formats import GeneratorStates
from lightning_cgx._torch import loaders
from lightning_cgx._torch.generators import Generators
from lightning_cgx._torch.patches import Patches


def can_skip(loader: object) -> bool:
    return loaders.is_indexed(loader) and type(loader).__iter__ is DataLoader.__iter__


def repeating(loader: loaders.Loader, times: Callable[[int], int]) -> loaders.Loader:
    """Returns one that loads each batch as many times as its number asks for, which may be none."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"

    def wanted() -> Iterator[object]:
        for number, indices in enumerate(getattr(loader, name)):
            yield from [indices] * times(number)

    return loaders.changed(loader, **{name: wanted()}, persistent_workers=False)


class Workers:
    """Sees whether a loader's workers ever draw from their global random generators. Each has a copy."""

    def __init__(self) -> None:
        self.have_drawn = torch.tensor(False, device="cpu").share_memory_()
        self._first_states: GeneratorStates | None = None

    def watch(self, loader: loaders.Loader, patches: Patches) -> None:
        """Those that are started while the patches last stay watched."""
        patches.set(loader, "worker_init_fn", functools.partial(self._begin, loader.worker_init_fn))
        patches.set(loader, "collate_fn", functools.partial(self._collate, loader.collate_fn))

    def _begin(self, begin: Callable[[int], None] | None, worker: int) -> None:
        if begin:
            begin(worker)
        self._first_states = Generators(torch.device("cpu")).save()

    def _collate(self, collate: Callable[[list[object]], object], samples: list[object]) -> object:
        batch = collate(samples)
        if not self.have_drawn and self._first_states != Generators(torch.device("cpu")).save():
            self.have_drawn.fill_(True)
        return batch
