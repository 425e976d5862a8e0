"""Making a group: what other versions, strangers and earlier attempts leave in its way."""

import datetime
import os
import re
import resource
import signal
import socket
import struct
import threading
import time

import pytest
import torch
import torch.distributed as dist

from faults.jobs import DEADLINE, await_marks, failure_of, mark


def prefix_of_round(store, group):
    """Waits until rank 0 has begun to make that group."""
    return f"{group}//cpu//cgx/{store.get(f'{group}//cpu//cgx/round').decode().split()[0]}/"


def meet_an_entry(_rank, entry):
    store = dist.HashStore()
    threading.Thread(target=lambda: store.set(prefix_of_round(store, 0) + "1", entry), daemon=True).start()
    dist.init_process_group("cgx", store=store, rank=0, world_size=2)


def test_another_version_and_a_malformed_entry_are_refused(start):
    newer = start(meet_an_entry, [1], "lightning-cgx protocol 4, packed format 99\n", backend=None)
    garbled = start(meet_an_entry, [1], b"\x80\x04\xff\n" * 9, backend=None)
    assert "rank 1 has lightning-cgx protocol 4, packed format 99" in newer.error(0)
    assert "rank 1 has a malformed entry" in garbled.error(0)


def meet_the_first_release(_rank, own):
    store = dist.HashStore()
    store.set(f"0//cpu//cgx/card/{1 - own}", "lightning-cgx protocol 1, packed format 1\nand its address\n")
    error = failure_of(lambda: dist.init_process_group("cgx", store=store, rank=own, world_size=2))
    return error, store.get(f"0//cpu//cgx/card/{own}").decode()


def test_a_version_that_meets_in_another_way_is_refused_and_told_of_ours(start):
    for own in range(2):
        ((error, card),) = start(meet_the_first_release, [1], own, backend=None).values()
        assert f"rank {1 - own} has lightning-cgx protocol 1, packed format 1, but" in error
        assert card.startswith("lightning-cgx protocol 4")


def make_groups_under_a_low_limit(_rank):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, hard))
    for group in [dist.new_group() for _ in range(8)]:
        dist.all_reduce(total := torch.ones(1), group=group)
    return total.item(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def test_the_soft_limit_on_descriptors_is_raised_as_far_as_groups_need(start):
    for total, limit in start(make_groups_under_a_low_limit, [3]).values():
        assert total == 3 and limit < 1024


def join_after_strangers(rank):
    """Rank 1 calls at rank 0's listening port, and at the store's, before it joins the group."""
    strangers = []
    if rank == 1:
        store = dist.distributed_c10d._get_default_store()
        entry = store.get(prefix_of_round(store, 1) + "0").decode()
        length, end = re.search(r"(\d+) (\S+) $", entry).groups()  # its last fields: the address and the port
        size = max(each for each in range(len(end)) if length.endswith(str(each)))
        for junk in [b"", b"GET / HTTP/1.0\r\n\r\n", b"0" * 16 + struct.pack("i", 1), bytes(5000)]:
            for port in [end[size:], os.environ["MASTER_PORT"]]:
                strangers.append(socket.create_connection((end[:size], int(port))))
                strangers[-1].sendall(junk)
    dist.all_reduce(tensor := torch.ones(1), group=dist.new_group())
    mark(f"done{rank}")
    await_marks("done0", "done1")
    return tensor.item()


def test_strangers_at_the_ports_disturb_nothing(start):
    assert start(join_after_strangers, [2]).values() == [2, 2]


def join(rank, size, seconds=DEADLINE / 3):
    """The store outlasts the attempt, as torchrun's does."""
    store, timeout = dist.FileStore("store"), datetime.timedelta(seconds=seconds)
    dist.distributed_c10d._world.group_count = 0  # torch would name each attempt's group differently
    dist.init_process_group("cgx", store=store, rank=rank, world_size=size, timeout=timeout)


def try_again(rank, failure, loser):
    """The first attempt fails on `loser`, which then comes late to the second."""
    if failure == "refused":
        os.environ["CGX_CHECK_AGREEMENT"] = str(rank)
        assert "the ranks disagree" in failure_of(join, rank, 2)
        del os.environ["CGX_CHECK_AGREEMENT"]
        mark(f"refused{rank}")
        await_marks("refused0", "refused1")
    elif rank == loser and failure == "timed out":
        assert "the timeout of 0.3 s ran out" in failure_of(join, rank, 2, 0.3)
    elif rank == loser:
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(1)
            join(rank, 2)
        os.waitpid(child, 0)
    if rank == loser:
        mark("failed")
        time.sleep(0.5)
    await_marks("failed")
    join(rank, 2)
    dist.all_reduce(tensor := torch.ones(1))
    return tensor.item()


@pytest.mark.parametrize("failure", ["timed out", "killed", "refused"])
def test_a_failed_attempt_does_not_spoil_the_next(start, failure):
    for job in [start(try_again, [2], failure, loser, backend=None) for loser in range(2)]:
        assert job.values() == [2, 2]


def give_up_and_come_back(rank, quitter):
    """One rank waits on while `quitter` gives up, and rank 2 comes before `quitter` is back."""
    if rank == quitter:
        failure_of(join, rank, 3, 1)
        mark("gave up")
        time.sleep(0.5)
    elif rank == 2:
        await_marks("gave up")
    join(rank, 3)
    dist.all_reduce(tensor := torch.ones(1))
    return tensor.item()


def test_a_rank_that_gave_up_may_join_those_that_still_wait(start):
    for job in [start(give_up_and_come_back, [3], quitter, backend=None) for quitter in range(2)]:
        assert job.values() == [3, 3, 3]
