"""Saves the last whole step of a fit that is ending badly, and has the next start go on from it."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

import torch
from lightning_utilities.core.rank_zero import rank_zero_info

from lightning_cgx._compression import log
from lightning_cgx._formats import ENTRY, RESCUE_ENTRY, RescueEntry
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Checkpoint, Trainer
from lightning_cgx._lightning.regrouping.healing import State
from lightning_cgx._lightning.rescue import loggers, traits
from lightning_cgx._lightning.rescue.file import RescueFile
from lightning_cgx._lightning.rescue.marks import Mark, Marks, Moment
from lightning_cgx._lightning.trainer.feed import Feed
from lightning_cgx._lightning.trainer.places import Places
from lightning_cgx._run import Run, Wish
from lightning_cgx._torch.drift import local
from lightning_cgx._torch.patches import Patches, lookup

_VERSION = 2


class Rescue:
    """A rescue is an ordinary checkpoint of the latest mark, with what is still owed.

    This lasts for one fit, or with min_ranks for one generation. Without a rescue_dir it has no file.
    """

    def __init__(self, trainer: Trainer, run: Run, feed: Feed, places: Places) -> None:
        self._trainer, self._run, self._feed, self._places = trainer, run, feed, places
        self._file = RescueFile(str(run.options.rescue_dir), run.team) if run.options.rescue_dir else None
        self.held = State()  # from the end of one generation until the first mark of the next
        self._last_mark = 0  # of the generation before
        self._found: Checkpoint | None = None  # until it is loaded
        self._entry: RescueEntry = {}  # of the rescue that this fit goes on from
        self._traits: dict[str, dict[str, str]] = {}
        self._marks: Marks | None = None  # not in the trial runs of a LearningRateFinder
        self._is_armed = self._is_saving = self._is_interrupted = False
        self._is_finished = self._is_cut_short = False
        self._next_time = time.monotonic() + (run.options.rescue_every or math.inf)

    def begin(self, patches: Patches) -> None:
        trainer, self._patches = self._trainer, patches
        patches.wrap(trainer, private.RESTORE_TRAINING, self._restore_training)
        patches.wrap(trainer, private.BEFORE_OPTIMIZER_MOVES, self._commit)
        patches.wrap(trainer, private.STEP_SCHEDULERS, self._step_schedulers)

    def find(self) -> None:
        """Looks for the rescue of an earlier start."""
        if not self._file:
            return
        trainer = self._trainer
        self._file.claim()
        self._found = self._file.read_newest()
        self._entry = self._found.get(RESCUE_ENTRY, {"version": 0}) if self._found else {}
        for logger, version in zip(trainer.loggers, self._entry.get("loggers", ()), strict=False):
            if private.keep_version(logger, version) and trainer.is_global_zero:
                loggers.keep_table(logger)
        launcher = trainer.strategy._launch.launcher_name
        warning = torch.ops.cgx._warning_about_launcher(launcher, self._run.options.rescue_every)
        if warning and trainer.is_global_zero and trainer.world_size > 1:
            log.warning(warning)

    def take_over(self, earlier: "Rescue") -> None:
        self._next_time = min(self._next_time, earlier._next_time)
        if self._file and earlier._file:
            self._file.job = earlier._file.job
        earlier.give_up_file()

    def go_on_from(self, checkpoint: Checkpoint) -> None:
        """In a later generation of the same start."""
        self._entry = entry = checkpoint[RESCUE_ENTRY]
        self._traits, (start, self._last_mark) = entry["traits"], entry["order"]
        entry["order"] = [start - 1]
        if self._file:
            self._file.claim()

    def give_up_file(self) -> None:
        if self._file:
            self._file.release()
        self._file = None

    @property
    def goes_on(self) -> bool:
        return bool(self._entry)

    def choose(self, path: object, load: Callable[[], Checkpoint]) -> tuple[str, Checkpoint] | None:
        """The later of the rescue and the fit's ckpt_path wins."""
        if not self._file:
            return None
        found, self._found, ranks = self._found, None, self._trainer.world_size
        self._compare("model", lambda: traits.of_model(self._trainer))
        if found is None or (path and load().get("global_step", 0) > found["global_step"]):
            self._entry = {}
            return None
        rank_zero_info(
            f"cgx: going on from the rescue {self._file.path}, at step {found['global_step']} in epoch "
            f"{found['epoch']}, on {ranks} ranks where there were {self._entry['ranks']}"
        )
        if self._entry["version"] == 1:
            found[ENTRY] = found.get(ENTRY, {"version": 1, "step": found["global_step"]}) | {
                "batches": self._entry["batches"]
            }
        first_ranks = self._entry.get("first ranks", self._entry["ranks"])
        if not self._run.options.global_batch_size and (ranks, ranks) != (first_ranks, self._entry["ranks"]):
            self._feed.earlier = first_ranks, self._entry.get("global batch")
        return str(self._file.path), found

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        self._is_armed = True
        yield
        self._is_finished = not self._is_cut_short

    def begin_training(self) -> None:
        if self._is_armed:
            self._compare("data", lambda: traits.of_data(self._trainer, self._run.options, self._feed))
            self._marks = Marks(self._trainer, self._places, self._last_mark)

    def begin_epoch(self) -> None:
        if self._marks:
            self._marks.look_at_model()
            self._shield_optimizer()

    def begin_step(self) -> None:
        self._mark(Moment.BEFORE_STEP)
        if self._file and self._trainer.is_global_zero and time.monotonic() >= self._next_time:
            self._next_time = math.inf
            self._run.step.wish(Wish.RESCUE)

    def begin_validation(self) -> None:
        self._mark(Moment.BEFORE_VALIDATION)

    @contextlib.contextmanager
    def meeting_hosts(self) -> Iterator[None]:
        """Under sync_every that changes the weights, and they are sound wherever it is cut short."""
        try:
            yield
        finally:
            if self._marks:
                self._marks.accept_weights()

    def end_batches(self) -> None:
        self._mark(Moment.AFTER_BATCHES)
        timers = [each for each in self._trainer.callbacks if hasattr(each, "time_remaining")]
        if self._marks and self._marks.latest and timers and self._trainer.should_stop:
            is_late = any((left := each.time_remaining()) is not None and left <= 0 for each in timers)
            # max_time has stopped the fit, and a start with more time goes on.
            self._is_cut_short = any(
                each for (each,) in self._run.step.poll("at the end of the time", [is_late])
            )
            self._marks.latest.stops = not self._is_cut_short
            self._save_now(in_background=False)

    def end_epoch(self) -> None:
        """The last epoch's mark stays, so that the hooks of the fit's end are owed too."""
        trainer = self._trainer
        has_steps = trainer.max_steps == -1 or trainer.global_step < trainer.max_steps
        has_epochs = trainer.max_epochs in (None, -1) or trainer.current_epoch < trainer.max_epochs
        if has_steps and has_epochs and not trainer.should_stop:
            self._mark(Moment.AFTER_EPOCH)

    def save_in_background(self) -> None:
        self._save_now(in_background=True)

    @property
    def has_mark(self) -> bool:
        return bool(self._marks and self._marks.latest)

    def hold(self) -> bool:
        """Goes back to the latest mark and copies the fit, if it can."""
        if mark := self._marks.roll_back() if self._marks else None:
            self.held = State.of(self._trainer, mark.number, self._dump(mark, False), self._run.team.seat)
        self._marks = None
        return mark is not None

    def save_last(self) -> None:
        """After a fault, when the other ranks cannot be asked."""
        self._is_saving, self._is_finished, rank = True, False, self._trainer.global_rank
        if not self._file:
            return
        try:
            if not (self._marks and self._marks.latest):
                if self.held.mark and self._is_worth_saving():
                    self._file.write_last(self._trainer.global_step, self.held.mark, self.held.checkpoint)
            elif mark := self._marks.roll_back():
                self._file.write_last(
                    self._trainer.global_step,
                    mark.number,
                    lambda: self._dump(mark, False) if self._is_worth_saving() else None,
                )
            else:
                log.warning("cgx: rank %d saves no rescue, as its step is half applied", rank)
                self._file.await_others()
        except Exception:  # it must not hide the exception that ends the fit
            log.exception("cgx: rank %d could not save the rescue %s", rank, self._file.path)

    def close(self) -> None:
        try:
            if self._file and self._is_finished:  # rank 0 has written the last checkpoint once it is here
                self._run.step.poll("at the end of the fit", [])
                self._file.remove()
        finally:
            self.give_up_file()

    def _mark(self, moment: Moment) -> None:
        if self._marks:
            self._marks.mark(moment)
            self._run.step.keep_places()
            self.held = State() if self.held.mark else self.held
        if self._is_interrupted:
            self._is_interrupted = False
            raise KeyboardInterrupt

    def _save_now(self, *, in_background: bool) -> None:
        """All ranks are at the latest mark."""
        if not (self._file and self._marks and (mark := self._marks.latest)):
            return
        self._next_time = time.monotonic() + (self._run.options.rescue_every or math.inf)
        checkpoint = self._dump(mark, True)
        if self._is_worth_saving():
            self._file.write(checkpoint, self._trainer.global_step, mark.number, in_background=in_background)
        if not in_background:
            self._run.step.poll("after a rescue", [])

    def _dump(self, mark: Mark, are_all_here: bool) -> Checkpoint:
        trainer, feed, ranks = self._trainer, self._feed, self._run.team.generation.launch_size
        if are_all_here:
            torch.ops.cgx._confirm_gpu_results("saving a rescue")
        checkpoint = lookup(trainer, private.DUMP_CHECKPOINT)(False)
        checkpoint["callbacks"] = mark.snapshot.callbacks
        if mark.snapshot.data_module:
            checkpoint[type(trainer.datamodule).__qualname__] = mark.snapshot.data_module
        entry = self._places.entry(are_all_here=are_all_here, own=mark.place, debt=mark.debt, for_all=True)
        checkpoint[ENTRY] = entry | {"stops": mark.stops}
        checkpoint[RESCUE_ENTRY] = {
            "version": _VERSION,
            "ranks": ranks,
            "first ranks": self._entry.get("first ranks", self._entry.get("ranks", ranks)),
            "global batch": feed.samples_in_a_batch(),
            "order": [self._entry.get("order", [0])[0] + 1, mark.number],
            "loggers": loggers.versions_of(trainer.loggers),
            "traits": self._traits,
        }
        return checkpoint

    def _is_worth_saving(self) -> bool:
        trainer = self._trainer
        if trainer.global_step == 0:  # it would only stand in the way of a corrected script
            return False
        trained = (local(each) for each in trainer.lightning_module.parameters() if each.requires_grad)
        if all(each.isfinite().all() for each in trained):
            return True
        if trainer.is_global_zero:
            log.warning(
                "cgx: no rescue is saved at step %d, as the weights are not finite", trainer.global_step
            )
        return False

    def _commit(self, run_hooks: Callable[..., None], *args: object) -> None:
        run_hooks(*args)
        # A GPU would go on with gradients that a fault has left unfinished.
        torch.ops.cgx._confirm_gpu_results("the optimizer's step")
        if self._marks:
            self._marks.commit()

    def _step_schedulers(
        self, step: Callable[..., None], interval: str, update_plateau_schedulers: bool
    ) -> None:
        """A step is whole once its schedulers have moved too, and the batch's hooks come next."""
        step(interval, update_plateau_schedulers)
        trainer, batches = self._trainer, self._trainer.fit_loop.epoch_loop.batch_progress
        if update_plateau_schedulers or not private.has_stepped(trainer):
            return
        counts, length = private.counts_of(batches.current), trainer.num_training_batches
        if torch.ops.cgx._ends_moves_of_batch(counts, batches.is_last_batch, length, interval == "epoch"):
            self._mark(Moment.BEFORE_HOOKS_OF_BATCH)

    def _restore_training(self, restore: Callable[[], None]) -> None:
        self._compare("run", lambda: traits.of_run(self._trainer, self._run.options))
        restore()

    def _compare(self, part: str, describe: Callable[[], dict[str, str]]) -> None:
        """Notes rank 0's traits of this run, and refuses a rescue that has others."""
        if not self._file or part in self._traits:  # the Tuner restores again, and so does a regrouping
            return
        self._traits[part] = own = self._run.team.broadcast(describe(), 0, "the comparison with the rescue")
        if not (entry := self._entry):
            return
        saved = entry.get("traits", {})
        if entry["version"] == 1:  # which has the parts cut otherwise
            saved = {part: {name: each[name] for each in saved.values() for name in each.keys() & own.keys()}}
        ranks = entry.get("ranks", 1), self._trainer.world_size
        torch.ops.cgx._check_rescue(
            str(self._file.path), entry["version"], saved.get(part, {}), ranks[0], own, ranks[1]
        )

    def _shield_optimizer(self) -> None:
        """Two signals raise wherever the program is: Ctrl-C, and the loss of a loader's worker."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGCHLD):
            handler = signal.getsignal(number)
            is_torchs = number == signal.SIGCHLD and getattr(handler, "__module__", "").startswith("torch.")
            if callable(handler) and (handler is signal.default_int_handler or is_torchs):
                signal.signal(number, self._put_off(handler))
                self._patches.callback(signal.signal, number, handler)
                torch.ops.cgx._count_interrupts() if number == signal.SIGINT else None

    def _put_off(self, handler: Callable[..., object]) -> Callable[..., None]:
        def handle(number: int, frame: object) -> None:
            is_moving = self._marks and self._marks.native.has_moved() and not self._is_interrupted
            if is_moving or (self._is_saving and number == signal.SIGCHLD):
                self._is_interrupted = number == signal.SIGINT  # the loader's next fetch finds the other
            else:
                handler(number, frame)

        return handle
