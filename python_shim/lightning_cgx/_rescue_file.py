"""The one file in a rescue_dir, which any surviving rank may write. Hosts may share the directory or not."""

import contextlib
import os
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed as dist

from lightning_cgx._backend.purpose import purpose
from lightning_cgx._team import cgx_group

# A writer that adds nothing for so long is taken to be frozen.
_SECONDS_WITHOUT_PROGRESS = 15


class RescueFile:
    def __init__(self, directory: str, rank: int) -> None:
        self.path = Path(directory, "rescue.ckpt")
        self._partial = self.path.with_name(f".rescue-{rank}.partial")
        self._lock = filelock.FileLock(self.path.with_name(".rescue.lock"))
        try:  # now, and not when the work is at stake
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._partial.touch()
            with self._turn():
                for each in self._partials():
                    each.unlink(missing_ok=True)
        except (OSError, NotImplementedError) as error:
            raise ValueError(
                f"rescue_dir={directory!r} cannot be used: {error}. Choose a directory in which every rank "
                "can write and lock files"
            ) from error
        self._seen = self._identity()

    def read_newest(self) -> dict[str, Any] | None:
        """Returns the furthest rescue that any rank has. This is a collective."""
        own, mark = None, (-1, 0, "")
        if self._seen:
            try:
                own = torch.load(self.path, map_location="cpu", weights_only=False)
                mark = (own["global_step"], self._seen[-1], "")
            except Exception as error:
                mark = (-1, 0, f"{type(error).__name__}: {error}")
        marks: list[Any] = [None] * dist.get_world_size()
        with purpose("the search for a rescue", "rescue"):
            dist.all_gather_object(marks, mark, cgx_group())
            if failure := max(each[-1] for each in marks):
                raise ValueError(
                    f"cgx: the rescue {self.path} cannot be read. Delete it to start afresh. {failure}"
                )
            box = [own]
            if min(marks) < max(marks):
                source, cpu = marks.index(max(marks)), torch.device("cpu")
                dist.broadcast_object_list(box, group=cgx_group(), group_src=source, device=cpu)
        return box[0]

    def write(self, checkpoint: dict[str, Any]) -> bool:
        """Returns False if another rank was first. Either way the file is whole by then.

        Launchers end the whole job once one process exits, so the others wait for the writer.
        """
        with self._turn():
            is_first = self._identity() == self._seen
            if is_first:
                try:
                    with self._partial.open("wb") as file:
                        torch.save(checkpoint, file)
                        file.flush()
                        os.fsync(file.fileno())
                    self._partial.replace(self.path)
                finally:
                    self._partial.unlink(missing_ok=True)
            self._seen = self._identity()
        return is_first

    def remove(self) -> None:
        for each in (self.path, Path(self._lock.lock_file), *self._partials()):
            each.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _turn(self) -> Any:
        """The system frees the lock of a rank that dies."""
        written = None
        while not self._lock.is_locked and written != (written := self._written()):
            with contextlib.suppress(filelock.Timeout):
                self._lock.acquire(timeout=_SECONDS_WITHOUT_PROGRESS)
        try:
            yield
        finally:
            self._lock.release()

    def _written(self) -> list[Any]:
        return [_identity(each) for each in sorted(self._partials())]

    def _partials(self) -> list[Path]:
        return list(self.path.parent.glob(".rescue-*.partial"))

    def _identity(self) -> tuple[int, int] | None:
        return _identity(self.path)


def _identity(path: Path) -> tuple[int, int] | None:
    """Opens the file, which makes NFS look again."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        return status.st_mtime_ns, status.st_size
    return None
