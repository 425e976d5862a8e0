"""How programs end: with 0 if all was well, and otherwise with an error and nothing left behind."""

import gc
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lightning_cgx
from faults.jobs import await_marks, failure_of, mark
from support.mpirun import run_to_end

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.mark.smoke
@pytest.mark.slow
def test_interpreters_exit_with_0_unless_a_rank_has_raised():
    result = run_to_end([sys.executable, SCRIPTS / "exits.py"])
    # Older Gloo prints to stdout too.
    assert re.findall(r"[a-z_]+ \[-?\d+, -?\d+\]", result.stdout) == [
        "destroy_with_work_in_flight [0, 0]",
        "exit_with_work_in_flight [0, 0]",
        "exit_with_callbacks_pending [0, 0]",
        "exit_with_a_hooked_model [0, 0]",
        "exit_with_a_call_unanswered [0, 0]",
        "raise_with_a_call_unanswered [1, 1]",
    ], result.stderr
    assert "exited or destroyed the group without taking part" in result.stderr
    assert "ended with ValueError: bad batch" in result.stderr


def finish_apart(rank, first, destroy):
    """The rank that leaves first has sent a broadcast that the others have yet to look at."""
    pair = dist.new_group([other for other in range(3) if other != first])
    work = dist.broadcast(tensor := torch.full((1000,), float(rank)), first, async_op=True)
    if rank != first:
        await_marks("gone")
        time.sleep(0.5)
        work.wait()
        lightning_cgx.all_reduce(tensor, group=pair, codec="minmax")
        assert (tensor == 2 * first).all()
    if destroy:
        dist.destroy_process_group()


def test_ranks_may_finish_in_any_order(start):
    jobs = {first: start(finish_apart, [3], first, first == 2) for first in (0, 2)}
    for first, job in jobs.items():
        job.value(first)
        mark(job.directory / "gone")
    for job in jobs.values():
        job.values()
        assert not any("lightning-cgx" in job.outcome(rank).log for rank in range(3))


def skip_the_last_call(rank):
    if rank == 0:
        dist.barrier()


def test_a_rank_that_leaves_early_is_named(start):
    job = start(skip_the_last_call, [1, 1])
    assert "rank 1 (node1) exited or destroyed the group without taking part" in job.error(0)


def holdings():
    gc.collect()
    mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:cgx-" in line]
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), mappings


def break_and_destroy(rank):
    def cycle():
        group = dist.new_group()
        lightning_cgx.all_reduce(torch.ones(5000), group=group, async_op=True).get_future().wait()
        names = [line.split()[5] for line in holdings()[2]]
        assert names and not any(map(os.path.exists, names))
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(torch.ones(rank + 1), group=group)
        dist.destroy_process_group(group)

    gc.freeze()
    cycle()
    before = holdings()
    cycle()
    time.sleep(0.2)  # a joined thread takes a moment to leave /proc
    after = holdings()
    dist.barrier()
    return before, after


def test_a_broken_group_leaves_nothing_behind(start):
    for (threads, descriptors, _), after in start(break_and_destroy, [2]).values():
        assert after[0] <= threads and after[1] <= descriptors and after[2] == []


WAITS = {
    "barrier": lambda: dist.barrier(),
    "future": lambda: dist.barrier(async_op=True).get_future().wait(),
    "recv": lambda: dist.recv(torch.ones(1), 1),
    "new_group": lambda: dist.new_group(),
}


def wait_for_ctrl_c(rank, wait):
    if rank == 0:
        mark("waiting")
        try:
            WAITS[wait]()
        finally:
            time.sleep(0)  # Python runs its handler
    await_marks("over")
    return failure_of(dist.barrier)


def handle_ctrl_c(rank, before_the_group):
    calls = []
    if not before_the_group:
        dist.init_process_group("cgx")
    signal.signal(signal.SIGINT, lambda *_: calls.append(None))
    if before_the_group:
        dist.init_process_group("cgx")
    mark("waiting") if rank == 0 else await_marks("over")
    dist.barrier()
    return len(calls)


def test_ctrl_c_ends_a_wait_unless_the_program_handles_it(start):
    plain = [start(wait_for_ctrl_c, [2], wait) for wait in WAITS]
    handled = [start(handle_ctrl_c, [2], before, backend=None) for before in (True, False)]
    for job in plain + handled:
        job.await_marks("waiting")
    time.sleep(0.5)
    for job in plain + handled:
        job.signal(signal.SIGINT, 0)
    for job in plain:
        assert job.error(0).startswith("KeyboardInterrupt"), job.outcome(0).log
    time.sleep(0.5)
    for job in plain + handled:
        mark(job.directory / "over")
    for job in plain:
        assert "rank 0 (node0) was interrupted" in job.value(1) or "KeyboardInterrupt" in job.value(1)
    for job in handled:
        assert job.values() == [1, 0]


def destroy_during_a_callback(_rank):
    """As PowerSGD's do, the callback makes further calls and waits for their futures."""
    tensor = torch.ones(1)

    def reduce_again(_future):
        for _ in range(3):
            time.sleep(0.2)
            group.allreduce([tensor]).get_future().wait()

    group = dist.new_group()
    time.sleep(0.3 * dist.get_rank())  # so that rank 0's callback is added before the call is complete
    future = group.allreduce([tensor]).get_future()
    if dist.get_rank() == 0:
        future.then(reduce_again)
    else:
        future.wait()
        time.sleep(0.2)
        for _ in range(3):
            time.sleep(0.3)
            group.allreduce([tensor]).wait()
    dist.destroy_process_group(group)
    return tensor.item()


def test_destroying_a_group_waits_for_its_callbacks_calls(start):
    assert start(destroy_during_a_callback, [2]).values() == [16, 16]
