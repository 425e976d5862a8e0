"""Every collective gives on a GPU what it gives on the CPU, where tests/backend checks it."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from gpu_routes import (
    CUDA_2X2,
    CUDA_LOOPBACK,
    CUDA_NCCL,
    CUDA_SHARED,
    EMULATED_2X2,
    EMULATED_NCCL,
    EMULATED_SHARED,
    emulated,
    on_routes,
    rank_main,
    require_emulation,
    run_on_gpus,
)
from torch.distributed import ReduceOp

import lightning_cgx
from support.hosts import run_on_hosts
from support.mpirun import mpirun, require_mpi_transport

SMALL_SEGMENTS = {"CGX_FUSION_BUFFER_SIZE_MB": "1"}
REDUCTIONS = [
    *itertools.product(["SUM", "AVG", "MAX"], [torch.float32, torch.bfloat16, torch.int8, torch.int16]),
    *itertools.product(["PRODUCT", "MIN", "AVG"], [torch.float16, torch.int64]),
    *itertools.product(["BAND", "BOR", "BXOR", "SUM"], [torch.int32, torch.bool]),
    ("AVG", torch.float64),
]
MOVED = [torch.float32, torch.int16, torch.bool, torch.complex64, torch.float8_e4m3fn]
# The same collectives, under the names of newer and older torch.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def values(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(0, 3, (4 * dist.get_world_size(),), generator=generator).to(dtype).to(device)


def blanks(like):
    return [torch.zeros(like.shape, dtype=like.dtype).to(like.device) for _ in range(dist.get_world_size())]


def reductions(rank, device):
    for name, dtype in REDUCTIONS:
        op = getattr(ReduceOp, name)
        dist.all_reduce(tensor := values(device, dtype), op)
        yield f"all_reduce {name}", tensor
        dist.reduce(tensor := values(device, dtype), 0, op)
        if rank == 0:
            yield f"reduce {name}", tensor
        reduce_scatter_single(part := values(device, dtype)[:4], values(device, dtype), op)
        yield f"reduce_scatter_single {name}", part
        dist.reduce_scatter(part := values(device, dtype)[:4], list(values(device, dtype).split(4)), op)
        yield f"reduce_scatter {name}", part


def movements(rank, device):
    size, last = dist.get_world_size(), dist.get_world_size() - 1
    for dtype in MOVED:
        own = values(device, dtype)
        dist.broadcast(tensor := values(device, dtype), last)
        yield "broadcast", tensor
        dist.all_gather(outputs := blanks(own), own)
        yield from (("all_gather", each) for each in outputs)
        all_gather_single(whole := torch.zeros(size, len(own), dtype=dtype).to(device), own)
        yield "all_gather_single", whole
        dist.gather(own, outputs := blanks(own) if rank == last else None, last)
        yield from (("gather", each) for each in outputs or [])
        dist.scatter(part := blanks(own)[0][:4], list(own.split(4)) if rank == 0 else None, 0)
        yield "scatter", part
        dist.all_to_all_single(output := blanks(own)[0], own)
        yield "all_to_all_single", output
        dist.all_to_all(outputs := blanks(own[:4]), list(own.split(4)))
        yield from (("all_to_all", each) for each in outputs)
        if size == 1:
            continue
        # Every rank sends first, which NCCL survives only in a batch.
        ring = [dist.P2POp(dist.isend, own, (rank + 1) % size)]
        ring.append(dist.P2POp(dist.irecv, output := blanks(own)[0], (rank - 1) % size))
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        yield "batch_isend_irecv", output
        if rank < 2:
            dist.send(own, 1) if rank == 0 else dist.recv(own, 0)
            yield "recv", own


def odd_forms(rank, device):
    matrix = torch.full((4, 6), float(rank)).to(device)
    dist.all_reduce(matrix[:, ::2])
    dist.broadcast(matrix.t()[1], 0)
    yield "strided", matrix
    dist.all_reduce(torch.empty(0).to(device))
    dist.all_reduce(narrow := torch.tensor([100, -101], dtype=torch.int8).to(device), ReduceOp.AVG)
    yield "an average whose sum overflows", narrow
    dist.all_reduce(tensor := values(device, torch.complex64), ReduceOp.AVG)
    yield "complex", tensor
    with torch.inference_mode():
        dist.all_reduce(metric := torch.tensor(3 * rank).to(device), ReduceOp.AVG)
    yield "inference", metric
    if device.type != "emulated":
        dist.all_reduce(sparse := values(device).to_sparse())
        yield "sparse", sparse.to_dense()
    else:
        yield "sparse", None


def coalesced_forms(rank, device):
    inputs = [values(device), values(device) + 1]
    sums, parts = [each.clone() for each in inputs], [each[:4].clone() for each in inputs]
    wholes = [torch.cat(blanks(each)) for each in inputs]
    calls = [
        lambda i: dist.all_reduce(sums[i]),
        lambda i: reduce_scatter_single(parts[i], inputs[i], ReduceOp.AVG),
        lambda i: all_gather_single(wholes[i], inputs[i]),
    ]
    for call in calls:
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            call(0)
            call(1)
        manager.wait()
    by_rank = [list(pair) for pair in zip(blanks(inputs[0]), blanks(inputs[1]), strict=True)]
    dist.group.WORLD.allgather_coalesced(by_rank, inputs).wait()
    yield from (("coalesced", each) for each in [*sums, *parts, *wholes, *itertools.chain(*by_rank)])


def check_exact(rank, device):
    for calls in (reductions, movements, odd_forms, coalesced_forms):
        on_cpu, on_gpu = list(calls(rank, torch.device("cpu"))), list(calls(rank, device))
        for (call, expected), (_, actual) in zip(on_cpu, on_gpu, strict=True):
            if actual is None:
                continue
            assert (actual.device, actual.dtype) == (device, expected.dtype), call
            if expected.dtype.itemsize > 1:  # NCCL rounds an average in its own way
                torch.testing.assert_close(actual.cpu(), expected, msg=f"{call} of {expected.dtype}")
            else:
                assert actual.cpu().tolist() == expected.tolist(), (call, expected.dtype)


def check_compressed(rank, device):
    # A call's seed follows from its number in its group.
    cpu_group, gpu_group = dist.new_group(), dist.new_group()
    generator = torch.Generator().manual_seed(rank)
    cases = [
        (torch.float32, 1_500_001, {}),
        (torch.float16, 70_001, {"bits": 3, "codec": "minmax", "block_size": 100}),
        (torch.bfloat16, 70_001, {"bits": 8, "codec": "minmax", "block_size": 65536}),  # too uneven to pad
        (torch.float32, 5, {"bits": 8}),  # some ranks have no message
        (torch.float32, 0, {}),
    ]
    pending = []
    for (dtype, numel, settings), step in zip(cases, itertools.cycle([1, 2])):
        expected = torch.randn(numel * step, generator=generator).to(dtype)
        actual = expected.to(device)
        lightning_cgx.all_reduce(expected[::step], ReduceOp.AVG, cpu_group, **settings)
        work = lightning_cgx.all_reduce(actual[::step], ReduceOp.AVG, gpu_group, True, **settings)
        pending.append((work, actual, expected))
    for work, actual, expected in pending:
        work.wait()
        assert torch.equal(actual.cpu(), expected), (expected.dtype, expected.shape)


def check_subgroups(rank, device):
    size = dist.get_world_size()
    for members in (list(range(0, size, 2)), list(range(size // 2, size))):
        group = dist.new_group(members)
        if rank in members:
            dist.barrier(group)
            own = torch.tensor([rank]).to(device)
            all_gather_single(everyone := torch.zeros(len(members), dtype=torch.int64).to(device), own, group)
            dist.barrier(group, device_ids=[device.index])
            assert everyone.tolist() == members
    dist.barrier()  # rank 0 serves the store, which the others need until their communicators have started


def check_refusals(rank, device):
    with pytest.raises(ValueError, match="has a tensor on cpu"):
        all_gather_single(torch.zeros(dist.get_world_size()), torch.zeros(1).to(device))
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match=r"\.contiguous\(\)"):
            dist.isend(torch.zeros(4, 4).to(device).t(), (rank + 1) % dist.get_world_size())
        with pytest.raises(ValueError, match="needs a source"):
            dist.irecv(torch.zeros(1).to(device))
    with pytest.raises(ValueError, match="can only sum or average"):
        dist.group.WORLD.allreduce([values(device, torch.complex64)], ReduceOp.MAX).wait()


def check_everything(rank, device):
    for check in (check_exact, check_refusals, check_compressed, check_subgroups):
        check(rank, device)
    dist.destroy_process_group()
    if device.type == "emulated":
        return {
            note
            for note in emulated.take_notes()
            if not note.startswith(("wait", "the host", "launch", "nccl: all-"))
        }
    return None


@pytest.mark.smoke
@on_routes(EMULATED_NCCL, EMULATED_SHARED, CUDA_NCCL, CUDA_SHARED, CUDA_LOOPBACK)
def test_results_are_the_cpus(route):
    for notes in run_on_gpus(route, check_everything, env=SMALL_SEGMENTS, deadline=120):
        if not route.real:  # no other device was touched, and NCCL was shut down once it was idle
            assert notes == (
                {"nccl: collective", "nccl: transfers", "nccl: shutdown"} if route.nccl else set()
            )


@pytest.mark.parametrize("within_host", ["0", "1"], ids=["exact within", "packed within"])
@on_routes(EMULATED_2X2, CUDA_2X2)
def test_hosts_of_several_gpus(route, within_host):
    run_on_gpus(route, check_compressed, env={**SMALL_SEGMENTS, "CGX_INTRA_COMPRESS": within_host})


def test_uneven_hosts():
    require_emulation()
    variables = {**SMALL_SEGMENTS, "CGX_INTRA_COMPRESS": "1"}  # on the CPU it is not the default
    run_on_hosts(rank_main, [2, 1], EMULATED_NCCL, "cgx", check_compressed, backend=None, env=variables)


def use_both_backends(rank, device):
    dist.all_reduce(on_cpu := torch.ones(3))
    lightning_cgx.all_reduce(on_gpu := torch.ones(4096).to(device), codec="minmax")
    dist.barrier()
    dist.all_gather_object(names := [None] * dist.get_world_size(), rank)
    assert {*on_cpu.tolist(), *on_gpu.tolist(), len(set(names))} == {dist.get_world_size()}


@on_routes(EMULATED_NCCL, CUDA_NCCL, CUDA_SHARED)
def test_gloo_for_the_cpu_and_cgx_for_the_gpu(route):
    run_on_gpus(route, use_both_backends, backend="cpu:gloo,{gpu}:cgx")


def sum_without_compression(rank, device):
    lightning_cgx.all_reduce(tensor := torch.arange(999.0).to(device))
    assert tensor.tolist() == [3 * value for value in range(999)]
    assert "nccl: all-to-all" not in emulated.take_notes()


def test_one_host_without_compression_is_left_to_nccl():
    run_on_gpus(EMULATED_NCCL, sum_without_compression, env={"CGX_INTRA_COMPRESS": "0"})


def reduce_over_mpi(rank, device):
    check_compressed(rank, device)
    # The exact call goes over NCCL, and must still come second.
    tensor = torch.ones(4096).to(device)
    lightning_cgx.all_reduce(tensor, async_op=True, codec="minmax")
    dist.all_reduce(tensor, ReduceOp.PRODUCT)
    assert set(tensor.tolist()) == {4}
    assert "nccl: all-to-all" not in emulated.take_notes()
    dist.destroy_process_group()


@pytest.mark.slow
def test_mpi_carries_the_compressed_traffic():
    require_emulation()
    require_mpi_transport()
    variables = {**SMALL_SEGMENTS, "CGX_INNER_COMMUNICATOR_TYPE": "MPI", "PYTHONPATH": ":".join(sys.path)}
    script = (
        "import os, test_gpu_collectives as t\n"
        "os.environ.update(RANK=os.environ['OMPI_COMM_WORLD_RANK'], WORLD_SIZE='2')\n"
        "t.rank_main(int(os.environ['RANK']), t.EMULATED_NCCL, 'cgx', t.reduce_over_mpi)"
    )
    finished = mpirun(2, "-c", script, env=variables)
    assert finished.returncode == 0, finished.stderr
