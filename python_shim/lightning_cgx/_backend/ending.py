"""Ends waits and process groups on what ends a program: Ctrl-C, a lost rank, an uncaught error, the exit."""

import atexit
import contextlib
import contextvars
import functools
import math
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

_T = TypeVar("_T")


class StartupMonitor(Protocol):
    """As torch.classes.cgx._Startup."""

    def fault(self, has_failed: bool, /) -> str | None: ...
    def leave(self, failure: str | None, /) -> None: ...


# While this thread makes a group that no default cgx group's monitor watches.
startup: contextvars.ContextVar[StartupMonitor | None] = contextvars.ContextVar("startup", default=None)


def shut_down_at_exit() -> None:
    atexit.register(shut_down)


def watch_for_interrupts() -> None:
    """Lets Ctrl-C end a wait, unless the program handles the signal itself."""
    if threading.current_thread() is threading.main_thread() and (
        signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ):
        torch.ops.cgx._count_interrupts()


@contextlib.contextmanager
def starting_up(monitor: StartupMonitor, timeout: float = math.inf) -> Iterator[None]:
    """Has `run_watched` ask `monitor` for faults, and tells the other ranks of an error of this one's.

    To give up after `timeout` seconds is no such error: the others may wait longer, and this rank come again.
    """
    token, start, failure = startup.set(monitor), time.monotonic(), None
    try:
        yield
    except BaseException as error:
        failure = describe(error) if time.monotonic() - start < timeout else None
        raise
    finally:
        startup.reset(token)
        monitor.leave(failure)


def run_watched(ranks: list[int], step: Callable[..., _T], *arguments: object) -> _T:
    """Takes a step in making a group of `ranks`, and gives up if one of them or the store's host is lost.

    torch's store and Gloo's constructor cannot be interrupted, so the step gets a thread to be stuck on.
    """
    _shut_down_when_child_ends(os.getpid())
    outcome: futures.Future[_T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(step(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="cgx-new-group", daemon=True)
    thread.start()
    try:
        while not futures.wait([outcome], 0.2).done:
            _check_members(ranks, None)
        if isinstance(error := outcome.exception(), RuntimeError):
            time.sleep(0.1)  # a rank that dies closes its connections one by one
            _check_members(ranks, error)
        return outcome.result()
    finally:
        thread.join(1)


def _check_members(ranks: list[int], error: RuntimeError | None) -> None:
    """Raises if the group can no longer be made, or if another rank's fault explains this one's `error`."""
    monitor = startup.get()
    if monitor is None:
        torch.ops.cgx._check_members(ranks, error is not None)
    elif (fault := monitor.fault(error is not None)) and not (error and fault.endswith(str(error))):
        raise dist.DistBackendError(f"cgx: cannot create a group: {fault}") from error


@functools.cache
def _shut_down_when_child_ends(_process: int) -> None:
    """multiprocessing's forked children skip atexit."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, shut_down, exitpriority=0)


def shut_down() -> None:
    """Ends the groups while their threads can still take the GIL."""
    error = sys.exc_info()[1] if multiprocessing.parent_process() else getattr(sys, "last_value", None)
    if isinstance(error, SystemExit) and not error.code:
        error = None
    failed = error is not None and dist.is_initialized() and not hasattr(sys, "ps1")
    torch.ops.cgx._shut_down_groups(describe(error) if failed else None)


def describe(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
