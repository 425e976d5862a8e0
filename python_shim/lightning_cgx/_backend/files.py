"""Writes files and directories beside their place and then renames them, so that a kill tears nothing."""

import contextlib
import ctypes
import errno
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

_CANNOT_RENAME = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EXDEV)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def no_fence() -> None:
    pass


# Raises if this process may write no longer, as the other ranks have gone on without it.
fence: Callable[[], None] = no_fence


@contextlib.contextmanager
def whole_file(path: str | os.PathLike[str], writer: int = 0) -> Iterator[Path]:
    """Yields where to write, so that the file at `path` is whole or absent at every moment.

    Processes that may write one path at the same time must give different numbers as `writer`.
    """
    fence()
    path = Path(path)
    partial = beside(path, f"partial{writer or ''}")
    if not can_rename(partial):  # it is an object store's mount, which publishes a file when it is closed
        yield path
        return
    try:
        yield partial
        flush(partial)
        fence()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def beside(path: Path, role: str) -> Path:
    """The name is short, and the same each time, so what a kill leaves goes with the next write."""
    return path.with_name(f".{role}-{zlib.crc32(os.fsencode(path.name)):x}.tmp")  # torch.save needs a suffix


_renames: dict[tuple[Path, bool], bool] = {}


def can_rename(partial: Path, *, is_directory: bool = False) -> bool:
    """Clears the place for `partial`. Tries once in each directory, as a mount may refuse to delete too."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    if (key := (partial.parent.absolute(), is_directory)) not in _renames:
        trial = partial.with_suffix(".trial")
        remove(trial)
        try:
            trial.mkdir(exist_ok=True) if is_directory else trial.write_bytes(b"")
            trial = trial.replace(partial)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
        finally:
            remove(trial)
        _renames[key] = trial == partial
    return _renames[key]


def replace_directory(new: Path, path: Path) -> None:
    """Puts `new` in the place of whatever is at `path`."""
    remove(previous := beside(path, "previous"))
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(path), _RENAME_EXCHANGE) == 0:
        new.rename(previous)  # so that what cannot be removed is never taken for new
    else:  # nothing is there yet, or the file system cannot exchange two names, as NFS cannot
        if path.exists():
            path.rename(previous)
        new.rename(path)
    remove(previous)


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    """Clears away a file or a directory that nothing needs, as far as the mount allows."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()
