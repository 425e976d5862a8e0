"""Gives a Trainer its training batches, in the place of Lightning's fetcher."""

import contextlib
import functools
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator

import torch

from lightning_cgx._compression import Activity
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import CombinedLoader, Trainer
from lightning_cgx._lightning.regrouping.lasting_source import LastingSource
from lightning_cgx._lightning.trainer.source import Source
from lightning_cgx._run import Run
from lightning_cgx._torch import loaders
from lightning_cgx._torch.padding import END, Padding, Supply
from lightning_cgx._torch.patches import Patches, assign, lookup


@contextlib.contextmanager
def allowing_no_batches(trainer: Trainer) -> Iterator[None]:
    with Patches() as patches, warnings.catch_warnings():
        patches.set(trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)
        warnings.filterwarnings("ignore", ".*but local rank has zero length")
        yield


class Feed(private.Fetcher):
    """An epoch lasts until the last rank has run out. Those that have run out before get stand-ins."""

    source: Source  # once there is a loader

    def __init__(self, trainer: Trainer, run: Run, before: "Feed | None" = None) -> None:
        """`before` is that of the last generation, whose loader this goes on with."""
        super().__init__()
        self.regroups = self.reshards = before is not None
        self._given: list[Iterable[object]] = []  # the loaders, as Lightning has prepared them
        self._kept: tuple[Source, list[Iterable[object]]] | None = before.loader_to_keep() if before else None
        self.is_amid_epoch = False  # at the regrouping
        self._trainer, self._run = trainer, run
        self.global_batch_size = run.options.global_batch_size
        self.earlier: tuple[int, int | None] | None = (
            None  # a rescue's ranks and global batch, if they differ
        )
        self.own_batch_size: int | None = None  # of the program's loader
        self.is_setting_up = self.is_in_use = False
        self.length: float = 0  # of the epoch, as far as the loaders tell it
        self.share: int | None = None  # of the latest batch; see Run.share
        self.dealt: tuple[loaders.GlobalBatches, int] | None = None
        self.waits = False  # to be started where a checkpoint was made
        self._padding = Padding(run.step, run.team)
        self._global_batches: loaders.GlobalBatches | None = None
        self._pads = False

    def loader_to_keep(self) -> tuple[Source, list[Iterable[object]]] | None:
        return (self.source, self._given) if self.is_in_use else self._kept

    def set_up(self, set_up: Callable[[], None]) -> None:
        """Lightning calls this before each epoch, and it does nothing unless the loader is due."""
        trainer, self.is_setting_up = self._trainer, True
        if self.is_amid_epoch and self.is_in_use and not self.waits:
            self.is_amid_epoch = False
            if not (self.global_batch_size or self.source.holders):  # the ranks that are there share it anew
                self.source.close()
                assign(trainer, private.TRAINING_LOADER, None)
        with allowing_no_batches(trainer), Patches() as patches:
            patches.callback(setattr, self, "is_setting_up", False)
            if self.takes_iterator():
                self._run.options.check("dataloader_iter")
            else:
                module = sys.modules[type(trainer.fit_loop).__module__]
                if self._kept:
                    patches.wrap(
                        module, private.REQUEST_LOADER, functools.partial(self._request, *self._kept)
                    )
                patches.wrap(module, private.MAKE_FETCHER, lambda *_: self)
                patches.wrap(
                    module,
                    private.MEASURE_LOADER,
                    lambda *_: None if self.measure() == math.inf else self.length,
                )
            set_up()

    def takes_iterator(self) -> bool:
        """Such a step draws from Lightning's own fetcher."""
        return "dataloader_iter" in inspect.signature(self._trainer.lightning_module.training_step).parameters

    def prepare(self, loader: loaders.Loader) -> loaders.Loader:
        self.own_batch_size = getattr(loader, "batch_size", None)
        self._given = [loader]
        if not (self.global_batch_size or self.earlier or self.regroups):
            return loader
        dealer = loaders.Dealer(loader, self._run.team, self._trainer.distributed_sampler_kwargs)
        if self.regroups and not self.global_batch_size:
            if dealer.obstacle or not self.own_batch_size:
                return loader
            raise ValueError(
                "min_ranks needs global_batch_size with this loader, so that the others can take a lost "
                f"rank's share. For the present batches, pass global_batch_size={self.samples_in_a_batch()}"
            )
        if self.earlier:  # the same global batches keep the steps, and so every schedule
            ranks, size = self.earlier
            if dealer.obstacle or not self.own_batch_size:
                raise ValueError(
                    f"cgx: the rescue is of a fit on {ranks} ranks, and its samples cannot be dealt to "
                    f"{self._trainer.world_size}: {dealer.obstacle or 'its loader has no batch_size'}. "
                    f"Start on {ranks} ranks. Or move the rescue and pass it as ckpt_path, "
                    "which may skip or repeat samples"
                )
            self.global_batch_size = size or ranks * self.own_batch_size
        return dealer.by_global_batches(self.global_batch_size or 0)

    def samples_in_a_batch(self) -> int | None:
        """Of all ranks together."""
        return self.global_batch_size or (
            self.own_batch_size and self.own_batch_size * self._trainer.world_size
        )

    def setup(self, combined: CombinedLoader) -> None:
        if self.global_batch_size and len(combined.flattened) > 1:
            raise ValueError(
                f"global_batch_size needs one training loader, and there are {len(combined.flattened)}. "
                "Join their datasets, as with ConcatDataset or StackDataset"
            )
        self._global_batches = combined.flattened[0].batch_sampler if self.global_batch_size else None
        kept, self._kept, self.is_in_use = self._kept, None, True
        if kept and self.is_amid_epoch and not self.global_batch_size:
            self.source = kept[0]
            self.source.fetch = self.profiled
        else:
            kind = LastingSource if self.regroups and not self.global_batch_size else Source
            self.source = kind(combined, self._run.device, self.profiled)
        self._padding = Padding(self._run.step, self._run.team)

    def teardown(self) -> None:
        if self.is_in_use:
            self.source.close()

    def measure(self) -> float:
        """Returns the epoch's length. A loader may have another in each epoch. This is a collective."""
        trainer = self._trainer
        own = self.source.measure(trainer.limit_train_batches)
        length, self._pads, _ = self._run.step.start_loader(
            "when a loader is started", own, self.source.is_predictable
        )
        self._run.may_lack_batches = self._pads or self._global_batches is not None
        self.length = length if length == math.inf else int(length)
        return self.length

    def begin_epoch(self) -> None:
        trainer = self._trainer
        if not self.is_in_use:
            return
        if isinstance(self.source, LastingSource):
            self.source.is_under_way, self.source.batches_in_a_step = True, trainer.accumulate_grad_batches
        if self.measure() != trainer.num_training_batches:
            trainer.fit_loop.max_batches = self.length
            if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
                trainer.val_check_batch = max(1, int(self.length * trainer.val_check_interval))
        self.done = self.done or self.fetched >= self.length

    def end_early(self) -> bool:
        """Ends an epoch whose loaders have had fewer batches than they said. Returns whether to validate."""
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if not (self.is_in_use and self.done):
            return False
        steps_schedulers, owes_validation = torch.ops.cgx._end_epoch_early(
            self.fetched, self.length, loop.batch_progress.is_last_batch
        )
        if steps_schedulers:
            loop.batch_progress.is_last_batch = True
            lookup(trainer, private.STEP_SCHEDULERS)("epoch", update_plateau_schedulers=False)
        is_due = trainer.val_check_batch == self.length and trainer.check_val_every_n_epoch is not None
        return owes_validation and is_due and private.validates_in_this_epoch(trainer)

    def _request(
        self,
        source: Source,
        given: list[Iterable[object]],
        request: Callable[[object], object],
        origin: object,
    ) -> object:
        """The program may take long to make its loader, so it is not asked again for a regrouping."""
        if self.is_amid_epoch and not self.global_batch_size:
            return source.combined
        source.close()
        if not self.global_batch_size:
            return request(origin)
        source.combined.flattened = given
        return source.combined

    def __iter__(self) -> "Feed":
        if not (self.waits and self.source.has_started):
            self.source.start()
            self.fetched, self.done = 0, False
        return self

    def __next__(self) -> tuple[object, int, int]:
        if self.done:
            raise StopIteration
        self._run.native.turn_to(Activity.DATA)  # until the batch begins
        batch, supply = self.source.take()
        number = self.fetched
        if self._pads:
            is_amid_step = number % self._trainer.accumulate_grad_batches > 0
            supply = self._padding.agree(batch, supply, is_amid_step=is_amid_step)
        self.done = supply != Supply.BATCH
        if supply == Supply.NOTHING:
            self._run.native.turn_to(Activity.COMPUTE)
            raise StopIteration
        self.fetched += 1
        self.share = 0 if batch is END else None
        if self._global_batches is not None:
            self.share, self.dealt = self._global_batches.shares.share(number), (self._global_batches, number)
        return self._padding.stand_in() if batch is END else batch, number, 0

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # a spawned loader worker may be sent the Trainer
