"""Takes a Trainer's loaders in hand: deals their samples anew, and pads the epochs of the shorter ones."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_cgx._lightning import private
from lightning_cgx._lightning.voting import Voting
from lightning_cgx._padding import Padding
from lightning_cgx._torch import loaders as _loaders

_ALLOW_NO_BATCHES = "allow_zero_length_dataloader_with_multiple_devices"


class Feeding:
    """Lasts for one run of a Trainer."""

    def __init__(self, trainer: Any, voting: Voting, global_batch_size: int | None, is_exact: bool) -> None:
        self._trainer, self._voting = trainer, voting
        self._global_batch_size, self._is_exact = global_batch_size, is_exact
        self._loop: Any = None  # whose loaders are being set up
        self._batches: Any = None  # a GlobalBatches
        self._padding: Padding | None = None
        self.may_evaluate_nothing = False  # some rank, in the validation or test that was set up last
        self.skipped = 0  # batches at the start of this epoch that an earlier run has trained on
        for loop in (trainer.fit_loop, *private.evaluation_loops(trainer)):
            voting.patches.wrap(loop, "setup_data", functools.partial(self._set_up, loop))
        for loop in private.evaluation_loops(trainer):
            voting.patches.wrap(loop, private.END_LOADER, functools.partial(self._end_loader, loop))
        voting.patches.wrap(trainer, private.BEFORE_FIRST_FETCH, self._pad)
        voting.patches.callback(lambda: private.stop_redealing(private.combined_loader(trainer.fit_loop)))

    @property
    def may_lack_batches(self) -> bool:
        return bool(self._padding or self._global_batch_size)

    def prepare(self, loader: Any) -> Any:
        if self._loop is self._trainer.fit_loop and self._global_batch_size:
            loader = _loaders.Dealer(loader).by_global_batches(self._global_batch_size)
            self._batches = loader.batch_sampler
        elif self._loop in private.evaluation_loops(self._trainer) and self._is_exact:
            loader = _loaders.Dealer(loader).without_padding()
        return loader

    def share(self) -> int | None:
        """Returns the samples of this training batch under global_batch_size, or 0 for a stand-in."""
        if self._global_batch_size:
            return self._batches.shares.share(self._trainer.fit_loop.batch_idx)
        if self._padding and self._padding.dealt - private.batches_ahead(self._trainer) > self._padding.own:
            return 0
        return None

    def balance(self, paces: list[float]) -> None:
        self._batches.shares.balance(self._trainer.fit_loop.batch_idx + self._batches.lead + 1, paces)

    def _set_up(self, loop: Any, set_up: Callable[[], None]) -> None:
        module, limits = self._trainer.lightning_module, private.evaluation_limits(loop)
        allowed, self._loop = getattr(module, _ALLOW_NO_BATCHES), loop
        setattr(module, _ALLOW_NO_BATCHES, True)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*but local rank has zero length")
                if self._is_exact:
                    warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")
                set_up()
        finally:
            setattr(module, _ALLOW_NO_BATCHES, allowed)
            self._loop = None
        if private.evaluation_limits(loop) is not limits:
            self._keep_in_loop(loop)

    def _keep_in_loop(self, loop: Any) -> None:
        """Lightning would skip the loop on a rank that has no batch for it, with its hooks' collectives."""
        limits, loaders = private.evaluation_limits(loop), private.combined_loader(loop).flattened
        counts = self._poll(-1 if any(map(_is_stream, loaders)) else sum(limits))
        self.may_evaluate_nothing = any(counts) and min(counts) <= 0
        if self.may_evaluate_nothing and not any(limits):
            limits[0] = 1

    def _end_loader(self, loop: Any, end: Callable[[], None]) -> None:
        if self.may_evaluate_nothing and loop.num_dataloaders == 1:
            self._voting.metrics.adopt()
        end()

    def _pad(self, go_on: Callable[[], None]) -> None:
        go_on()
        combined = private.combined_loader(self._trainer.fit_loop)
        if self._global_batch_size and len(combined.flattened) > 1:
            raise ValueError(
                f"global_batch_size needs one training loader, and there are {len(combined.flattened)}. "
                "Join their datasets, as with ConcatDataset or StackDataset"
            )
        self._padding = None
        private.stop_redealing(combined)
        if self._trainer.world_size == 1 or private.takes_iterator(self._trainer):
            return
        own = private.limited_length(combined)
        lengths = self._poll(own)
        has_stream = any(self._poll(any(map(_is_stream, combined.flattened))))
        if has_stream and self._trainer.strategy._trains_apart:
            return  # the hosts would have to ask each other before every batch
        if has_stream or min(lengths) < max(lengths):
            self._padding = padding = Padding(self._voting.vote, self._voting.group)
            longest = max(lengths)

            def deal(batches: Iterator[Any]) -> Iterator[Any]:
                batches = itertools.islice(batches, None if math.isinf(own) else own)
                certain = self.skipped if has_stream else int(longest)
                dealt = padding.deal((batch for batch, _, _ in batches), certain=certain)
                return zip(dealt, itertools.count(), itertools.repeat(0))

            private.redeal(combined, deal, longest if math.isinf(longest) else int(longest))

    def _poll(self, number: float) -> list[float]:
        return self._voting.vote.poll("when a loader is set up", number, True)


def _is_stream(loader: Any) -> bool:
    """Whether its length is unknown, or only an estimate."""
    source = loader.dataset if isinstance(loader, DataLoader) else loader
    return isinstance(source, IterableDataset) or not hasattr(source, "__len__")
