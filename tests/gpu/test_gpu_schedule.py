"""What a bucket costs on GPUs in launches, calls of NCCL and memory, and what NVLink changes."""

import collections
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gpu_routes import (
    COMMUNICATORS,
    CUDA_LOOPBACK,
    EMULATED_NCCL,
    emulated,
    on_routes,
    rank_main,
    require_emulation,
    run_on_gpus,
)
from torch import nn

import lightning_cgx
from support.hosts import run_on_hosts

pytestmark = pytest.mark.smoke
SWITCH = -1


def run_on_emulated_hosts(layout, function, *args, **options):
    require_emulation()
    return run_on_hosts(rank_main, layout, EMULATED_NCCL, "cgx", function, *args, backend=None, **options)


def calls_of_a_sum(device, numel=50_000, group=None, **settings):
    """Returns the launches, the calls of NCCL, and which of its collectives were among those."""
    tensor = torch.ones(numel).to(device)
    lightning_cgx.all_reduce(tensor[:1], group=group, **settings)  # connects
    emulated.take_notes()
    lightning_cgx.all_reduce(tensor, group=group, **settings)
    notes = collections.Counter(emulated.take_notes())
    assert tensor[-1].item() == pytest.approx(dist.get_world_size(), rel=0.5)
    calls = notes["nccl: collective"] + notes["nccl: transfers"]
    return notes["launch"], calls, notes["nccl: all-to-all"], notes["nccl: all-gather"]


def reduce_a_whole_bucket(rank, device, nvlink):
    emulated.set_gpu(1 + rank, [SWITCH] * nvlink, False)
    return calls_of_a_sum(device, (27 << 20) // 4), COMMUNICATORS


@pytest.mark.parametrize(
    ("layout", "nvlink", "counts", "communicators"),
    [
        ([3], False, (3, 2, 1, 1), [[0, 1, 2]]),
        ([2, 2], False, (4, 4, 2, 2), [[0, 1], [0, 2]]),
        ([2, 2], True, (4, 4, 2, 2), [[0, 1], [0, 2]]),
        ([3, 2], True, (4, 4, 0, 0), [[0, 1, 2, 3, 4]]),
    ],
    ids=str,
)
def test_a_bucket_takes_a_few_launches_and_calls(layout, nvlink, counts, communicators):
    results = run_on_emulated_hosts(layout, reduce_a_whole_bucket, nvlink)
    assert {each[0] for each in results} == {counts}
    assert results[0][1] == [(ranks, 4) for ranks in communicators]


class Matrices(nn.Module):
    def __init__(self, count, rows):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(rows, 64) for _ in range(count))

    def forward(self):
        return torch.cat([*self.weights]).sum()


def costs_of_steps(device, steps, count, rows):
    """Yields, for each step, what the driver and NCCL were asked for, torch's operators, and the passes."""
    model = nn.parallel.DistributedDataParallel(Matrices(count, rows).to(device))
    lightning_cgx.register_hook(model)
    for each in model.parameters():
        each.grad = torch.zeros_like(each)  # or the first step would copy each
    for _ in range(steps):
        emulated.take_notes(), emulated.take_operators(), emulated.take_traffic()
        model().backward()
        dist.barrier()
        passes = [each / (4 * count * rows * 64) for each in emulated.take_traffic()]
        yield collections.Counter(emulated.take_notes()), emulated.take_operators(), passes


def reduce_gradients(rank, device):
    *_, (notes, _, passes) = costs_of_steps(device, steps=4, count=3, rows=200)
    return notes["launch"], notes["scales"], passes


@pytest.mark.parametrize(("layout", "launches"), [([1, 1], 3), ([2, 2], 4)], ids=str)
def test_gradients_are_measured_once_read_once_more_and_written_once(layout, launches):
    """Measuring reads them twice, in three launches: see tests/codec/cuda_emulation_test.cpp."""
    assert run_on_emulated_hosts(layout, reduce_gradients) == [(launches, 1, [1, 1, 1])] * sum(layout)


def count_the_checks(rank, device):
    """What each of the first steps costs beyond the seventh. They probe the error and check for drift."""
    extras = []
    for count, rows in (2, 20), (24, 20), (2, 3000):
        steps = [
            len(operators) + 2 * notes["sketches"] + notes["samples"]
            for notes, operators, _ in costs_of_steps(device, 7, count, rows)
        ]
        extras.append([each - steps[-1] for each in steps])
    return extras


def test_the_checks_take_as_few_launches_for_many_or_large_parameters():
    few, many, large = run_on_emulated_hosts([1, 1], count_the_checks)[0]
    assert few == many == large and 0 < max(few) <= 30


# For each of three GPUs on the buses 1, 2 and 3, what its links lead to.
WIRINGS = {
    "a switch": ([[SWITCH] * 18] * 3, {}, True),
    "a chain": ([[3], [3], [1, 2]], {}, True),
    "no links": ([[], [], []], {}, False),
    "a bridged pair": ([[2], [1], []], {}, False),
    "links to another job's GPU": ([[9], [9], [9]], {}, False),
    "one GPU for all": ([[SWITCH]] * 3, {"bus": 1}, False),
    "MIG": ([[SWITCH]] * 3, {"partitioned": True}, False),
    "no peer-to-peer": ([[SWITCH]] * 3, {"env": {"NCCL_P2P_DISABLE": " 1"}}, False),
    "no level of it": ([[SWITCH]] * 3, {"env": {"NCCL_P2P_LEVEL": "0"}}, False),
    "none by NCCL's file": ([[SWITCH]] * 3, {"file": "NCCL_P2P_LEVEL=LOC"}, False),
    "its file overruled": (
        [[SWITCH]] * 3,
        {"file": "NCCL_P2P_DISABLE=1", "env": {"NCCL_P2P_DISABLE": "0"}},
        True,
    ),
    "told to compress": ([[SWITCH]] * 3, {"env": {"CGX_INTRA_COMPRESS": "1"}}, False),
    "told not to": ([[], [], []], {"env": {"CGX_INTRA_COMPRESS": "0"}}, True),
    "32 bits": ([[], [], []], {"settings": {"bits": 32}}, True),
}


def is_left_to_nccl(device, env=(), **settings):
    with mock.patch.dict(os.environ, env):
        return calls_of_a_sum(device, group=dist.new_group(), **settings) == (0, 1, 0, 0)


def try_wirings(rank, device, directory):
    by_nccl_alone, file = {}, directory / f"{rank}.conf"
    for name, (links, options, _) in WIRINGS.items():
        emulated.set_gpu(options.get("bus", 1 + rank), links[rank], options.get("partitioned", False))
        file.write_text(options.get("file", ""))
        variables = {"NCCL_CONF_FILE": str(file), **options.get("env", {})}
        by_nccl_alone[name] = is_left_to_nccl(device, variables, **options.get("settings", {}))
    return by_nccl_alone


def test_gpus_that_nvlink_joins_are_left_to_nccls_all_reduce(tmp_path):
    expected = {name: exact for name, (_, _, exact) in WIRINGS.items()}
    assert run_on_gpus(EMULATED_NCCL, try_wirings, tmp_path) == [expected] * 3


# For each of two hosts, the cluster and the clique of its GPU.
FABRICS = {
    "one rack": ([(7, 1), (7, 1)], {}, True),
    "two racks": ([(7, 1), (8, 1)], {}, False),
    "two cliques": ([(7, 1), (7, 2)], {}, False),
    "switches within each host": ([(0, 1), (0, 1)], {}, False),
    "turned off": ([(7, 1), (7, 1)], {"NCCL_MNNVL_ENABLE": "0"}, False),
    "told to compress": ([(7, 1), (7, 1)], {"CGX_INTRA_COMPRESS": "1"}, False),
}


def try_fabrics(rank, device):
    emulated.set_gpu(1, [SWITCH], False)
    by_nccl_alone = {}
    for name, (fabrics, variables, _) in FABRICS.items():
        emulated.set_fabric(*fabrics[rank])
        by_nccl_alone[name] = is_left_to_nccl(device, variables)
    return by_nccl_alone


def test_so_are_hosts_that_it_joins():
    expected = {name: exact for name, (_, _, exact) in FABRICS.items()}
    assert run_on_emulated_hosts([1, 1], try_fabrics) == [expected] * 2


def sum_on_both_devices(rank, device):
    emulated.set_gpu(1 + rank, [SWITCH], False)
    on_gpu = (on_cpu := torch.randn(50_000, generator=torch.Generator().manual_seed(rank))).to(device)
    for tensor in (on_cpu, on_gpu):
        lightning_cgx.all_reduce(tensor, group=dist.new_group())
    return torch.equal(on_gpu.cpu(), on_cpu)


def test_hosts_with_nvlink_sum_exactly_within_as_cpus_do():
    assert all(run_on_emulated_hosts([2, 2], sum_on_both_devices))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 40)
        self.weights = nn.ParameterList(torch.ones(64, 64) for _ in range(4))

    def forward(self):
        return self.table.weight[:7].sum() + sum((each * each).sum() for each in self.weights)


def watch_memory(rank, device):
    model = nn.parallel.DistributedDataParallel(Layers().to(device), bucket_cap_mb=0.01)
    lightning_cgx.all_reduce(torch.ones(1).to(device), bits=32)
    before = emulated.take_memory_usage()[0]
    lightning_cgx.register_hook(model)
    ours = emulated.take_memory_usage()[0] - before
    in_use = []
    for _ in range(53):  # the error is probed at the first step, and at the 51st
        model().backward()
        dist.barrier()
        in_use.append(emulated.take_memory_usage()[0])
    return ours, in_use


def test_memory_is_flat_from_the_second_step_and_within_its_bound():
    variables = {"CGX_FUSION_BUFFER_SIZE_MB": "16"}
    for ours, in_use in run_on_emulated_hosts([1, 1], watch_memory, env=variables):
        assert 8 << 20 < ours <= 16 << 20  # taken before the first step
        probe = 64 << 10  # its sketches are kept for one step
        assert max(in_use[1:]) - min(in_use[1:]) < probe
        assert in_use[12] == in_use[49] == in_use[52]  # between comparisons of the replicas


def watch_the_allocator(rank, device):
    model = nn.parallel.DistributedDataParallel(Matrices(40, 800).to(device), bucket_cap_mb=0.5)
    before = torch.cuda.memory_allocated(device)
    lightning_cgx.register_hook(model)
    ours, held = torch.cuda.memory_allocated(device) - before, []
    for _ in range(110):
        model().backward()
        dist.barrier()
        held.append((torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)))
    return ours, *(max(column) - column[0] for column in zip(*held[1:], strict=True))


@on_routes(CUDA_LOOPBACK)
def test_memory_is_flat_in_torchs_own_allocator(route):
    for ours, in_use, cached in run_on_gpus(route, watch_the_allocator):
        # A probe of the error keeps its sketches for a step, and torch reserves 2 MiB at a time for a stream.
        assert ours <= 64 << 20 and in_use < 1 << 20 and cached <= 8 << 20
