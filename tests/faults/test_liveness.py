"""A rank that dies or freezes is named to all the others, whatever the group's timeout. A slow one is not."""

import ctypes
import datetime
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import lightning_cgx
from faults.jobs import LAYOUTS, LIVENESS, QUICK, await_marks, failure_of, mark, seconds_since, suffer


def reduce_until_a_fault(rank, victim, number):
    """The victim is struck with a call of its own in flight."""
    tensors = [torch.ones(1 << 19) for _ in range(3)]
    lightning_cgx.all_reduce(tensors[0])
    dist.barrier()
    if rank == victim:
        await_marks(*(f"calling{other}" for other in range(3) if other != victim))
        lightning_cgx.all_reduce(tensors[0], async_op=True)
        suffer(number)
        return failure_of(lightning_cgx.all_reduce, tensors[1])  # any other call would be a fault of its own
    futures = [lightning_cgx.all_reduce(tensor, async_op=True).get_future() for tensor in tensors]
    mark(f"calling{rank}")
    with pytest.raises(RuntimeError, match=f"rank {victim}") as caught:
        futures[-1].wait()
    assert seconds_since("fault") < (10 if number == signal.SIGKILL else LIVENESS + 10)
    with pytest.raises(RuntimeError, match=f"rank {victim}"):
        futures[-2].wait()
    assert f"rank {victim}" in failure_of(dist.all_reduce, torch.ones(1), async_op=True)
    assert f"rank {victim}" in failure_of(dist.isend, torch.ones(1), victim)
    return str(caught.value)


def cases(start, number, env):
    """Rank 0 also serves the store."""
    for layout, victim in zip(LAYOUTS.values(), [0, 2, 1], strict=True):
        yield start(reduce_until_a_fault, layout, victim, number, env=env), victim


@pytest.mark.parametrize(
    "check", [pytest.param(1, marks=pytest.mark.smoke), pytest.param(0, marks=pytest.mark.slow)]
)
def test_a_rank_that_dies(start, check):
    for job, victim in list(cases(start, signal.SIGKILL, {"CGX_CHECK_AGREEMENT": check})):
        for rank in {0, 1, 2} - {victim}:
            assert f"{job.name(victim)} died" in job.value(rank)
            assert "all_reduce(SUM, float32[524288]" in job.value(rank)


@pytest.mark.smoke
def test_a_rank_that_freezes(start):
    for job, victim in list(cases(start, signal.SIGSTOP, QUICK)):
        for rank in {0, 1, 2} - {victim}:
            assert f"{job.name(victim)} is frozen or cut off" in job.value(rank)
        job.signal(signal.SIGCONT, victim)
        assert f"{job.name(victim)} is frozen or cut off" in job.value(victim)


def die_with_a_forked_child(rank):
    """Like a DataLoader's worker, the child inherits the connections."""
    if rank == 1:
        if os.fork() == 0:
            await_marks("told")
            os._exit(0)
        suffer(signal.SIGKILL)
    try:
        dist.barrier()
    finally:
        mark("told")
        time.sleep(0.1)


def receive_from_a_lost_rank(rank, number, source):
    dist.barrier()
    if rank == 1:
        suffer(number)
    dist.recv(torch.ones(1), source)


def wait_behind_another_rank(rank):
    near, far = dist.new_group([0, 1]), dist.new_group([1, 2])
    if rank == 2:
        suffer(signal.SIGKILL)
    if rank == 1:
        dist.barrier(far)
    dist.barrier(near)


def test_other_waits_for_a_lost_rank(start):
    jobs = [
        (start(die_with_a_forked_child, [2]), "rank 1 (node0) died"),
        (start(receive_from_a_lost_rank, [2], signal.SIGKILL, 1), "rank 1 (node0) died"),
        (start(receive_from_a_lost_rank, [2], signal.SIGKILL, None), "rank 1 (node0) died"),
        (start(receive_from_a_lost_rank, [2], signal.SIGSTOP, 1, env=QUICK), "rank 1 (node0) is frozen"),
        (start(wait_behind_another_rank, [3]), "rank 2 (node0) died"),
    ]
    for job, cause in jobs:
        assert job.error(0).startswith("DistBackendError") and cause in job.error(0), job.error(0)


def lose_a_rank_in_new_group(rank, victim, number, members, met):
    """If they have `met`, the ranks are lost between their own rendezvous and Gloo's."""
    dist.barrier()
    if rank == victim and met:
        dist.PrefixStore = lambda *_: suffer(number)
    elif rank == victim:
        suffer(number)
    await_marks(*[] if met else ["fault"])
    message = failure_of(dist.new_group, members)
    assert seconds_since("fault") < LIVENESS + 10
    return message


def test_a_rank_lost_while_a_group_is_made(start):
    cases = [
        (2, signal.SIGKILL, [0, 1, 2], False),
        (2, signal.SIGKILL, [0, 1, 2], True),
        (0, signal.SIGKILL, [1, 2], False),
        (0, signal.SIGSTOP, [1, 2], False),
    ]
    for job, (victim, number, *_) in [
        (start(lose_a_rank_in_new_group, [3], *case, env=QUICK), case) for case in cases
    ]:
        for rank in {0, 1, 2} - {victim}:
            assert f"{job.name(victim)} {'died' if number == signal.SIGKILL else 'is frozen'}" in job.value(
                rank
            )


def go_on_without_the_leaders(rank, number):
    """All that ranks 1 and 3 hear of each other has passed through ranks 0 and 2."""
    dist.barrier()
    if rank % 2 == 0:
        dist.destroy_process_group()
        mark(f"left{rank}")
        return await_marks("told")
    await_marks("left0", "left2")
    time.sleep(LIVENESS + 1)
    if rank == 3:
        dist.send(torch.ones(1), 1)
        time.sleep(LIVENESS / 2)  # until their monitors have a connection, a death looks like an exit
        suffer(number)
    dist.recv(torch.ones(1), 3)
    message = failure_of(dist.recv, torch.ones(1), 3)
    mark("told")
    return message


@pytest.mark.slow
def test_ranks_watch_each_other_when_those_between_them_have_finished(start):
    fates = {signal.SIGKILL: "died", signal.SIGSTOP: "is frozen"}
    for job, fate in [
        (start(go_on_without_the_leaders, [2, 2], each, env=QUICK), fates[each]) for each in fates
    ]:
        assert f"{job.name(3)} {fate}" in job.value(1)


def hold_the_gil(rank):
    dist.barrier()
    if rank == 1:
        await_marks("calling")
        ctypes.PyDLL(None).sleep(LIVENESS + 2)
    work = dist.barrier(async_op=True)
    mark("calling")
    work.wait()


def outlast_the_timeout(rank):
    timeout = datetime.timedelta(seconds=1)
    if torch.__version__ < "2.9":
        dist.barrier()
        group = dist.new_group(timeout=timeout)
    else:
        group = dist.new_group()
        group._get_backend(torch.device("cpu")).set_timeout(timeout)
    if rank == 1:
        await_marks("failed")
    message = failure_of(dist.barrier, group)
    mark("failed")
    return message


def reduce_until_told(rank):
    stop = torch.zeros(1)
    while not stop:
        lightning_cgx.all_reduce(torch.ones(1000))
        mark(f"running{rank}")
        time.sleep(0.02 * rank)
        dist.all_reduce(stop.fill_(os.path.exists("resumed")))


def test_slow_ranks_and_suspended_jobs_are_no_fault(start):
    busy, late = start(hold_the_gil, [2], env=QUICK), start(outlast_the_timeout, [2], env=QUICK)
    suspended = [start(reduce_until_told, layout, env=QUICK) for layout in ([2], [1, 1])]
    for job in suspended:
        job.await_marks("running0", "running1")
        job.signal(signal.SIGSTOP)
    time.sleep(LIVENESS + 1)
    for job in suspended:
        job.signal(signal.SIGCONT)
    time.sleep(1)
    for job in suspended:
        mark(job.directory / "resumed")
        job.values()

    busy.values()
    assert "in barrier() for rank 1 (node0), which has not made the call" in busy.outcome(0).log
    for message in late.values():
        assert "the timeout of 1 s ran out while rank 0 (node0) waited for rank 1 (node0)" in message
