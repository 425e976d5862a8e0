"""Ends a Trainer's run well: makes wishes of signals, and tells the other ranks of an exception."""

import contextlib
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator

import torch

from lightning_cgx._backend.ending import describe
from lightning_cgx._backend.purpose import users_call
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Trainer
from lightning_cgx._lightning.trainer.training import Training
from lightning_cgx._run import Run, Wish
from lightning_cgx._torch.parameters import has_sharded_state
from lightning_cgx._torch.patches import assign, lookup

_HOOK = re.compile(r"on_\w+|(training|validation|test|predict)_step|\w+_dataloader|backward")


class Regroup(Exception):
    """Takes all ranks out of the loops at one step's boundary, for a rank that returns."""


class Ending:
    """Lightning's signal handlers act there and then, in the midst of a step. These only make a wish."""

    def __init__(self, trainer: Trainer, run: Run, training: Training) -> None:
        self._trainer = trainer
        self._process = os.getpid()  # a forked loader worker inherits the handlers
        self._requeue = lookup(trainer, private.ON_REQUEUE_SIGNAL)
        self._sigterm_exception = trainer.strategy._lightning_class("utilities.exceptions.SIGTERMException")
        self.has_got_sigterm = self.is_requeueing_alone = False
        self.follow(run, training)

    def follow(self, run: Run, training: Training) -> "Ending":
        """The signal handlers stay with this object, from one generation to the next."""
        self._run, self._training = run, training
        self._ends_at_once = self._trainer.state.fn != "fit"
        self._has_failed = self.is_alone = False
        assign(self._trainer, private.RECEIVED_SIGTERM, False)
        return self

    def on_sigterm(self, _notify: object, number: int, _frame: object) -> None:
        if os.getpid() != self._process:
            return
        if self._trainer.strategy.launcher is not None:
            self._trainer.strategy.launcher.kill(number)
        self.has_got_sigterm = True
        self._run.step.wish(Wish.TERMINATE)
        if self._ends_at_once or self._trainer.world_size == 1:
            assign(self._trainer, private.RECEIVED_SIGTERM, True)

    def on_requeue_signal(self, _requeue: object, _number: int, _frame: object) -> None:
        trainer = self._trainer
        if os.getpid() != self._process:
            return
        is_sharded = trainer.strategy._is_sharded or any(map(has_sharded_state, trainer.optimizers))
        if trainer.training or is_sharded or not trainer.is_global_zero:
            self._run.step.wish(Wish.REQUEUE)
            return
        # Evaluation changes no weight and may outlast Slurm's notice, so rank 0 does not wait for its end.
        self._run.step.wish(Wish.HAS_REQUEUED)
        self.is_requeueing_alone = True
        try:
            self.requeue()
        finally:
            self.is_requeueing_alone = False

    def requeue(self) -> None:
        self._requeue(self._trainer.strategy.cluster_environment.requeue_signal, None)

    def terminate(self) -> None:
        assign(self._trainer, private.RECEIVED_SIGTERM, True)
        raise self._sigterm_exception

    def is_termination(self, exception: BaseException) -> bool:
        return isinstance(exception, self._sigterm_exception)

    @contextlib.contextmanager
    def validating(self, *, ends_at_once: bool) -> Iterator[None]:
        """Validation may outlast the launcher's grace, and need not be finished if a rescue owes it."""
        self._ends_at_once = ends_at_once
        yield
        self._ends_at_once = False

    def are_all_here(self) -> bool:
        """Whether the other ranks are making the same call."""
        return not (self.is_requeueing_alone or self.is_alone or self.is_failing())

    def is_failing(self) -> bool:
        if (exception := sys.exc_info()[1]) and self._trainer.interrupted:
            self.fail(exception)
        return self._has_failed

    def fail(self, exception: BaseException) -> bool:
        """Tells the other ranks of the run's end, once. Returns whether the replicas can still be trusted."""
        if isinstance(exception, SystemExit) and self.is_termination(exception) and not exception.code:
            exception.code = 128 + signal.SIGTERM  # Lightning's 0 would say that the fit is done
        if not (self._has_failed or self.is_alone):
            self._has_failed = True
            group = self._run.team.world.boxed()
            # The library is asked, since DDP's backward pass does not keep the error's type.
            if torch.ops.cgx._fault() == "mismatch":
                has_left_out = self._training.has_left_out_step and self._run.share == 0
                explanation = torch.ops.cgx._explain_mismatch(group, self._site_of(exception), has_left_out)
                exception.args = (f"{exception}{explanation}",)
            self._run.team.native.announce_failure(describe(exception))
        has_drifted = any(each.drift.native.has_found_drift() for each in self._run.models)
        return torch.ops.cgx._fault() != "mismatch" and not has_drifted

    def _site_of(self, exception: BaseException) -> list[str]:
        """Returns the fields of a C++ Site."""
        trainer, frames = self._trainer, list(traceback.walk_tb(exception.__traceback__))[::-1]
        owners = tuple(map(trainer.strategy._lightning_class, ("Callback", "LightningModule")))
        hook = monitor = ""
        for frame, _ in frames:
            owner, name = frame.f_locals.get("self"), frame.f_code.co_name
            if isinstance(owner, owners) and _HOOK.fullmatch(name):
                hook, monitor = f"{type(owner).__name__}.{name}", str(getattr(owner, "monitor", None) or "")
                break
        progress = f"epoch {trainer.current_epoch}, step {trainer.global_step}"
        return [hook, *users_call(frames), monitor, progress if trainer.state.fn == "fit" else ""]
