"""Makes the Gloo backend that a cgx group sends through."""

import contextlib
import datetime
import os
from collections.abc import Iterator

import torch.distributed as dist


def make_gloo(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> dist.ProcessGroupGloo:
    # Before torch 2.9 Gloo keeps the timeout that it is made with, and would cut short the group's own waits.
    # So it gets one that never runs out, and first a trial shows in time whether the ranks can connect.
    if not hasattr(dist.ProcessGroupGloo, "set_timeout"):
        _connect(dist.PrefixStore("trial", store), rank, size, timeout)
        timeout = datetime.timedelta(days=24)
    return _connect(store, rank, size, timeout)


def _connect(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> dist.ProcessGroupGloo:
    with _new_threads_do_not_preempt():
        gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    # A rank that went on and destroyed the group would otherwise break the others' connecting.
    gloo.barrier().wait()  # type: ignore[attr-defined]
    return gloo


@contextlib.contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """Gloo's I/O thread spins while a sender holds the connection's lock. If cores are short and it has
    preempted that sender, it spins for a whole time slice. A SCHED_BATCH thread waits for its turn instead.
    """
    changed = False
    with contextlib.suppress(OSError):  # some sandboxes forbid these calls, which costs only speed
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
