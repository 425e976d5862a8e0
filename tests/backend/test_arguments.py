"""A rank finds the faults of its own arguments alone, and the ranks together find shapes that differ."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import lightning_cgx
from support.ranks import run_ranks

z = torch.zeros
pytestmark = [pytest.mark.smoke, pytest.mark.filterwarnings("ignore::FutureWarning")]


def pair(*shape, **options):
    return [z(*shape, **options), z(*shape, **options)]


def expanded(numel=4):
    return z(1).expand(numel)


def invalid_calls(world):
    """For rank 1 of two. `world` takes what the functions of torch.distributed would refuse themselves."""
    compressed, number = lightning_cgx.all_reduce, z(4, dtype=torch.complex64)
    return [
        (lambda: compressed(z(4).double()), "bits=32"),
        (lambda: compressed(z(4).to_sparse()), "bits=32"),
        (lambda: compressed(z(2, 2).to_sparse_csr(), bits=32), "dense"),
        (lambda: compressed(expanded()), "expand"),
        (lambda: compressed(z(4, device="meta")), "CPU and CUDA"),
        (lambda: compressed(z(4), codec="minmax", block_size=1 << 20), "at most 65536"),
        (lambda: compressed(z(4, dtype=torch.uint64), ReduceOp.AVG, bits=32), "no AVG for uint64"),
        (lambda: dist.all_reduce(z(4), ReduceOp.BXOR), "no BXOR for float32"),
        (lambda: dist.all_reduce(z(4, dtype=torch.uint64), ReduceOp.MAX), "no MAX for uint64"),
        (lambda: dist.all_reduce(z(4).to_sparse(), ReduceOp.MAX), "no MAX for sparse"),
        (lambda: dist.all_reduce(expanded(), ReduceOp.MAX), "expand"),
        (lambda: world.allreduce([z(4), z(5)]), r"float32\[4\] and float32\[5\]"),
        (lambda: world.allreduce([number], ReduceOp.MIN), "only sum or average"),
        (lambda: world.allgather([[number, number.conj()]], [number]), "resolve_conj"),
        (lambda: dist.all_reduce_coalesced(pair(4), ReduceOp.BOR), "no BOR"),
        (lambda: dist.reduce(z(4), 0, ReduceOp.BAND), "no BAND"),
        (lambda: dist.reduce(expanded(), 1), "expand"),
        (lambda: dist.broadcast(expanded(), 0), "expand"),
        (lambda: dist.broadcast(z(4), 2), "from 0 to 1, got 2"),
        (lambda: dist.all_gather(pair(4), z(5)), r"float32\[5\] and float32\[4\]"),
        (lambda: dist.all_gather(pair(2, 3), z(3, 2)), r"float32\[3, 2\] and float32\[2, 3\]"),
        (lambda: dist.all_gather([z(5), z(4)], z(4)), "one dtype and shape"),
        (lambda: dist.all_gather([z(4)], z(4)), "got 1 tensors in its list, but needs 2"),
        (lambda: dist.all_gather([z(4), expanded()], z(4)), "expand"),
        (lambda: dist.all_gather_into_tensor(z(9), z(4)), "2 times"),
        (lambda: dist.all_gather_into_tensor(expanded(8), z(4)), "expand"),
        (lambda: dist.all_gather_coalesced([[z(4)]], [z(4)]), "got 1 lists, but needs 2"),
        (lambda: dist.all_gather_coalesced([[z(4)], [z(3)]], [z(4)]), "one dtype and shape"),
        (lambda: dist.gather(z(4), [z(4)], 1), "needs 2"),
        (lambda: dist.gather(z(4), pair(5), 1), "one dtype and shape"),
        (lambda: world.gather([pair(4)], [z(4)]), "got 1 lists on this rank, but needs 0"),
        (lambda: dist.scatter(z(4), [z(4)] * 3, 1), "needs 2"),
        (lambda: dist.scatter(z(4), pair(5), 1), "one dtype and shape"),
        (lambda: world.scatter([z(4)], [pair(4)]), "needs 0"),
        (lambda: dist.reduce_scatter(z(4), [z(4)]), "needs 2"),
        (lambda: dist.reduce_scatter(z(5), pair(4)), "one dtype and shape"),
        (lambda: dist.reduce_scatter(z(4), pair(4), ReduceOp.BAND), "no BAND"),
        (lambda: dist.reduce_scatter_tensor(z(4), z(9)), "2 times"),
        (lambda: dist.reduce_scatter_tensor(z(4), z(8), ReduceOp.BAND), "no BAND"),
        (lambda: dist.all_to_all_single(z(4), z(6)), "sends itself 3 values, but expects 2"),
        (lambda: dist.all_to_all_single(expanded(), z(4)), "expand"),
        (lambda: dist.all_to_all(pair(4), [z(4), z(5)]), "sends itself 5 values, but expects 4"),
        (lambda: dist.all_to_all([z(4)], [z(4)]), "needs 2"),
        (lambda: world.send([z(4)], 1, 0), "other than the caller"),
        (lambda: world.recv([z(4)], 1, 0), "other than the caller"),
        (lambda: world.send(pair(4), 0, 0), "got 2 tensors, but needs 1"),
        (lambda: dist.irecv(expanded(), 0), "expand"),
    ]


def reduce_after(rank, mistakes):
    world = dist.group.WORLD
    results = []
    for call, message in invalid_calls(world):
        if mistakes and rank == 1:
            with pytest.raises(ValueError, match=message):
                call()
        lightning_cgx.all_reduce(tensor := torch.arange(300.0).sin() + rank)
        results.append(tensor.tolist())
    return results  # whose random signs follow from the number of calls before


def test_a_call_that_one_rank_refuses_changes_nothing():
    assert run_ranks(reduce_after, 2, True) == run_ranks(reduce_after, 2, False)


def use_unusual_tensors(rank):
    with torch.inference_mode():
        count, outputs = torch.tensor([4 * rank]), pair(2)
    dist.all_reduce(count, ReduceOp.AVG)
    dist.all_gather(outputs, torch.full((2,), float(rank)))
    assert (count.item(), outputs[1].tolist()) == (2, [1, 1])

    # A tensor that is only read may be expanded.
    dist.broadcast(tensor := torch.ones(1).expand(4) if rank == 0 else z(4), 0)
    dist.reduce(tensor, 1)
    assert tensor.tolist() == [1 + rank] * 4

    # No value changes its place in any of these.
    own = torch.arange(6.0).view(2, 3) + 6 * rank
    for shapes in ([(12,), (12,)], [(12,), (2, 2, 3)], [(4, 3), (2, 2, 3)]):
        dist.all_gather_into_tensor(whole := z(shapes[rank]), own)
        assert whole.flatten().tolist() == list(range(12))
    for shapes in ([(), (1,)], [(1, 6), (6,)], [(0,), (0, 3)]):
        dist.all_gather(outputs := pair(shapes[rank]), torch.ones(shapes[rank]))
        assert (outputs[1 - rank] == 1).all()
    dist.broadcast(tensor := own.clone() if rank == 0 else z(6), 0)
    dist.all_reduce(tensor)
    assert tensor.flatten().tolist() == list(range(0, 12, 2))


def test_unusual_tensors_that_are_valid():
    run_ranks(use_unusual_tensors, 2)


def gather_unlike_shapes(rank):
    for other in [(3, 2), (6,)]:
        own = z(other if rank else (2, 3))
        for gather, arguments in [
            (dist.all_gather, (pair(own.shape), own)),
            (dist.all_gather_into_tensor, (z(2, *own.shape), own)),
            (dist.all_gather_coalesced, ([[own.clone()], [own.clone()]], [own])),
            (dist.gather, (own, None if rank else pair(own.shape), 0)),
        ]:
            with pytest.raises(dist.DistBackendError, match="different calls") as caught:
                gather(*arguments, group=dist.new_group())
            assert "float32[2, 3]" in str(caught.value)
            assert f"float32{list(other)}" in str(caught.value)


def test_a_gather_never_returns_a_tensor_in_another_ranks_shape():
    run_ranks(gather_unlike_shapes, 2)
