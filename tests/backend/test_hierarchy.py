"""Several ranks to a host: shared memory within, and one compressed copy between."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lightning_cgx
from support.hosts import mount_private_shared_memory, run_on_hosts
from support.ranks import run_ranks

NUMEL = 1_500_001


def noise(rank):
    return torch.randn(NUMEL, generator=torch.Generator().manual_seed(rank))


def reduce_both_ways(rank):
    lightning_cgx.all_reduce(compressed := noise(rank))
    lightning_cgx.all_reduce(exact := noise(rank), bits=32)
    return torch.stack([compressed, exact])


@pytest.mark.parametrize(
    ("layout", "env"),
    [
        ([1, 1], {}),
        ([2, 2], {}),
        ([3, 1], {}),
        ([1, 2, 2], {}),
        ([2, 2], {"CGX_INTRA_BROADCAST": "0"}),
        ([2, 2], {"CGX_INTRA_COMPRESS": "1"}),
    ],
    ids=str,
)
def test_every_layout_ends_with_the_same_bits_everywhere(layout, env):
    results = run_on_hosts(reduce_both_ways, layout, env=env)
    assert all(torch.equal(each, results[0]) for each in results)
    total = sum(noise(rank) for rank in range(sum(layout)))
    compressed, exact = results[0]
    torch.testing.assert_close(exact, total)
    assert 0.005 < (compressed - total).square().sum() / total.square().sum() < 0.025


def reduce_without_shared_memory(rank, size, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    mount_private_shared_memory(size)
    dist.init_process_group("cgx")
    result = reduce_both_ways(rank)
    dist.all_reduce(torch.ones(4), group=dist.new_group())
    return result


@pytest.mark.parametrize("layout", [[3], [3, 1]], ids=str)
@pytest.mark.parametrize(("size", "cause"), [("64k", "MiB free"), ("1g", "do not share /dev/shm")])
def test_gloo_stands_in_for_shared_memory_with_one_warning_and_the_same_result(layout, size, cause, tmp_path):
    results = run_on_hosts(reduce_without_shared_memory, layout, size, tmp_path / "log", backend=None)
    assert torch.equal(results[1], run_on_hosts(reduce_both_ways, layout)[0])
    assert (tmp_path / "log").read_text().count(cause) == 1


def look_at_shared_memory(rank):
    dist.all_reduce(torch.ones(1000))
    mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/cgx" in line]
    assert len(mappings) == 1
    assert mappings[0].endswith("(deleted)")
    begin, end = (int(address, 16) for address in mappings[0].split()[0].split("-"))
    assert end - begin < 64 << 20


def test_shared_memory_has_no_name_that_a_killed_job_could_leave_behind():
    run_ranks(look_at_shared_memory, 2)


def wait_for_a_late_rank(rank):
    dist.all_reduce(torch.ones(1000))
    if rank == 0:
        time.sleep(1)
    before = time.process_time()
    dist.all_reduce(torch.ones(1000))
    return time.process_time() - before


def test_a_waiting_rank_leaves_the_processor_to_others():
    assert max(run_ranks(wait_for_a_late_rank, 3)) < 0.3
