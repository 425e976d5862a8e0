"""torch_cgx's variables, as they act on plain all-reduces."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist

import torch_cgx  # noqa: F401
from support.ranks import run_ranks

BITS = "CGX_COMPRESSION_QUANTIZATION_BITS"
BUCKET_SIZE = "CGX_COMPRESSION_BUCKET_SIZE"


def noise(rank, numel):
    return torch.randn(numel, generator=torch.Generator().manual_seed(rank))


def reduced(tensor, op=dist.ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor


def errors(rank, numel):
    return (reduced(noise(rank, numel)) - (noise(0, numel) + noise(1, numel))).abs()


def change_between_calls(rank):
    assert not errors(rank, 10_000).any()
    worst = []
    for bits, bucket_size in [(1, 2048), (2, 2048), (2, 16), (4, 512), (8, 512)]:
        os.environ.update({BITS: str(bits), BUCKET_SIZE: str(bucket_size)})
        worst.append(errors(rank, 10_000).square().mean())
        for dtype in (torch.float32, torch.float16):
            for numel in (1, 17, 1025, 100_000):
                assert reduced(torch.full((numel,), rank + 1.5, dtype=dtype)).eq(4).all()
    assert worst == sorted(worst, reverse=True)
    assert 0 < worst[-1] < 1e-3
    os.environ[BITS] = "32"
    assert not errors(rank, 10_000).any()


@pytest.mark.smoke
def test_bits_and_bucket_size_may_change_between_calls():
    run_ranks(change_between_calls, 2)


def leave_some_exact(rank):
    assert torch.equal(reduced(torch.arange(5000)), 2 * torch.arange(5000))
    assert torch.equal(reduced(noise(rank, 5000), dist.ReduceOp.MAX), noise(0, 5000).maximum(noise(1, 5000)))
    for minimal_size, first_compressed in [("", 16), ("3", 16), ("700", 700)]:
        os.environ["CGX_COMPRESSION_MINIMAL_SIZE"] = minimal_size
        assert not errors(rank, first_compressed - 1).any()
        assert errors(rank, first_compressed).any()

    assert errors(rank, 1100)[1024:].any()
    os.environ["CGX_COMPRESSION_SKIP_INCOMPLETE_BUCKETS"] = "1"
    whole, rest = errors(rank, 1100).split(1024)
    assert whole[512:].any()
    assert not rest.any()
    os.environ[BUCKET_SIZE] = "2048"
    assert not errors(rank, 1100).any()


def test_what_stays_exact():
    run_ranks(leave_some_exact, 2, env={BITS: "2"})


def init_alone():
    dist.init_process_group("cgx", store=dist.HashStore(), rank=0, world_size=1)


def refuse_malformed(rank):
    for name, values in {
        BITS: ["0", "9", "16", "four", "4.0"],
        BUCKET_SIZE: ["0", "-512", "1e3", "99999999999999999999"],
        "CGX_COMPRESSION_MINIMAL_SIZE": ["-1"],
        "CGX_COMPRESSION_SKIP_INCOMPLETE_BUCKETS": ["yes"],
        "CGX_FUSION_BUFFER_SIZE_MB": ["0", "64MB"],
        "CGX_INNER_COMMUNICATOR_TYPE": ["TCP"],
        "CGX_CROSS_COMMUNICATOR_TYPE": ["SHM"],
        "CGX_INTRA_BROADCAST": ["2"],
        "CGX_INTRA_COMPRESS": ["off"],
    }.items():
        for os.environ[name] in values:
            with pytest.raises(ValueError, match=f"{name} must be .*, got '{os.environ[name]}'"):
                init_alone()
        del os.environ[name]

    init_alone()
    os.environ[BITS] = "12"
    with pytest.raises(ValueError, match=BITS):
        dist.all_reduce(torch.ones(100))


def test_a_malformed_variable_is_refused_by_name():
    run_ranks(refuse_malformed, 1, backend=None)


def collect_warnings(rank):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        init_alone()
        dist.new_group()
    return [str(warning.message) for warning in caught if "CGX_" in str(warning.message)]


def test_a_variable_without_its_usual_effect_draws_one_warning():
    env = {"CGX_COMPRESION_QUANTISATION_BITS": "4", "CGX_CROSS_COMMUNICATOR_TYPE": "nccl", BUCKET_SIZE: "64"}
    [[misspelt, elsewhere]] = run_ranks(collect_warnings, 1, backend=None, env=env)
    assert misspelt.startswith("CGX_COMPRESION_QUANTISATION_BITS")
    assert f"Did you mean {BITS}?" in misspelt
    assert "CPU tensors use Gloo" in elsewhere


def test_a_variable_in_lower_case_draws_a_hint():
    [[hint]] = run_ranks(collect_warnings, 1, backend=None, env={BITS.lower(): "4"})
    assert hint.startswith(f"{BITS.lower()} is not a variable") and f"Did you mean {BITS}?" in hint
