"""The part of CgxStrategy that stops a run well: on SIGTERM, on Ctrl-C and after a fault."""

import atexit
import contextlib
import os
import subprocess
import time
import zlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

import fsspec  # type: ignore[import-untyped]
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


class Stopping(private.StrategyBase):
    @contextlib.contextmanager
    def _saving(self, path: Any) -> Iterator[Any]:
        """Yields where to write a checkpoint, so that the file at `path` is whole at every moment."""
        # A GPU goes on to the optimizer's step with gradients that a fault has left unfinished.
        torch.ops.cgx._confirm_gpu_results("saving a checkpoint")
        # Lightning writes to the temporary directory and copies from there, which a kill can cut short.
        # A plugin with its own way to save may do anything with the path, so it gets the true one.
        lightnings_way = self._lightning_class("plugins.TorchCheckpointIO").save_checkpoint
        if self.is_global_zero and type(self.checkpoint_io).save_checkpoint is lightnings_way:
            file_system, final = fsspec.core.url_to_fs(str(path))
            if isinstance(file_system, fsspec.get_filesystem_class("file")):
                directory, name = os.path.split(final)
                partial = f".partial-{zlib.crc32(os.fsencode(name)):x}"
                yield os.path.join(os.path.dirname(path), partial)
                os.replace(os.path.join(directory, partial), final)
                return
        yield path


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
        # The library is asked, since DDP's backward pass does not keep the error's type.
        if torch.ops.cgx._fault() and (children := private.child_scripts(self.launcher)):
            atexit.register(_end_children, children)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        with self._saving(filepath) as target:
            super().save_checkpoint(checkpoint, target, storage_options)


def _end_children(children: list[subprocess.Popen[bytes]]) -> None:
    """A frozen process does not end by itself, and Lightning watches for none but dead ones."""
    _ending.shut_down()
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    for child in children:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(0, deadline - time.monotonic()))
        child.kill()
