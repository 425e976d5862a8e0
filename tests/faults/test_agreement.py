"""Ranks that make different calls get an error that shows who called what, and no output is written."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import lightning_cgx
from faults.jobs import QUICK, failure_of

UNTOUCHED = 7


class Calls:
    """Collectives on one group, which keeps all their tensors."""

    def __init__(self, group):
        self.group, self.tensors = group, []

    def new(self, numel=4, dtype=torch.float32):
        self.tensors.append(torch.full((numel,), UNTOUCHED, dtype=dtype))
        return self.tensors[-1]

    def all_reduce(self, numel=4, dtype=torch.float32, op=dist.ReduceOp.SUM):
        dist.all_reduce(self.new(numel, dtype), op, self.group)

    def compressed(self, **settings):
        lightning_cgx.all_reduce(self.new(4096), group=self.group, **settings)

    def broadcast(self, numel=4, src=0):
        dist.broadcast(self.new(numel) + 1 if dist.get_rank() == src else self.new(numel), src, self.group)

    def all_gather(self, numel=4):
        dist.all_gather([self.new(numel) for _ in range(3)], self.new(numel).clone() + 1, self.group)

    def all_to_all(self, numel=6):
        dist.all_to_all_single(self.new(numel), self.new(numel).clone() + 1, group=self.group)

    def reduce(self, dst=0):
        dist.reduce(self.new(), dst, group=self.group)

    def barrier(self):
        dist.barrier(self.group)


SUM = "all_reduce(SUM, float32[4])"

# What ranks 0 and 1 call, what rank 2 calls, and the words for each.
MISMATCHES = [
    (Calls.all_reduce, Calls.broadcast, SUM, "broadcast(float32[4], src=0)"),
    (Calls.all_reduce, Calls.all_gather, SUM, "all_gather(float32[4]"),
    (Calls.all_reduce, Calls.barrier, SUM, "barrier()"),
    (Calls.all_reduce, lambda on: on.all_reduce(op=dist.ReduceOp.MAX), SUM, "all_reduce(MAX, float32[4])"),
    (lambda on: on.all_reduce(1000), lambda on: on.all_reduce(2000), "[1000]", "[2000]"),
    (lambda on: on.all_reduce(1000), lambda on: on.all_reduce(999), "[1000]", "[999]"),
    (Calls.broadcast, lambda on: on.broadcast(2), "float32[4]", "float32[2]"),
    (Calls.broadcast, lambda on: on.broadcast(8), "float32[4]", "float32[8]"),
    (Calls.broadcast, lambda on: on.broadcast(src=2), "src=0", "src=2"),
    (Calls.reduce, lambda on: on.reduce(dst=1), "dst=0", "dst=1"),
    (Calls.all_gather, lambda on: on.all_gather(5), "float32[4]", "float32[5]"),
    (Calls.all_to_all, lambda on: on.all_to_all(9), "sends", "which expects"),
    (Calls.all_reduce, lambda on: on.all_reduce(dtype=torch.int32), SUM, "int32[4]"),
    (
        lambda on: on.all_reduce(dtype=torch.float16),
        lambda on: on.all_reduce(dtype=torch.bfloat16),
        " float16[4]",
        "bfloat16[4]",
    ),
    (Calls.compressed, lambda on: on.compressed(bits=8), "4 bits", "8 bits"),
    (Calls.compressed, lambda on: on.compressed(codec="minmax"), "hadamard", "minmax"),
    (Calls.compressed, lambda on: on.compressed(block_size=64), "256", "64"),
    (Calls.compressed, lambda on: on.all_reduce(4096), "hadamard", "float32[4096])"),
]


def make_mismatches(rank):
    messages = []
    for usual, odd, *_ in MISMATCHES:
        calls = Calls(dist.new_group())
        messages.append(failure_of(odd if rank == 2 else usual, calls))
        assert all((tensor == UNTOUCHED).all() for tensor in calls.tensors), messages[-1]
        assert "rank 2" in failure_of(calls.barrier)
        dist.barrier()  # the other groups are unharmed
        dist.destroy_process_group(calls.group)
    return messages


@pytest.mark.parametrize("layout", [pytest.param([3], marks=pytest.mark.smoke), [1, 1, 1]], ids=str)
def test_calls_that_differ(start, layout):
    job = start(make_mismatches, layout)
    for messages in job.values():
        for message, (*_, usual, odd) in zip(messages, MISMATCHES, strict=True):
            assert usual in message and odd in message and job.name(2) in message, message
    assert f"{job.name(0)}, {job.name(1)}: {SUM}\n  {job.name(2)}: barrier()" in job.value(0)[2]


def pass_an_unsupported_op(_rank):
    with pytest.raises((RuntimeError, ValueError), match="BAND"):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND)
    dist.all_reduce(tensor := torch.ones(2))
    return tensor.tolist()


def test_an_error_on_every_rank_leaves_the_group_whole(start):
    assert start(pass_an_unsupported_op, [2]).values() == [[2, 2]] * 2


def send_other_contents(rank):
    """Rank 1 sends float32[4] on each group."""
    wrong = [(torch.zeros(2), 1), (torch.zeros(8), 1), (torch.zeros(4, dtype=torch.int32), 1)]
    wrong += [(torch.zeros(5), None)]
    groups = [dist.new_group() for _ in wrong]
    works = [
        dist.isend(torch.ones(4), 0, group, tag=3) if rank else dist.irecv(tensor, source, group, tag=3)
        for group, (tensor, source) in zip(groups, wrong, strict=True)
    ]
    messages = [failure_of(work.wait) for work in works]
    assert not any(tensor.any() for tensor, _ in wrong)
    dist.barrier()
    return messages


def test_a_send_and_receive_that_differ(start):
    for messages in start(send_other_contents, [1, 1]).values():
        for message, expected in zip(
            messages, ["float32[2]", "float32[8]", "int32[4]", "float32[5]"], strict=True
        ):
            assert (
                f"(tag 3):\n  rank 1 (node1) sends float32[4]\n  rank 0 (node0) expects {expected}" in message
            )


def send_early_and_receive_late(rank):
    sizes = [1, 2, 2, 3]
    if rank:
        time.sleep(1.2 * (rank - 1))
        for work in [dist.isend(torch.full((size,), 1.0 * rank), 0, tag=2**31 - rank) for size in sizes]:
            work.wait()
        return
    tensors = {source: [torch.zeros(size) for size in sizes] for source in (1, 2)}
    works = [
        dist.irecv(tensor, None if index % 2 else source, tag=2**31 - source)
        for source in (2, 1)
        for index, tensor in enumerate(tensors[source])
    ]
    for work in works:
        work.wait()
    assert all((tensor == source).all() for source in tensors for tensor in tensors[source])


def swap_groups_of_the_same_members(rank, async_op, pause=0):
    first, second = dist.new_group(), dist.new_group()
    if rank == 1:
        first, second = second, first
    tensors = [torch.tensor([1.0]), torch.tensor([100.0])]
    try:
        works = []
        for tensor, group in zip(tensors, [first, second], strict=True):
            works.append(dist.all_reduce(tensor, group=group, async_op=async_op))
            time.sleep(pause * rank)  # so that one group is broken before the other gets its call
        for work in works:
            work.wait()
    finally:
        assert [tensor.item() for tensor in tensors] == [1, 100]


def swap_groups_of_other_members(rank, swappers):
    for members in [[0, 1], [0, 2]][:: -1 if rank in swappers else 1]:
        dist.new_group(members)
    dist.barrier()


def skip_a_group(rank):
    if rank != 1:
        dist.new_group()
    dist.barrier()


def wait_in_a_circle(rank):
    groups = [dist.new_group([each, (each + 1) % 3]) for each in range(3)]
    dist.barrier(groups[rank])


def test_groups_made_or_used_in_different_orders(start):
    waiting = "the ranks wait for each other"
    jobs = [
        (start(swap_groups_of_the_same_members, [2], True), ["same members in different orders"]),
        (start(swap_groups_of_the_same_members, [2], True, 1), ["same members in different orders"]),
        (start(swap_groups_of_the_same_members, [2], False, env=QUICK), [waiting, "group 1", "group 2"]),
        (start(swap_groups_of_other_members, [3], [1], env=QUICK), [waiting, "to create group"]),
        (start(skip_a_group, [2], env=QUICK), [waiting, "to create group 1", "barrier() in the default"]),
        (start(wait_in_a_circle, [3], env=QUICK), [waiting, "group 1", "group 2", "group 3"]),
        (start(swap_groups_of_other_members, [3], [1, 2]), ["the ranks disagree", "[0, 1]\n", "[0, 2]\n"]),
    ]
    for job, phrases in jobs:
        for rank in range(len(job.hosts)):
            error = job.error(rank)
            assert error.startswith("DistBackendError") and all(each in error for each in phrases), error


def call_in_any_order(rank):
    """The first two have the same members, but the calls on them differ."""
    groups = [dist.new_group(), dist.new_group(), None, dist.new_group([0, 1])]
    calls = [(group, torch.ones(size)) for group, size in zip(groups, [1, 2, 2, 2], strict=True)]
    calls = calls[:3] if rank == 2 else calls[:: -1 if rank else 1]
    works = []
    for group, tensor in calls:
        works.append(dist.all_reduce(tensor, group=group, async_op=True))
        time.sleep(0.4)
    for work in works:
        work.wait()
    assert all((tensor == dist.get_world_size(group)).all() for group, tensor in calls)


def call_from_two_threads(rank):
    groups = [dist.new_group(), dist.new_group()]
    dist.barrier()
    late = threading.Thread(target=lambda: (time.sleep(3), dist.barrier(groups[1 - rank])))
    early = threading.Thread(target=dist.barrier)
    early.start()
    early.join()
    late.start()
    dist.barrier(groups[rank])
    late.join()


def call_in_a_backward_pass_on_a_second_thread(rank):
    groups = [dist.new_group(), dist.new_group()]
    dist.barrier()

    def backward(group, delay):
        time.sleep(delay)
        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(lambda _: dist.barrier(group))
        weight.backward()

    early = threading.Thread(target=backward, args=(None, 0))
    early.start()
    early.join()
    late = threading.Thread(target=backward, args=(groups[1 - rank], 3))
    late.start()
    dist.barrier(groups[rank])
    late.join()


def test_orders_that_may_differ_raise_no_alarm(start):
    jobs = [
        start(call_in_any_order, [3], env=QUICK),
        start(call_from_two_threads, [2], env=QUICK),
        start(call_in_a_backward_pass_on_a_second_thread, [2], env=QUICK),
        start(send_early_and_receive_late, [3]),
    ]
    for job in jobs:
        job.values()


def reduce_with_different_ops(rank):
    dist.all_reduce(torch.ones(4, dtype=torch.int32), dist.ReduceOp.MAX if rank else dist.ReduceOp.MIN)


def test_the_check_can_be_turned_off_but_only_everywhere(start):
    off = start(reduce_with_different_ops, [2], env={"CGX_CHECK_AGREEMENT": 0})
    uneven = start(reduce_with_different_ops, [2], env=lambda rank: {"CGX_CHECK_AGREEMENT": rank})
    off.values()
    for rank in range(2):
        assert "CGX_CHECK_AGREEMENT=0" in uneven.error(rank) and "CGX_CHECK_AGREEMENT=1" in uneven.error(rank)
