"""Every exact collective, against results worked out locally."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import lightning_cgx
from support.ranks import run_ranks

WORLD = 3
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
OTHERS = [torch.bool, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.uint16, torch.uint32]
FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
# The same collectives, under the names of newer and older torch.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def values(rank, dtype, numel=12):
    """Small integers, on which every dtype's arithmetic is exact."""
    return torch.randint(0, 5, (numel,), generator=torch.Generator().manual_seed(rank)).to(dtype)


def reduced(op, dtype):
    everyones = [values(rank, dtype) for rank in range(WORLD)]
    if op != "AVG":
        return functools.reduce(FOLDS[op], everyones)
    return torch.div(sum(everyones), WORLD, rounding_mode="trunc" if dtype in INTEGERS else None)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.tolist() == expected.tolist()


def check_reductions(rank):
    cases = [
        *itertools.product(["SUM", "AVG", "PRODUCT", "MIN", "MAX"], FLOATS + INTEGERS),
        *itertools.product(["BAND", "BOR", "BXOR", "MIN", "MAX", "SUM"], [*INTEGERS, torch.bool]),
        ("SUM", torch.complex64),
    ]
    for name, dtype in cases:
        op, expected = getattr(ReduceOp, name), reduced(name, dtype)
        tensor = values(rank, dtype)
        dist.all_reduce(tensor, op)
        assert_same(tensor, expected)
        if dtype.is_complex:
            continue

        tensor = values(rank, dtype)
        dist.reduce(tensor, 1, op)
        if rank == 1:
            assert_same(tensor, expected)

        part = torch.empty(4, dtype=dtype)
        reduce_scatter_single(part, values(rank, dtype), op)
        assert_same(part, expected.chunk(WORLD)[rank])

        part = torch.empty(4, dtype=dtype)
        dist.reduce_scatter(part, list(values(rank, dtype).chunk(WORLD)), op)
        assert_same(part, expected.chunk(WORLD)[rank])


def check_movements(rank):
    for dtype in FLOATS + INTEGERS + OTHERS:
        everyones = [values(each, dtype) for each in range(WORLD)]
        own, whole = everyones[rank], torch.cat(everyones)

        def blanks(numel=12, dtype=dtype):
            return [torch.zeros(numel, dtype=dtype) for _ in range(WORLD)]

        tensor = own.clone()
        dist.broadcast(tensor, 2)
        assert_same(tensor, everyones[2])

        dist.all_gather(outputs := blanks(), own)
        assert_same(torch.cat(outputs), whole)

        all_gather_single(output := torch.zeros(WORLD, 12, dtype=dtype), own)
        assert_same(output.view(-1), whole)

        dist.gather(own, outputs := blanks() if rank == 1 else None, 1)
        if rank == 1:
            assert_same(torch.cat(outputs), whole)

        dist.scatter(output := blanks()[0], everyones if rank == 2 else None, 2)
        assert_same(output, own)

        column = torch.cat([each.chunk(WORLD)[rank] for each in everyones])
        dist.all_to_all_single(output := blanks()[0], own)
        assert_same(output, column)

        dist.all_to_all(outputs := blanks(4), list(own.chunk(WORLD)))
        assert_same(torch.cat(outputs), column)

        sending = dist.isend(own, (rank + 1) % WORLD)
        dist.recv(output := blanks()[0], (rank - 1) % WORLD)
        sending.wait()
        assert_same(output, everyones[rank - 1])


def check_odd_tensors(rank):
    matrix = torch.full((4, 6), float(rank))
    dist.all_reduce(matrix[:, ::2])
    assert matrix[0].tolist() == [3, rank] * 3

    dist.broadcast(matrix.t()[1], 2)
    assert matrix[:, 1].tolist() == [2] * 4

    dist.all_reduce(torch.empty(0))
    dist.all_reduce(scalar := torch.tensor(rank + 1), ReduceOp.AVG)
    assert scalar.item() == 2

    dist.all_reduce(narrow := torch.tensor([100, -101], dtype=torch.int8), ReduceOp.AVG)
    assert narrow.tolist() == [100, -101]

    sparse = torch.eye(WORLD)[rank].to_sparse()
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [1] * WORLD

    outputs = [torch.empty(sender + rank) for sender in range(WORLD)]
    dist.all_to_all(outputs, [torch.full((rank + receiver,), float(rank)) for receiver in range(WORLD)])
    assert [each.tolist() for each in outputs] == [[sender] * (sender + rank) for sender in range(WORLD)]

    with torch.inference_mode():
        dist.all_reduce(metric := torch.tensor([3.0 * rank]), ReduceOp.AVG)
    assert metric.item() == 3


def check_coalesced(rank):
    first, second = values(rank, torch.float32), values(rank, torch.float32)
    with dist._coalescing_manager():
        dist.all_reduce(first)
        dist.all_reduce(second)
    assert_same(first, reduced("SUM", torch.float32))
    assert_same(second, first)

    inputs = [values(rank, torch.float32), values(rank, torch.int64)]
    for dtype, whole in zip(
        (torch.float32, torch.int64),
        functional.all_gather_into_tensor_coalesced(inputs, dist.group.WORLD),
        strict=True,
    ):
        assert_same(whole + 0, torch.cat([values(each, dtype) for each in range(WORLD)]))

    for part in functional.reduce_scatter_tensor_coalesced([first, second], "avg", [0, 0], dist.group.WORLD):
        assert_same(part + 0, first.chunk(WORLD)[rank])

    total = functional.all_reduce(values(rank, torch.float32), "sum", dist.group.WORLD)
    assert_same(total + 0, first)


def check_objects_beside_compressed_calls(rank):
    gradients = [torch.ones(300_000) for _ in range(6)]
    pending = [lightning_cgx.all_reduce(each, async_op=True, codec="minmax") for each in gradients]
    objects = [{"log_dir": "logs/" * 999} if rank == 0 else None]
    dist.broadcast_object_list(objects)
    assert objects == [{"log_dir": "logs/" * 999}]
    dist.all_gather_object(objects := [None] * WORLD, "x" * rank)
    assert objects == ["", "x", "xx"]
    dist.barrier()
    assert all(work.is_completed() for work in pending)
    assert all((each == WORLD).all() for each in gradients)
    dist.monitored_barrier() if torch.__version__ >= "2.14" else dist.barrier()


CHECKS = [
    check_reductions,
    check_movements,
    check_odd_tensors,
    check_coalesced,
    check_objects_beside_compressed_calls,
]


@pytest.mark.smoke
@pytest.mark.parametrize("check", CHECKS)
def test_results(check):
    run_ranks(check, WORLD)


def check_in_debug_mode(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.init_process_group("cgx")
    check_objects_beside_compressed_calls(rank)
    dist.all_reduce(tensor := values(rank, torch.int32), ReduceOp.AVG)
    assert_same(tensor, reduced("AVG", torch.int32))


def test_torchs_debug_mode_keeps_compression():
    run_ranks(check_in_debug_mode, WORLD, backend=None)


def refuse_and_go_on(rank):
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)BAND"):
        dist.all_reduce(torch.ones(4), ReduceOp.BAND)
    with pytest.raises(ValueError, match=r"3 times float32\[4\], got float32\[10\]"):
        dist.group.WORLD._allgather_base(torch.empty(10), torch.ones(4))
    with pytest.raises(ValueError, match="keeps the tags"):
        dist.isend(torch.ones(1), (rank + 1) % WORLD, tag=0x7C670001)
    check_odd_tensors(rank)


def test_a_refused_call_leaves_the_group_usable():
    run_ranks(refuse_and_go_on, WORLD)
