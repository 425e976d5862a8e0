"""Tells the process groups of what ends a Python program: Ctrl-C, an uncaught error and the exit itself."""

import atexit
import signal
import sys
import threading

import torch
import torch.distributed as dist


def shut_down_at_exit() -> None:
    atexit.register(_shut_down)


def watch_for_interrupts() -> None:
    """Lets Ctrl-C end a wait, unless the program handles the signal itself."""
    if threading.current_thread() is threading.main_thread() and (
        signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ):
        torch.ops.cgx._count_interrupts()


def _shut_down() -> None:
    """Ends the groups while their threads can still take the GIL."""
    error = getattr(sys, "last_value", None)
    failed = error is not None and dist.is_initialized() and not hasattr(sys, "ps1")
    torch.ops.cgx._shut_down_groups(f"{type(error).__name__}: {error}" if failed else None)
