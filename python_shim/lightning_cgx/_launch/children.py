"""Ends a job whose first process has started the others, and gives it their verdict too."""

import contextlib
import logging
import subprocess
import sys
import time
from datetime import timedelta

import torch

from lightning_cgx._backend import ending
from lightning_cgx._launch import roll_call

# For the others to print their own errors.
_SECONDS_AFTER_A_FAULT = 10

_log = logging.getLogger("lightning_cgx")


def await_children(children: list[subprocess.Popen[bytes]], timeout: timedelta) -> None:
    """Runs at the exit. Lightning would not wait for them, and a frozen one does not end by itself."""
    is_fault = bool(torch.ops.cgx._fault())
    ending.shut_down()
    if not is_fault and hasattr(sys, "last_value"):  # this process fails already
        return
    deadline = time.monotonic() + (_SECONDS_AFTER_A_FAULT if is_fault else timeout.total_seconds())
    for local_rank, child in enumerate(children, 1):
        if child.pid in roll_call.job.lost:
            child.kill()
            continue
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(0, deadline - time.monotonic()))
        if is_fault:
            child.kill()
        if child.returncode != 0:
            how = "has not ended in time" if child.returncode is None else f"ended with {child.returncode}"
            _log.error("cgx: the process of local rank %d %s, so the job has failed", local_rank, how)
            torch.ops.cgx._fail_at_exit()
