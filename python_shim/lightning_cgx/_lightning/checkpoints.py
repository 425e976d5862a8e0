"""Has Lightning write each checkpoint so that it is whole or absent, whenever a process is killed."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Protocol

import fsspec  # type: ignore[import-untyped]
import torch

from lightning_cgx._backend import files
from lightning_cgx._torch import sharding

PathLike = str | Path
# How Lightning writes: through its checkpoint plugin, one file by itself, or a directory of shards.
Way = Literal["plugin", "file", "shards"]

_LAST_FILE = "meta.pt"  # Lightning takes a directory for a checkpoint if it has this


class _Plugin(Protocol):
    def save_checkpoint(
        self, checkpoint: dict[str, object], path: PathLike, storage_options: object
    ) -> None: ...


class _Strategy(Protocol):
    @property
    def checkpoint_io(self) -> _Plugin: ...
    @property
    def global_rank(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    def broadcast(self, obj: tuple[Path, Path]) -> tuple[Path, Path]: ...
    def barrier(self, name: str) -> None: ...


@contextlib.contextmanager
def saving(strategy: _Strategy, path: PathLike, way: Way, *, are_alike: bool) -> Iterator[PathLike]:
    """Yields the path to give to the `save_checkpoint` of Lightning's strategy.

    `are_alike` says that the replicas' optimizers are, and so any replica's shards will do.
    """
    # A GPU goes on to the optimizer's step with gradients that a fault has left unfinished.
    torch.ops.cgx._confirm_gpu_results("saving a checkpoint")
    place: contextlib.AbstractContextManager[PathLike] = contextlib.nullcontext(path)
    if way == "plugin":
        _adapt(strategy.checkpoint_io)
    elif way == "shards" and "://" not in str(path):
        place = _whole_directory(strategy, Path(path))
    elif strategy.global_rank == 0 and "://" not in str(path) and not os.path.isdir(path):
        place = files.whole_file(path)
    is_any = are_alike or way != "shards"
    with place as target, contextlib.nullcontext() if is_any else sharding.saving_first_replica():
        yield target


def _adapt(plugin: _Plugin) -> None:
    """This lasts, since AsyncCheckpointIO calls the plugin within it later, from a thread."""
    while inner := getattr(plugin, "checkpoint_io", None):
        plugin = inner
    # A plugin with its own way to save may do anything with the path, so it is left the true one.
    if getattr(plugin.save_checkpoint, "__qualname__", "") == "TorchCheckpointIO.save_checkpoint":
        vars(plugin)["save_checkpoint"] = functools.partial(_save_whole, plugin)


def _save_whole(
    plugin: _Plugin, checkpoint: dict[str, object], path: PathLike, storage_options: object = None
) -> None:
    """Lightning writes to the temporary directory and copies from there, which a kill can cut short."""
    file_system, local_path = fsspec.core.url_to_fs(str(path))
    is_local = isinstance(file_system, fsspec.get_filesystem_class("file"))
    with files.whole_file(local_path) if is_local else contextlib.nullcontext(path) as target:
        type(plugin).save_checkpoint(plugin, checkpoint, target, storage_options)


@contextlib.contextmanager
def _whole_directory(strategy: _Strategy, path: Path) -> Iterator[Path]:
    """This is a collective. As in Lightning, rank 0's path counts."""
    partial = path
    if strategy.global_rank == 0:
        path = path.resolve() if path.is_dir() else path.absolute()
        partial = files.beside(path / "shards" if _must_stay(path) else path, "partial")
        partial = partial if files.can_rename(partial, is_directory=True) else path
    path, partial = strategy.broadcast((path, partial))
    yield partial
    if partial == path:
        return
    if strategy.global_rank == 0:  # which is the last to write
        files.flush(partial / _LAST_FILE)
        _publish(partial, path)
    strategy.barrier("the end of a checkpoint")
    if strategy.global_rank > 0 and strategy.local_rank == 0:
        # Shards are left only on disks that rank 0 does not see. Of the hosts that share one, one gets them.
        with contextlib.suppress(FileNotFoundError):
            _publish(partial.rename(partial.with_suffix(f".{os.urandom(4).hex()}")), path)


def _must_stay(path: Path) -> bool:
    """Whether it is a directory that is more than a checkpoint, and so cannot be replaced as a whole."""
    if not path.is_dir():
        return False
    has_others = any(
        each.name not in (_LAST_FILE, ".metadata") and each.suffix != ".distcp" for each in path.iterdir()
    )
    return has_others or path.is_mount() or path == Path.cwd() or not os.access(path.parent, os.W_OK)


def _publish(partial: Path, path: Path) -> None:
    if not _must_stay(path):
        files.replace_directory(partial, path)
        return
    (path / _LAST_FILE).unlink(missing_ok=True)  # so that old and new shards are never loaded together
    for each in sorted(partial.iterdir(), key=lambda each: each.name == _LAST_FILE):
        each.replace(path / each.name)
    partial.rmdir()
