"""Several ranks to a host: shared memory within, and one compressed copy between."""

import os
import resource
import shutil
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


def reduce_without_shared_memory(rank, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    if rank == 2:  # whose part is the end of the file
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    result = reduce_both_ways(rank)
    dist.all_reduce(torch.ones(4), group=dist.new_group())
    assert not shared_bytes()
    return result


@pytest.mark.parametrize("layout", [[3], [3, 1]], ids=str)
def test_gloo_stands_in_for_shared_memory_with_one_warning_and_the_same_result(layout, tmp_path):
    results = run_on_hosts(reduce_without_shared_memory, layout, tmp_path / "log")
    assert torch.equal(results[1], run_on_hosts(reduce_both_ways, layout)[0])
    assert (tmp_path / "log").read_text().count("MiB of it (File too large)") == 1


def shared_bytes():
    """The size of each mapping that the transport has in this process."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/memfd:cgx" in line]
    spans = [line.split()[0].split("-") for line in lines]
    return [int(end, 16) - int(begin, 16) for begin, end in spans]


def reduce_in_several_groups(rank):
    mount_private_shared_memory("64k")
    os.utime("/dev/shm", (0, 0))  # making or removing a file would set it
    dist.init_process_group("cgx")
    for group in [None, dist.new_group(), dist.new_group()]:
        lightning_cgx.all_reduce(torch.ones(1000), group=group)
    assert len(shared_bytes()) == 3
    assert os.stat("/dev/shm").st_mtime == 0
    assert shutil.disk_usage("/dev/shm").used == 0
    dist.destroy_process_group()
    assert not shared_bytes()


@pytest.mark.parametrize("layout", [[3], [2, 2]], ids=str)
def test_shared_memory_needs_no_room_in_dev_shm_and_puts_no_file_there(layout):
    run_on_hosts(reduce_in_several_groups, layout, backend=None)


def measure_shared_memory(rank):
    sizes = []
    for ranks in (8, 16):
        group = dist.new_group(range(ranks))
        if rank < ranks:
            dist.all_reduce(tensor := torch.ones(1 << 20), group=group)
            assert (tensor == ranks).all()
            sizes += shared_bytes()
            dist.destroy_process_group(group)
    return sizes


@pytest.mark.slow
def test_shared_memory_grows_in_proportion_to_the_ranks():
    of_8, of_16 = run_ranks(measure_shared_memory, 16)[0]
    assert of_16 < 2.02 * of_8 < 160 << 20


def wait_for_a_late_rank(rank):
    dist.all_reduce(torch.ones(1000))
    if rank == 0:
        time.sleep(1)
    before = time.process_time()
    dist.all_reduce(torch.ones(1000))
    return time.process_time() - before


def test_a_waiting_rank_leaves_the_processor_to_others():
    assert max(run_ranks(wait_for_a_late_rank, 3)) < 0.3
