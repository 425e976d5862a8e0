"""The group's timeout counts only the time in which the job runs."""

import datetime
import signal
import time

import torch
import torch.distributed as dist

import lightning_cgx
from faults.jobs import await_marks, job_starter, mark

TIMEOUT = 3

# Rank 1 comes to each of these only after the suspension.
CALLS = {
    "compressed": lambda rank, tensor, group: lightning_cgx.all_reduce(tensor, group=group),
    "exact": lambda rank, tensor, group: dist.all_reduce(tensor, dist.ReduceOp.MAX, group),
    "send": lambda rank, tensor, group: (dist.recv if rank else dist.send)(tensor, 1 - rank, group),
    "recv": lambda rank, tensor, group: (dist.send if rank else dist.recv)(tensor, 1 - rank, group),
}


def wait_for_rank_1(rank, name):
    group = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT))
    await_marks("go")
    if rank == 1:
        await_marks("resumed")
    mark(f"calling{rank}")
    CALLS[name](rank, torch.ones(1000), group)


def test_a_job_may_be_suspended_for_longer_than_its_timeout():
    # Without the check of agreement, rank 0 waits within Gloo, as it would in the middle of a transfer.
    with job_starter() as start:
        jobs = [start(wait_for_rank_1, [1, 1], name, env={"CGX_CHECK_AGREEMENT": "0"}) for name in CALLS]
        for job in jobs:
            mark(job.directory / "go")
            job.await_marks("calling0")
            time.sleep(0.2)
            job.signal(signal.SIGSTOP)
        time.sleep(TIMEOUT + 0.5)
        for job in jobs:
            mark(job.directory / "resumed")
            job.signal(signal.SIGCONT)
        for job in jobs:
            job.values()
