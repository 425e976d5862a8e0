"""A fit's file in its rescue_dir. Hosts may share the directory or not, and need no locks or clocks."""

import collections
import contextlib
import functools
import io
import json
import secrets
import threading
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import torch

from lightning_cgx._backend import files
from lightning_cgx._compression import log
from lightning_cgx._lightning.hints import Checkpoint
from lightning_cgx._run import Run

Save = Callable[[BinaryIO], object]

RESCUE_ENTRY = "lightning_cgx_rescue"

_SECONDS_BETWEEN_SIGNS = 0.5  # of life, from the job that owns a directory
_SECONDS_WITHOUT_PROGRESS = 15  # after which a writer is taken to be frozen

# A script that is started again makes the same fits in the same order, so their number tells them apart.
_finished_fits: collections.Counter[Path] = collections.Counter()


class RescueFile:
    def __init__(self, directory: str, run: Run) -> None:
        self._directory, self._team, self._rank = Path(directory), run.team, run.team.world.rank()
        earlier = _finished_fits[self._directory]
        self.path = self._directory / (f"rescue-{earlier}.ckpt" if earlier else "rescue.ckpt")
        self._label, self._owner = self._directory / ".label", self._directory / ".owner"
        self.job = ""  # a random name, which a later generation of the fit keeps
        self._ranks: list[int] = []  # that share the directory
        self._lower_ranks: list[int] = []  # of those
        self._is_released = threading.Event()
        self._threads: list[threading.Thread] = []

    def claim(self) -> None:
        """Refuses a directory that cannot be written, or that a live job has. This is a collective."""
        jobs = self._team.gather((self.job, secrets.token_hex(8)), "the claim to the rescue_dir")
        is_new, self.job = not max(jobs)[0], max(jobs)[0] or jobs[0][1]
        card, refusal = self._directory / f".rank-{self.job}-{self._rank}", ""
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            card.write_bytes(b"")
        except OSError as error:
            refusal = f"{error}. Choose a directory in which every rank can write"
        try:
            self._refuse_on_all(refusal)
            cards = self._directory.glob(f".rank-{self.job}-*")
            self._ranks = [int(each.name.rpartition("-")[2]) for each in cards]
            self._lower_ranks = [each for each in self._ranks if each < self._rank]
            is_taken = is_new and not self._lower_ranks and self._is_owner_alive()
            self._refuse_on_all("another job is using it. Give each job a directory of its own" * is_taken)
        finally:
            files.remove(card)
        if not self._lower_ranks:
            for each in self._partials():
                files.remove(each)
            self._start(self._show_life)

    def release(self) -> None:
        self._is_released.set()
        for thread in self._threads:
            thread.join()
        if self.job and _text_of(self._owner).startswith(self.job):
            files.remove(self._owner)

    def remove(self) -> None:
        """For a fit that has finished."""
        self.release()
        _finished_fits[self._directory] += 1
        for each in (self.path, self._label, *self._partials()):
            files.remove(each)

    def read_newest(self) -> Checkpoint | None:
        """Returns the furthest whole rescue that any rank has. This is a collective."""
        own, damage = load_whole(self.path, self._rank)
        order = [own["global_step"], *own.get(RESCUE_ENTRY, {}).get("order", ())] if own else []
        orders, damages = zip(*self._team.gather((order, damage), "the search for a rescue"), strict=True)
        damage = next(filter(None, damages), "")
        if damage and not any(orders):
            raise ValueError(f"cgx: {damage}. Delete it to start afresh")
        if damage and self._rank == 0:
            log.warning("cgx: %s, so another rank's is taken", damage)
        if min(orders) == max(orders):
            return own
        return self._team.broadcast(own, orders.index(max(orders)), "the furthest rescue")

    def write(self, checkpoint: Checkpoint, step: int, mark: int, *, in_background: bool) -> None:
        """While all ranks are well, the lowest of each directory writes. A failure does not end the fit."""
        if self._lower_ranks or (in_background and any(each.is_alive() for each in self._threads[1:])):
            return
        self._finish_writing()
        write = functools.partial(self._try_to_write, [self._rank, step, mark, 0])
        self._write_with(write, checkpoint, in_background=in_background)

    def write_last(self, step: int, mark: int, dump: Callable[[], Checkpoint | None]) -> None:
        """Launchers end the whole job once one process exits, so the other ranks wait for the writer."""
        label = [self._rank, step, mark, 1]
        self._finish_writing()
        self._wait(self._team.native.seconds_to_leave(self._lower_ranks), lambda: not self._is_due(label))
        checkpoint = dump() if self._is_due(label) else None
        if checkpoint and self._try_to_write(label, functools.partial(save_with_checksums, checkpoint)):
            log.warning("cgx: saved step %d in the rescue %s", step, self.path)

    def await_others(self) -> None:
        """For a rank that has nothing to write."""
        if self._team.world.size() > 1:
            self._wait(
                self._team.native.seconds_to_leave([*self._lower_ranks, self._rank]) + 1,
                lambda: self._held()[3:] == [1],
            )

    def _write_with(
        self, write: Callable[[Save], object], checkpoint: Checkpoint, *, in_background: bool
    ) -> None:
        if in_background:  # training goes on and changes the tensors, so the disk gets a copy
            save_with_checksums(checkpoint, copy := io.BytesIO())
            self._start(lambda: write(lambda file: file.write(copy.getbuffer())))
        else:
            write(functools.partial(save_with_checksums, checkpoint))

    def _finish_writing(self) -> None:
        for thread in self._threads[1:]:
            thread.join()
        del self._threads[1:]

    def _try_to_write(self, label: list[int], save: Save) -> bool:
        try:
            with files.whole_file(self.path, self._rank) as partial, partial.open("wb") as file:
                save(file)
                if not self._is_due(label):  # a better one has been written meanwhile
                    raise FileExistsError
            with files.whole_file(self._label, self._rank) as partial:
                partial.write_text(json.dumps([self.job, *label]))
        except FileExistsError:
            return False
        except (OSError, RuntimeError) as error:
            return self._give_up(error)
        return True

    def _give_up(self, error: Exception) -> bool:
        log.warning(
            "cgx: the rescue %s could not be written, and any earlier one stays: %s", self.path, error
        )
        return False

    def _is_due(self, label: list[int]) -> bool:
        return torch.ops.cgx._should_replace_rescue(self._held(), label)

    def _held(self) -> list[int]:
        """Returns the label of the file, if this job has written it."""
        with contextlib.suppress(ValueError):
            job, *label = json.loads(_text_of(self._label))
            return label if job == self.job else []
        return []

    def _wait(self, seconds: float, is_done: Callable[[], bool]) -> None:
        """Waits longer while another rank is seen to write."""
        deadline, sizes = time.monotonic() + seconds, self._sizes()
        while time.monotonic() < deadline and not is_done():
            time.sleep(0.05)
            if sizes != (sizes := self._sizes()) and sizes:
                deadline = time.monotonic() + _SECONDS_WITHOUT_PROGRESS

    def _sizes(self) -> list[int]:
        with contextlib.suppress(FileNotFoundError):
            return [each.stat().st_size for each in sorted(self._partials())]
        return []

    def _partials(self) -> list[Path]:
        return list(self._directory.glob(files.beside(self.path, "partial*").name))

    def _is_owner_alive(self) -> bool:
        first, deadline = _text_of(self._owner), time.monotonic() + 6 * _SECONDS_BETWEEN_SIGNS
        while self._owner.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
            if (now := _text_of(self._owner)) and first and now != first:
                return True
            first = first or now
        return False

    def _show_life(self) -> None:
        count = 0
        while count == 0 or not self._is_released.wait(_SECONDS_BETWEEN_SIGNS):
            with contextlib.suppress(OSError):  # a full disk is reported when a rescue meets it
                self._owner.write_text(f"{self.job} {(count := count + 1)}")

    def _start(self, work: Callable[[], object]) -> None:
        self._threads.append(threading.Thread(target=work, name="cgx-rescue", daemon=True))
        self._threads[-1].start()

    def _refuse_on_all(self, refusal: str) -> None:
        if refusal := max(self._team.gather(refusal, "the claim to the rescue_dir")):
            raise ValueError(f"rescue_dir={str(self._directory)!r} cannot be used: {refusal}")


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


def save_with_checksums(checkpoint: Checkpoint, file: BinaryIO) -> None:
    """The file is a zip archive, whose checksums a program may have turned off."""
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(checkpoint, file)
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def _text_of(path: Path) -> str:
    """Opens the file anew, which makes NFS look again."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
