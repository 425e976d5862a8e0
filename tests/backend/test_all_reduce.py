"""lightning_cgx.all_reduce."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import lightning_cgx
from support.ranks import run_ranks

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def noise(rank, numel):
    return torch.randn(numel, generator=torch.Generator().manual_seed(rank))


def exact_sum(numel, dtype=torch.float32):
    return sum(noise(rank, numel).to(dtype).double() for rank in range(dist.get_world_size()))


def error(actual, expected):
    return ((actual.double() - expected).square().sum() / expected.square().sum()).item()


def assert_same_on_all_ranks(tensor):
    bits = tensor.contiguous().view(-1).view(torch.uint8)
    dist.broadcast(first := bits.clone(), 0)
    assert torch.equal(bits, first)


def check_accuracy(rank):
    for codec, bits, dtype in itertools.product(["hadamard", "minmax"], [2, 4, 8], DTYPES):
        tensor = noise(rank, 100_003).to(dtype)
        lightning_cgx.all_reduce(tensor, bits=bits, codec=codec)
        # Each of the two roundings loses about 4^-bits, times a constant of the codec's.
        bound = {"hadamard": 7.5, "minmax": 14}[codec] * 4.0**-bits
        assert bound / 10 < error(tensor, exact_sum(100_003, dtype)) < bound, (codec, bits, dtype)
        assert_same_on_all_ranks(tensor)

    tensor = noise(rank, 3_000_001)
    lightning_cgx.all_reduce(tensor, ReduceOp.AVG)
    assert error(tensor, exact_sum(3_000_001) / dist.get_world_size()) < 0.021
    assert_same_on_all_ranks(tensor)

    tensor = noise(rank, 3_000_001)
    lightning_cgx.all_reduce(tensor, bits=32)
    assert torch.equal(tensor, sum(noise(each, 3_000_001) for each in range(dist.get_world_size())))


@pytest.mark.smoke
@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_all_ranks_get_the_same_bits_near_the_exact_sum(world_size):
    run_ranks(check_accuracy, world_size)


def check_extreme_values(rank):
    for codec in ["hadamard", "minmax"]:
        for scale in [1e-30, 1e-10, 1e10, 1e30]:
            lightning_cgx.all_reduce(tensor := noise(rank, 5000) * scale, codec=codec)
            assert error(tensor, exact_sum(5000) * scale) < 0.04

        for poison, dtype in itertools.product([math.inf, -math.inf, math.nan], DTYPES):
            tensor = noise(rank, 5000).to(dtype)
            if rank == 1:
                tensor[1234] = poison
            lightning_cgx.all_reduce(tensor, codec=codec)
            assert not tensor[1234].isfinite()

        tensor = noise(rank, 5000)
        tensor[1024:2048] = 0
        lightning_cgx.all_reduce(tensor, codec=codec)
        assert not tensor[1024:2048].any()

        large = (60000 - 100 * noise(rank, 5000).abs()).half()
        lightning_cgx.all_reduce(large, ReduceOp.AVG, codec=codec)
        assert large.isfinite().all()
        assert error(large, torch.full((5000,), 59920.0).double()) < 0.03


def test_extreme_values():
    run_ranks(check_extreme_values, 3)


def check_shapes(rank):
    lightning_cgx.all_reduce(torch.empty(0, 3))
    for numel in [1, 2, 3, 255, 257, 1023]:
        lightning_cgx.all_reduce(tensor := noise(rank, numel), bits=8)
        assert error(tensor, exact_sum(numel)) < 1e-3
        assert_same_on_all_ranks(tensor)

    matrix = torch.full((500, 4), 7.0)
    matrix[:, 1] = noise(rank, 500)
    lightning_cgx.all_reduce(matrix[:, 1], bits=8)
    assert error(matrix[:, 1], exact_sum(500)) < 1e-3
    assert (matrix[:, [0, 2, 3]] == 7).all()

    leaf = noise(rank, 500).requires_grad_()
    lightning_cgx.all_reduce(leaf, bits=8)
    assert error(leaf.detach(), exact_sum(500)) < 1e-3


def test_empty_tiny_and_strided_tensors():
    run_ranks(check_shapes, 4)


def check_futures(rank):
    tensor = torch.ones(2_000_000)
    calls = [lightning_cgx.all_reduce(tensor, async_op=True, codec="minmax") for _ in range(3)]
    total = calls[-1].get_future().then(lambda future: future.value()[0].double().sum().item())
    assert total.wait() == 8 * 2_000_000


def test_queued_calls_on_one_tensor_follow_each_other():
    run_ranks(check_futures, 2)


def check_refusals(rank):
    tensor = noise(rank, 1000)
    for arguments, kind, message in [
        ({"bits": 0}, ValueError, "got 0"),
        ({"bits": 16}, ValueError, "32.*got 16"),
        ({"bits": 4.0}, TypeError, "bits must be int, got 4.0"),
        ({"codec": "topk"}, ValueError, "hadamard.*minmax.*topk"),
        ({"block_size": 100}, ValueError, "power of two.*100"),
        ({"block_size": 1 << 20, "codec": "minmax"}, ValueError, "1048576"),
        ({"op": ReduceOp.MAX}, ValueError, "SUM or ReduceOp.AVG"),
        ({"group": dist.new_group(backend="gloo")}, ValueError, "cgx backend"),
    ]:
        if rank == 0:  # alone, so a call that reached the other rank would put the two out of step
            with pytest.raises(kind, match=message):
                lightning_cgx.all_reduce(tensor, **arguments)
    for other in [tensor.double(), tensor.long(), tensor.to_sparse()]:
        with pytest.raises(ValueError, match="bits=32"):
            lightning_cgx.all_reduce(other)
    assert torch.equal(tensor, noise(rank, 1000))
    lightning_cgx.all_reduce(counts := torch.tensor([rank, 5]), bits=32)
    assert counts.tolist() == [1, 10]


def test_bad_arguments_are_refused_before_any_communication():
    run_ranks(check_refusals, 2)


def reduce_alone(rank):
    lightning_cgx.all_reduce(tensor := noise(rank, 5000), ReduceOp.AVG, bits=1)
    assert torch.equal(tensor, noise(rank, 5000))


def test_one_process_changes_nothing():
    run_ranks(reduce_alone, 1)


def test_without_a_group_the_error_says_how_to_make_one():
    with pytest.raises(ValueError, match="init_process_group"):
        lightning_cgx.all_reduce(torch.ones(4))


def reduce_twice(rank):
    state = torch.get_rng_state()
    lightning_cgx.all_reduce(first := noise(rank, 1_500_000))
    lightning_cgx.all_reduce(second := noise(rank, 1_500_000))
    assert not torch.equal(first, second), "errors would add up, were they the same in every call"
    assert torch.equal(state, torch.get_rng_state())
    return torch.stack([first, second])


def test_a_rerun_gives_the_same_bits_whatever_the_scratch_memory():
    roomy = run_ranks(reduce_twice, 2)
    tight = run_ranks(reduce_twice, 2, env={"CGX_FUSION_BUFFER_SIZE_MB": "1"})
    assert torch.equal(roomy[0], tight[1])
