"""Reads and writes a fit's rescue. strategy/rescue/writers.h decides which rank writes, and when."""

import collections
import functools
import io
import threading
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import torch

from lightning_cgx._backend import files
from lightning_cgx._backend.native import Native
from lightning_cgx._compression import log
from lightning_cgx._formats import RESCUE_ENTRY
from lightning_cgx._lightning.hints import Checkpoint
from lightning_cgx._team import Team

# A script that is started again makes the same fits in the same order, so their number tells them apart.
_finished_fits: collections.Counter[Path] = collections.Counter()


class RescueFile:
    _what = "step"  # that one file holds

    def __init__(self, directory: str, team: Team) -> None:
        self._team, self._rank = team, team.world.rank()
        earlier = _finished_fits[Path(directory)]
        self.path = Path(directory, f"rescue-{earlier}.ckpt" if earlier else "rescue.ckpt")
        self.job = ""  # a random name, which a later generation of the fit keeps
        self._writers = self._make_writers()
        self._thread: threading.Thread | None = None

    def claim(self) -> None:
        """Refuses a directory that cannot be written, or that a live job has. This is a collective."""
        self.job = self._writers.claim(self.job)

    def release(self) -> None:
        self._finish_writing()
        self._writers.release()

    def remove(self) -> None:
        """For a fit that has finished."""
        self._finish_writing()
        self._writers.remove()
        _finished_fits[self.path.parent] += 1

    def read_newest(self) -> Checkpoint | None:
        """Returns the furthest whole rescue that any rank has. This is a collective."""
        own, damage = load_whole(self.path, self._rank)
        order = [own["global_step"], *own.get(RESCUE_ENTRY, {}).get("order", ())] if own else []
        orders, damages = zip(*self._team.gather((order, damage), "the search for a rescue"), strict=True)
        source, warning = torch.ops.cgx._furthest_rescue(orders, damages)
        if warning and self._rank == 0:
            log.warning(warning)
        return own if source is None else self._team.broadcast(own, source, "the furthest rescue")

    def write(self, checkpoint: Checkpoint, step: int, mark: int, *, in_background: bool) -> None:
        """While all ranks are well. A failure does not end the fit."""
        if not self._writers.may_write(
            in_background and self._thread is not None and self._thread.is_alive()
        ):
            return
        self._finish_writing()
        write = functools.partial(self._try_to_write, step, mark, False)
        if not in_background:
            write(functools.partial(self._save, checkpoint))
            return
        self._save(checkpoint, copy := io.BytesIO())  # training goes on and changes the tensors
        self._thread = threading.Thread(
            target=lambda: write(lambda file: file.write(copy.getbuffer())), name="cgx-rescue", daemon=True
        )
        self._thread.start()

    def write_last(self, step: int, mark: int, dump: Callable[[], Checkpoint | None]) -> None:
        """After a fault."""
        self._finish_writing()
        if self._writers.await_turn(step, mark):
            if (checkpoint := dump()) is None:
                return
            if self._try_to_write(step, mark, True, functools.partial(self._save, checkpoint)):
                log.warning("cgx: saved %s %d in the rescue %s", self._what, step, self.path)
        self._writers.await_rest(step, mark)

    def await_others(self) -> None:
        self._writers.await_others()

    def _make_writers(self) -> Native:
        partials = files.beside(self.path, "partial*")
        return torch.ops.cgx._file_writers(self._team.native, str(self.path), str(partials))

    def _save(self, checkpoint: Checkpoint, file: BinaryIO) -> None:
        """The file is a zip archive, whose checksums a program may have turned off."""
        had_checksums = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(True)
        try:
            torch.save(checkpoint, file)
        finally:
            torch.serialization.set_crc32_options(had_checksums)

    def _finish_writing(self) -> None:
        if self._thread:
            self._thread.join()

    def _try_to_write(self, step: int, mark: int, is_last: bool, save: Callable[[BinaryIO], object]) -> bool:
        path = self._writers.file_for(step, mark)
        try:
            with files.whole_file(path, self._rank) as partial, partial.open("wb") as file:
                save(file)
                if not self._writers.is_wanted(step, mark, is_last):
                    raise FileExistsError
        except FileExistsError:
            return False
        except (OSError, RuntimeError) as error:
            log.warning(
                "cgx: the rescue %s could not be written, and any earlier one stays: %s", self.path, error
            )
            return False
        self._writers.note_written(step, mark, is_last)
        return True


def load_whole(path: Path, rank: int, weights_only: bool | None = False) -> tuple[Checkpoint | None, str]:
    """Returns the rescue, or what is wrong with it, or neither if there is none."""
    if not path.exists():
        return None, ""
    try:
        with zipfile.ZipFile(path) as archive:
            if part := archive.testzip():
                raise ValueError(f"the checksum of {part} is wrong")
        checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only)
        if "global_step" not in checkpoint:
            raise ValueError("it is no checkpoint of a fit")
    except Exception as error:
        return None, f"the rescue {path} of rank {rank} cannot be read ({error!r})"
    return checkpoint, ""
