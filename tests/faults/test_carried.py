"""A small all-reduce or broadcast travels with its agreement, and gives what the same call gives without."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist

import lightning_cgx

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int16, torch.int64]
VIEWS = [lambda table: table, torch.t, lambda table: table[1:, ::2], lambda table: table[:0], torch._neg_view]


def compare_with_uncarried(rank):
    os.environ["CGX_CHECK_AGREEMENT"] = "0"
    uncarried = dist.new_group()
    calls = [
        lambda tensor, group, op=op: dist.all_reduce(tensor, getattr(dist.ReduceOp, op), group)
        for op in ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]
    ]
    calls += [lambda tensor, group, root=root: dist.broadcast(tensor, root, group) for root in range(4)]
    generator = torch.Generator().manual_seed(rank)
    for call, (dtype, view) in itertools.product(calls, zip(DTYPES, itertools.cycle(VIEWS))):
        ours = torch.randint(0, 4, (3, 4), generator=generator).to(dtype)
        theirs = ours.clone()
        call(view(ours), None)
        call(view(theirs), uncarried)
        assert ours.tolist() == theirs.tolist()


def chain_calls_on_overlapping_memory(rank):
    """Nothing is waited for, and the large calls are too large to be carried."""
    values = torch.full((1 << 17,), float(rank))
    dist.all_reduce(values, async_op=True)
    dist.all_reduce(values[:4], async_op=True)
    dist.broadcast(values[2:6], 3, async_op=True)
    lightning_cgx.all_reduce(values[3:5], bits=32, async_op=True)
    lightning_cgx.all_reduce(values, bits=32, async_op=True).wait()
    assert values[:7].tolist() == [96, 96, 96, 384, 96, 24, 24]


def check_carried_calls(rank):
    compare_with_uncarried(rank)
    chain_calls_on_overlapping_memory(rank)
    torch.set_flush_denormal(rank == 1)
    noise = torch.randn(100, generator=torch.Generator().manual_seed(rank))
    tiny = torch.ones(1, dtype=torch.int32).view(torch.float32)
    dist.all_reduce(tensor := torch.cat([noise, tiny]))
    return tensor.view(torch.int32).tolist()


@pytest.mark.smoke
def test_carried_calls(start):
    first, *others = start(check_carried_calls, [2, 1, 1]).values()
    assert others == [first] * 3 and first[-1] == 4
