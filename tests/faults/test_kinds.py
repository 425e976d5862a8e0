"""Every fault has a kind, which reaches every rank."""

import datetime
import os
import signal
import threading

import torch
import torch.distributed as dist

from faults.jobs import QUICK, await_marks, failure_of, mark


def suffer_a_fault(rank, kind):
    """Rank 2 is to blame. The others return the kind that they were told."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=2)) if kind == "timeout" else None
    other = dist.new_group() if kind == "deadlock" else None
    dist.barrier()
    assert torch.ops.cgx._fault() is None
    mark(f"ready{rank}")
    await_marks("ready0", "ready1", "ready2")
    if rank < 2:
        failure_of(dist.barrier, group)
        told = torch.ops.cgx._fault()
        mark(f"told{rank}")
        await_marks("told0", "told1")
        dist.destroy_process_group(group)
        assert torch.ops.cgx._fault() is None
        return told
    if kind in ("died", "unresponsive"):
        os.kill(os.getpid(), signal.SIGKILL if kind == "died" else signal.SIGSTOP)
    elif kind == "left":
        dist.destroy_process_group()
    elif kind == "mismatch":
        failure_of(dist.all_reduce, torch.ones(1))
    elif kind == "deadlock":
        failure_of(dist.barrier, other)
    elif kind == "interrupted":
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        dist.recv(torch.ones(1), 0)
    elif kind == "failed":
        raise ValueError("a bug")
    await_marks("told0", "told1")
    return None


def test_every_rank_learns_the_kind_of_a_fault(start):
    kinds = ["died", "unresponsive", "left", "mismatch", "deadlock", "timeout", "interrupted", "failed"]
    for batch in (kinds[:4], kinds[4:]):
        jobs = {kind: start(suffer_a_fault, [3], kind, env=QUICK) for kind in batch}
        for kind, job in jobs.items():
            assert [job.value(0), job.value(1)] == [kind, kind]
