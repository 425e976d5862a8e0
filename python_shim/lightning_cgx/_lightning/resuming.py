"""Makes a resumed fit see the batches that an unbroken one would. Lightning starts the loader afresh."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_cgx._lightning import private
from lightning_cgx._torch import loaders as _loaders
from lightning_cgx._torch.patches import Patches, lookup


class Resuming:
    """Lasts for one fit."""

    def __init__(self, trainer: Any, patches: Patches, feeding: Any) -> None:
        """`feeding` is told how many batches are `skipped`."""
        self._trainer, self._feeding = trainer, feeding
        self._is_due = False
        self._owes_end_of_batch = False  # the checkpoint came before the validation that may be due
        self._data_has_state = False
        self.saved_length: float | None = None  # of an epoch, if the checkpoint tells it
        patches.wrap(trainer.fit_loop, "load_state_dict", self._load)
        patches.wrap(trainer.fit_loop.epoch_loop, "reset", self._reset)
        patches.wrap(trainer, private.BEGIN_EPOCH, self._begin_epoch)
        patches.wrap(trainer, private.END_EPOCH, self._end_epoch)

    def _load(self, load: Callable[..., None], state: dict[str, Any]) -> None:
        """Turns the many places where a checkpoint can be made into two: within an epoch, and before one."""
        load(state)
        trainer, loop = self._trainer, self._trainer.fit_loop
        if state["state_dict"].get("combined_loader") or private.takes_iterator(trainer):
            return  # the loader keeps its own place, or the program does
        self._is_due = True
        self._data_has_state = type(trainer.datamodule).__qualname__ in private.loaded_checkpoint(trainer)
        epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
        done = batches.current.processed
        batches.is_last_batch &= batches.current.ready == done
        has_ended = epochs.current.processed >= epochs.current.started
        is_within = not has_ended or (done > 0 and not batches.is_last_batch)  # max_steps has cut it short
        self._owes_end_of_batch = not has_ended and batches.current.completed < done
        epoch = epochs.current.processed - (has_ended and is_within)
        for counts in (epochs.total, epochs.current):
            counts.ready = counts.started = epoch + is_within
            counts.processed = counts.completed = epoch
        if not batches.is_last_batch and done % trainer.accumulate_grad_batches:
            self._owes_end_of_batch = False  # the accumulated gradients are lost, so their batches come again
            _move(batches, done - done % trainer.accumulate_grad_batches)
        else:
            _move(batches, done)
        loop.restarting = True
        loop.epoch_loop.restarting = is_within

    def _reset(self, reset: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            if self._is_due and self._can_skip():
                warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
            reset()

    def _begin_epoch(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        self._feeding.skipped = 0
        if not self._is_due:
            begin(fetcher)
            return
        self._is_due, loop = False, self._trainer.fit_loop.epoch_loop
        self._follow_length(loop.batch_progress)
        done = loop.batch_progress.current.ready
        if self._can_skip():
            self._skip(fetcher, done)
        begin(fetcher)
        if self._owes_end_of_batch:
            loop.restarting = False
            lookup(self._trainer, private.END_BATCH)(fetcher)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        """Lightning keeps ReduceLROnPlateau from stepping in a resumed epoch, lest its metric be missing."""
        trainer = self._trainer
        monitors = {each.monitor for each in trainer.lr_scheduler_configs if each.reduce_on_plateau}
        if monitors and monitors <= trainer.callback_metrics.keys():
            private.end_restart(trainer)
        end()

    def _follow_length(self, batches: Any) -> None:
        saved, length = self.saved_length, self._trainer.num_training_batches
        if saved and saved != length and isinstance(saved, int) and isinstance(length, int):
            accumulation = self._trainer.accumulate_grad_batches
            _move(
                batches, torch.ops.cgx._batch_to_resume_at(batches.current.ready, saved, length, accumulation)
            )

    def _can_skip(self) -> bool:
        """A source of data with a state of its own may already have gone back to its place."""
        for loader in private.combined_loader(self._trainer.fit_loop).flattened:
            sampler = getattr(loader, "sampler", None)
            if _loaders.is_indexed(loader) and loader.batch_size and type(sampler) in _STATELESS_SAMPLERS:
                continue
            parts = loader, sampler, getattr(loader, "dataset", None), getattr(loader, "batch_sampler", None)
            if self._data_has_state or any(hasattr(each, "load_state_dict") for each in parts):
                return False
        return True

    def _skip(self, fetcher: Any, count: int) -> None:
        trainer = self._trainer
        combined = private.combined_loader(trainer.fit_loop)
        loaders = combined.flattened
        is_quick = len(loaders) == 1 and _loaders.is_indexed(loaders[0])
        is_quick = is_quick and count > 0 and type(loaders[0]).__iter__ is DataLoader.__iter__
        if count:
            how = "skips" if is_quick else "reads and skips"
            rank_zero_info(f"cgx: the fit {how} the first {count} batches of epoch {trainer.current_epoch}")
        self._feeding.skipped = count
        # Lightning has started the loader before it was told the epoch, and its workers have drawn ahead.
        if is_quick or trainer.current_epoch > 0:
            combined.flattened = [_loaders.Resumed(loaders[0], count)] if is_quick else loaders
            iter(fetcher)
            combined.flattened = loaders
        for _ in range(count):
            next(fetcher, None)
        fetcher.fetched -= count  # Lightning adds them


_STATELESS_SAMPLERS = DistributedSampler, RandomSampler, SequentialSampler


def _move(batches: Any, done: int) -> None:
    """Sets Lightning's counts to `done` whole batches of this epoch."""
    total = batches.total.processed + done - batches.current.processed
    for counts, count in ((batches.total, total), (batches.current, done)):
        counts.ready = counts.started = counts.processed = counts.completed = count
