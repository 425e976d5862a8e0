"""Makes a resumed fit the unbroken one: takes each rank back to its place, and pays what was still owed."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn

from lightning_cgx._compression import log
from lightning_cgx._formats import ENTRY, Debt, Entry, Metrics, Place
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Checkpoint, Trainer
from lightning_cgx._lightning.trainer.feed import Feed
from lightning_cgx._lightning.trainer.metrics import SyncedMetrics
from lightning_cgx._lightning.trainer.places import Places
from lightning_cgx._lightning.trainer.snapshot import undoing_what_checkpoints_hold
from lightning_cgx._lightning.trainer.source import Way
from lightning_cgx._run import Run
from lightning_cgx._torch import torchmetrics
from lightning_cgx._torch.padding import END
from lightning_cgx._torch.patches import Patches, assign, lookup

# Gets a fit's ckpt_path and a way to load it, and may return another path with its checkpoint.
Chooser = Callable[[object, Callable[[], Checkpoint]], tuple[str, Checkpoint] | None]

_WAYS = {
    Way.STATE: "goes on from its loader's state after",
    Way.INDICES: "skips",
    Way.READING: "reads and skips",
}


class _Resumption(NamedTuple):
    """As in strategy/data/progress.h."""

    epoch: int
    is_within: bool
    batches: int
    is_last_batch: bool
    debt: int


class Resume:
    def __init__(
        self, trainer: Trainer, run: Run, feed: Feed, metrics: SyncedMetrics, places: Places
    ) -> None:
        self._trainer, self._run = trainer, run
        self._feed, self._metrics, self._places = feed, metrics, places
        self._due: _Resumption | None = None  # until the fit has gone back to its place
        self._entry: Entry = {}
        self._place: Place = {}
        self._is_in_place = False

    def restore_model(
        self,
        restore: Callable[..., None],
        given: object,
        weights_only: tuple[bool | None, ...],
        choose: Chooser | None,
    ) -> None:
        strategy = self._trainer.strategy
        path, sent = self._send_to_all(
            given, lambda: strategy.load_checkpoint(cast(str, given), *weights_only)
        )
        chosen = choose and choose(
            path, lambda: sent or strategy.load_checkpoint(cast(str, path), *weights_only)
        )
        path, sent = chosen or (path, sent)

        def load(load_checkpoint: Callable[..., Checkpoint], *args: object, **kwargs: object) -> Checkpoint:
            return self._with_own_data_module(sent or load_checkpoint(*args, **kwargs))

        with Patches() as patches:
            patches.wrap(strategy, "load_checkpoint", load)
            restore(path, *weights_only)

    def restore_in_place(self, checkpoint: Checkpoint, wrap_model: Callable[[], None]) -> None:
        """For a regrouping. A share of a global batch is another now, and so are its digest and its noise."""
        self._is_in_place, self._places.earlier = True, checkpoint[ENTRY]["places"]
        private.restore_in_place(self._trainer, self._with_own_data_module(checkpoint), wrap_model)
        if self._feed.global_batch_size:
            self._place = self._place | {"first batch": None, "workers have drawn": False}
        self._feed.is_amid_epoch = bool(self._due and self._due.is_within and self._due.batches)
        if state := self._place.get("metrics"):
            torchmetrics.restore(
                torchmetrics.metrics_in(self._trainer.lightning_module), state["torchmetrics"]
            )

    def restore_loops(self, load: Callable[..., None], state: object) -> None:
        """Sets Lightning's count of epochs to the start of the one that the fit goes on in."""
        load(state)
        trainer, epochs = self._trainer, self._trainer.fit_loop.epoch_progress
        if not (checkpoint := lookup(trainer, private.LOADED_CHECKPOINT)):
            return  # the Tuner is putting its own state back
        self._entry = entry = checkpoint.get(ENTRY, {})
        self._run.resume(entry, checkpoint.get("global_step", 0))
        if self._feed.takes_iterator() or not epochs.total.ready:
            return
        batches = trainer.fit_loop.epoch_loop.batch_progress
        counts = [private.counts_of(each.current) for each in (epochs, batches)]
        accumulation = entry.get("accumulation", trainer.accumulate_grad_batches)
        self._due = due = _Resumption(
            *torch.ops.cgx._find_resumption(*counts, batches.is_last_batch, accumulation)
        )
        private.set_counts(epochs.total, due.epoch)
        private.set_counts(epochs.current, due.epoch)
        private.set_counts(batches.total, batches.total.processed + due.batches - batches.current.processed)
        private.set_counts(batches.current, due.batches)
        # Without the ranks' own, rank 0's state is for all, as under stock DDP.
        self._place = self._own_place_in(entry) or {"states": lookup(trainer, private.LOADER_STATES)}
        assign(trainer, private.LOADER_STATES, [])
        trainer.should_stop, self._feed.waits = entry.get("stops", False), due.is_within

    @contextlib.contextmanager
    def as_when_loaded(self) -> Iterator[None]:
        """A program may make its loader by the epoch, so it is shown the one that it made it in."""
        trainer, epochs = self._trainer, self._trainer.fit_loop.epoch_progress.current
        loaded_in = self._entry.get("loaded in", [-1])[0]
        with Patches() as patches:
            if self._due and trainer.reload_dataloaders_every_n_epochs and loaded_in >= 0:
                patches.set(epochs, "processed", loaded_in)
                patches.set(epochs, "completed", loaded_in)
            yield

    def begin_training(self) -> None:
        trainer = self._trainer
        self._places.torchmetrics = torchmetrics.metrics_in(trainer.lightning_module)
        if not self._due:
            return
        private.end_restart(trainer)
        self._places.makes_collectives = self._place.get("makes collectives")
        if self._entry.get("loaded in", [-1, -1])[1] >= 0 and trainer.reload_dataloaders_every_n_epochs == 1:
            assign(trainer, private.EPOCHS_OF_LOADING[1], self._entry["loaded in"][1])
        if self._due.is_within:
            return
        self._restore_metrics(is_within_epoch=False)
        monitors = {each.monitor for each in trainer.lr_scheduler_configs if each.reduce_on_plateau}
        if self._due.debt == Debt.SCHEDULERS_OF_EPOCH and monitors <= trainer.callback_metrics.keys():
            lookup(trainer, private.STEP_SCHEDULERS)("epoch", update_plateau_schedulers=True)
        self._feed.source.load_for_next_epoch(self._place)
        self._feed.source.generators.restore(self._place.get("generators"))
        self._due = None

    def start_epoch(self, start: Callable[[], None]) -> None:
        """A resumed epoch runs its first hooks again, for what they set up that no checkpoint holds."""
        if self._feed.is_in_use:
            generators = self._feed.source.generators
            generators.restore(self._place.get("generators before hooks") if self._due else None)
            self._places.before_hooks = generators.save()
        with undoing_what_checkpoints_hold(self._trainer) if self._due else contextlib.nullcontext():
            start()

    def begin_epoch(self) -> Debt:
        trainer, feed, place = self._trainer, self._feed, self._place
        due, self._due, feed.waits = self._due, None, False
        if not due:
            feed.begin_epoch()
            return Debt.NOTHING
        done, saved, length = due.batches, self._entry.get("batches"), feed.measure()
        if (
            not place.keys() & {"drawn", "absent"}
            and isinstance(saved, int)
            and isinstance(length, int)
            and saved not in (0, length)
        ):
            done = torch.ops.cgx._batch_to_resume_at(done, saved, length, trainer.accumulate_grad_batches)
        debt = Debt(self._entry.get("debt") or due.debt)
        way = feed.source.go_to(
            place,
            done,
            needs_last=debt in (Debt.HOOKS_OF_BATCH, Debt.MODULES_HOOK_OF_BATCH),
            is_over=due.is_last_batch,
        )
        if way == Way.LOST:
            log.warning(
                "cgx: a rank that has come back cannot find its place, and rests until the next epoch"
            )
        elif way == Way.MOVED_ON:
            rank_zero_warn(f"cgx: no batch is skipped, as the loader has not begun epoch {due.epoch} afresh")
        elif done and not self._is_in_place:
            rank_zero_info(f"cgx: the fit {_WAYS[way]} the first {done} batches of epoch {due.epoch}")
        batches = trainer.fit_loop.epoch_loop.batch_progress
        private.set_counts(batches.current, done)
        feed.fetched, feed.done, batches.is_last_batch = done, due.is_last_batch, due.is_last_batch
        feed.begin_epoch()
        self._restore_metrics(is_within_epoch=done > 0)
        feed.source.generators.restore(place.get("generators"))
        return debt

    def repeat_hooks_of_batch(self, *, with_callbacks: bool) -> None:
        trainer, source = self._trainer, self._feed.source
        batch = source.last if source.last is not END else source.peek()
        batch = None if batch is END else batch
        batch = trainer.strategy._lightning_class("utilities.move_data_to_device")(batch, self._run.device)
        outputs = next(each["outputs"] for each in (self._place, *self._entry["places"]) if "outputs" in each)
        outputs = trainer.strategy._lightning_class("utilities.move_data_to_device")(
            outputs, self._run.device
        )
        outputs = {"loss": outputs} if isinstance(outputs, torch.Tensor) else outputs or {}
        lookup(trainer, private.BEGIN_BATCH)(batch)
        arguments = outputs, batch, trainer.fit_loop.batch_idx
        private.call_hooks(trainer, "on_train_batch_end", *arguments, with_callbacks=with_callbacks)
        lookup(trainer, private.END_HOOKS_OF_BATCH)()

    def end_validated_batch(self) -> None:
        lookup(self._trainer, private.STEP_SCHEDULERS)("step", update_plateau_schedulers=True)
        assign(self._trainer, private.LOGGER_STEP, lookup(self._trainer, private.LOGGER_STEP) + 1)

    def end_rescued_fit(self) -> None:
        """Lightning leaves out a fit that has no step left, although its last hooks have never run."""
        loop = self._trainer.fit_loop
        if not (self._due and self._feed.is_in_use):
            return
        parts = [loop.on_advance_start, loop.advance, loop.on_advance_end] if self._due.is_within else []
        for part in (loop.reset, loop.on_run_start, *parts, loop.on_run_end):
            part()

    def _send_to_all(self, path: object, load: Callable[[], Checkpoint]) -> tuple[object, Checkpoint | None]:
        if self._trainer.strategy.restore_checkpoint_after_setup:  # each rank reads its own shards
            return path, None
        can_read = bool(path) and ("://" in str(path) or os.path.exists(os.path.expanduser(str(path))))
        answers = self._run.step.poll("before a checkpoint is loaded", [bool(path), can_read])
        with_path, readers = ([rank for rank, each in enumerate(answers) if each[n]] for n in range(2))
        is_fit = self._trainer.state.fn == "fit"
        if (sender := torch.ops.cgx._sender_of_checkpoint(with_path, readers, len(answers), is_fit)) is None:
            return path, None
        own = (path, load() if sender == self._trainer.global_rank else None)
        return self._run.team.broadcast(own, sender, "a checkpoint that only some ranks can read")

    def _with_own_data_module(self, checkpoint: Checkpoint) -> Checkpoint:
        trainer, state = self._trainer, self._own_place_in(checkpoint.get(ENTRY, {})).get("data module")
        if state and trainer.datamodule is not None and trainer.state.fn == "fit":
            checkpoint[type(trainer.datamodule).__qualname__] = state
        return checkpoint

    def _own_place_in(self, entry: Entry) -> Place:
        places, team = entry.get("places", ()), self._run.team
        return places[team.seat] if len(places) == team.generation.launch_size else {}

    def _restore_metrics(self, *, is_within_epoch: bool) -> None:
        """Another rank's stand for those of a rank that has left none."""
        present = (each for each in (self._place, *self._entry.get("places", ())) if not each.get("absent"))
        if not (state := next(filter(None, (each.get("metrics") for each in present)), None)):
            return
        # A rank that was away has added less to the epoch, and its callbacks must see what the others' do.
        if self._place.get("absent"):
            own: Metrics = self._place.get("metrics") or state | {"logged": {}, "torchmetrics": {}}
            state = own | {"for callbacks": state["for callbacks"]}
        self._metrics.restore(state, is_within_epoch=is_within_epoch)
        if is_within_epoch:
            torchmetrics.restore(self._places.torchmetrics, state["torchmetrics"])
            assign(self._trainer, private.IS_FIRST_BATCH, False)
