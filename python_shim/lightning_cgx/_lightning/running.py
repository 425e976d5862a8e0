"""The part of the Trainer's CgxStrategy that keeps the ranks of a run in step, and ends it well."""

import contextlib
import re
import sys
import traceback
from typing import Any

import torch
import torch.distributed as dist

from lightning_cgx._backend import ending
from lightning_cgx._backend.purpose import purpose, users_call
from lightning_cgx._lightning import checkpoints, private
from lightning_cgx._lightning.voting import Voting
from lightning_cgx._team import cgx_group
from lightning_cgx._torch.hook import hooks_in
from lightning_cgx._torch.torchmetrics import syncing_any_lengths

_HOOK = re.compile(r"on_\w+|(training|validation|test|predict)_step|\w+_dataloader|backward")


class Running(private.StrategyBase):
    _voting: Any = None  # a Voting, during a run
    _has_failed = False
    _way_to_save: Any = "plugin"

    def setup_environment(self) -> None:
        super().setup_environment()
        ending.watch_for_interrupts()  # an earlier run's teardown has set the signal handlers anew
        self._has_failed = False
        if self.lightning_module is not None:  # a program may call this before there is a run
            self._begin_run(self.lightning_module.trainer)

    def _begin_run(self, trainer: Any) -> None:
        self._voting = Voting(trainer, cgx_group(), self._after_step)
        self._voting.patches.enter_context(syncing_any_lengths())

    def teardown(self) -> None:
        if self._voting:
            self._voting.patches.close()
            self._voting = None
        super().teardown()

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._voting:
            self._voting.decide("before training")

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        for hook in self._hooks():
            hook.before_backward(closure_loss, prepare=self.lightning_module.automatic_optimization)
        super().pre_backward(closure_loss)

    def on_train_end(self) -> None:
        super().on_train_end()
        for hook in self._hooks():
            hook.drift.compare("at the end of the fit")

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._are_all_here():
            for hook in self._hooks():
                hook.drift.compare("in save_checkpoint")
        with checkpoints.saving(self, filepath, self._way_to_save) as target:
            super().save_checkpoint(checkpoint, target, storage_options)

    def barrier(self, name: str | None = None) -> None:
        if self._voting and self._voting.is_requeueing_alone:
            return
        # What a callback does about an exception must not replace it with the fault that it has caused.
        faults = (dist.DistBackendError,) if self._is_failing() else ()
        with contextlib.suppress(*faults), purpose(name or "strategy.barrier()"):
            super().barrier(name)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._is_failing()

    def _hooks(self) -> list[Any]:
        return hooks_in(self.model)

    def _after_step(self) -> bool:
        return all(hook.end_step() for hook in self._hooks())

    def _are_all_here(self) -> bool:
        """Whether the other ranks of a run are making the same call."""
        return self._voting and not self._voting.is_requeueing_alone and not self._is_failing()

    def _is_failing(self) -> bool:
        """Whether the run is ending with an exception. The other ranks are then told of it."""
        exception = sys.exc_info()[1]
        if not (self._voting and exception and self.lightning_module.trainer.interrupted):
            return False
        self._fail(exception)
        return True

    def _fail(self, exception: BaseException) -> bool:
        """Tells the other ranks of the run's end, once. Returns whether the replicas can still be trusted."""
        if not self._has_failed:
            self._has_failed = True
            group = cgx_group().boxed()
            # The library is asked, since DDP's backward pass does not keep the error's type.
            if torch.ops.cgx._fault() == "mismatch":
                metrics = [f"{name!r} ({line})" for name, line in self._voting.metrics.lines.items()]
                explanation = torch.ops.cgx._explain_mismatch(group, self._site_of(exception), metrics)
                exception.args = (f"{exception}{explanation}",)
            with contextlib.suppress(dist.DistBackendError):
                torch.ops.cgx._announce_failure(group, ending.describe(exception))
        return torch.ops.cgx._fault() != "mismatch" and not any(hook.drift.is_found for hook in self._hooks())

    def _site_of(self, exception: BaseException) -> list[str]:
        """Returns the fields of a C++ Site."""
        frames = list(traceback.walk_tb(exception.__traceback__))[::-1]
        owners = self._lightning_class("Callback"), self._lightning_class("LightningModule")
        hook = monitor = ""
        for frame, _ in frames:
            owner, name = frame.f_locals.get("self"), frame.f_code.co_name
            if isinstance(owner, owners) and _HOOK.fullmatch(name):
                hook, monitor = f"{type(owner).__name__}.{name}", str(getattr(owner, "monitor", None) or "")
                break
        trainer = self.lightning_module.trainer
        progress = f"epoch {trainer.current_epoch}, step {trainer.global_step}"
        return [hook, *users_call(frames), monitor, progress if trainer.state.fn == "fit" else ""]
