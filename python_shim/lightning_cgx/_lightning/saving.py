"""The part of CgxStrategy that writes checkpoints."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from typing import Any

import fsspec  # type: ignore[import-untyped]
import torch

from lightning_cgx._lightning import private


class Saving(private.StrategyBase):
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
