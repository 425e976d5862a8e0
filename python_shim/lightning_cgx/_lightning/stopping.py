"""The part of CgxStrategy that stops a run well: on SIGTERM, on Ctrl-C and after a fault."""

import atexit
import contextlib
import os
import subprocess
import time
import zlib
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from lightning_cgx import _backend, _ending
from lightning_cgx._lightning import private

# For the processes that Lightning started to print their own errors.
_SECONDS_TO_EXIT = 10


class _Sigterm(private.SigtermPatch):
    """Makes the ranks act on SIGTERM at the same batch, whichever of them get it and whenever.

    Lightning's handler broadcasts there and then, in the midst of the other calls, and each rank stops by its
    own flag. This one only takes note. The ranks compare notes where Lightning already broadcasts rank 0's
    flag, before each training batch, and at the end of each epoch.
    """

    _noted = False

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        launcher = self._trainer.strategy.launcher
        if launcher is not None and not self._noted:
            launcher.kill(number)
        self._noted = True
        if self._trainer.state.fn != "fit":  # the other loops have no call that all ranks are sure to make
            self._stop_trainer()

    def _agree(self) -> None:
        signalled = torch.tensor([float(self._noted)])
        dist.all_reduce(signalled)
        if signalled:
            self._stop_trainer()


class Stopping(private.Strategy):
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # A GPU goes on to the optimizer's step with gradients that a fault has left unfinished.
        torch.ops.cgx._confirm_gpu_results("saving a checkpoint")
        super().save_checkpoint(*args, **kwargs)


class TrainerStopping(Stopping):
    _sigterm: _Sigterm | None = None

    def setup(self, trainer: Any) -> None:
        _ending.watch_for_interrupts()  # an earlier run's teardown has set the signal handlers anew
        super().setup(trainer)
        if self.world_size > 1 and dist.get_backend() == _backend.NAME:
            self._sigterm = _Sigterm(trainer)

    def teardown(self) -> None:
        if self._sigterm:
            self._sigterm.remove()
            self._sigterm = None
        super().teardown()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        children = private.child_scripts(self.launcher)
        is_fault = "cgx: " in str(exception)  # DDP's backward pass does not keep the error's type
        if is_fault and children:
            atexit.register(_end_children, children)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Lightning writes to the temporary directory and copies from there, which a kill can cut short."""
        is_plain_file = type(self.checkpoint_io).__name__ == "TorchCheckpointIO" and ":" not in str(filepath)
        if not (self.is_global_zero and is_plain_file):
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        final = os.path.abspath(os.path.expanduser(filepath))
        directory, name = os.path.split(final)
        partial = os.path.join(directory, f".partial-{zlib.crc32(os.fsencode(name)):x}")
        super().save_checkpoint(checkpoint, partial, storage_options)
        os.replace(partial, final)


def _end_children(children: list[subprocess.Popen[bytes]]) -> None:
    """A frozen process does not end by itself, and Lightning watches for none but dead ones."""
    _ending.shut_down()
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    for child in children:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(0, deadline - time.monotonic()))
        child.kill()
