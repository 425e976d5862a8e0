"""How far decoded values are from the originals."""

import pytest
import torch

from support.codec import BLOCK_SIZES, DTYPES, normal, quantize, round_trip, squared_error

# The least squared error of any levels for a Gaussian (Max 1960), for 1 to 8 bits.
LLOYD_MAX = [0.3634, 0.1175, 0.03454, 0.009497, 0.002499, 0.000634, 0.000160, 0.0000412]
NUMEL = 1 << 18

DISTRIBUTIONS = {
    "gaussian": lambda: normal(NUMEL),
    "student": lambda: normal(NUMEL) / normal(3, NUMEL, seed=1).square().mean(0).sqrt(),
    "log-normal": lambda: (2 * normal(NUMEL)).exp(),
    "sparse": lambda: normal(NUMEL) * (normal(NUMEL, seed=1) > 2.3),
    "constant": lambda: torch.ones(NUMEL),
}

each_codec = pytest.mark.parametrize("codec", BLOCK_SIZES)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.mark.smoke
@each_dtype
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_default_takes_4_13_bits_and_loses_at_most_0_012(distribution, dtype):
    x = DISTRIBUTIONS[distribution]().to(dtype)
    assert quantize(x).numel() * 8 / NUMEL <= 4.13
    assert squared_error(x, round_trip(x)) <= 0.012


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("distribution", ["gaussian", "student"])
def test_hadamard_is_near_the_best_levels(distribution, bits):
    x = DISTRIBUTIONS[distribution]()
    unbiased_best = LLOYD_MAX[bits - 1] / (1 - LLOYD_MAX[bits - 1])
    assert squared_error(x, round_trip(x, bits)) <= unbiased_best * (1.05 if bits <= 4 else 1.35)


@pytest.mark.parametrize("block_size", [32, 64, 128, 512, 1024])
def test_hadamard_is_as_accurate_at_any_block_size(block_size):
    x = normal(NUMEL + 5)
    assert squared_error(x, round_trip(x, block_size=block_size)) <= 0.0102


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("block_size", [1, 7, 512, 3000])
def test_minmax_is_within_half_a_step(block_size, bits):
    x = normal(9, block_size)
    step = (x.amax(1, keepdim=True) - x.amin(1, keepdim=True)) / (2**bits - 1)
    assert ((round_trip(x, bits, "minmax", block_size) - x).abs() <= step * 0.5001).all()


def block_starting(*values):
    return torch.tensor(values + (0.0,) * (256 - len(values)))


BLOCKS = {
    "dense": normal(256),
    "offset": normal(256) + 3,
    "one value": block_starting(1.0),
    "two values": block_starting(1.0, 0.1),
    "four equal": block_starting(*[1.0] * 4),
    "sixteen values": block_starting(*normal(16).tolist()),
    "outlier": block_starting(100.0) + normal(256),
}


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("block", BLOCKS)
def test_hadamard_is_unbiased(block, bits):
    # The mean of n unbiased, independent results has 1/n of their squared error.
    x = BLOCKS[block].repeat(64, 1)
    decoded = torch.stack([round_trip(x, bits, seed=seed) for seed in range(64)]).view(-1, 256)
    error_of_one = squared_error(x[0].expand_as(decoded), decoded)
    assert squared_error(x[0], decoded.double().mean(0)) <= 1.6 * error_of_one / len(decoded)


def test_the_worst_known_block_keeps_its_documented_bias():
    x = (block_starting(*[1.0] * 9) + 0.02 * normal(256)).repeat(8192, 1)
    assert squared_error(x[0], round_trip(x).double().mean(0)) <= 2e-4


@each_codec
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_error_is_the_same_from_1e_minus_30_to_1e30(codec, dtype):
    x = normal(4099)
    expected = squared_error(x, round_trip(x, 4, codec))
    for exponent in range(-30, 31):
        scaled = (x * 10.0**exponent).to(dtype)
        assert squared_error(scaled, round_trip(scaled, 4, codec)) == pytest.approx(expected, rel=0.05), (
            exponent
        )


@each_codec
@each_dtype
def test_values_near_the_largest_stay_finite(codec, dtype):
    x = (torch.finfo(dtype).max * (1 - 0.1 * normal(1000).abs().clamp(max=1))).to(dtype)
    for bits in range(1, 9):
        assert round_trip(x, bits, codec).isfinite().all()
    assert squared_error(x, round_trip(x, 4, codec)) <= 0.012


@each_codec
@each_dtype
def test_a_block_of_zeros_stays_zero(codec, dtype):
    x = normal(3, BLOCK_SIZES[codec]).to(dtype)
    x[1] = 0
    for bits in range(1, 9):
        assert not round_trip(x, bits, codec)[1].any()


@each_codec
@each_dtype
@pytest.mark.parametrize("fault", [torch.inf, -torch.inf, torch.nan])
def test_a_non_finite_value_spoils_its_block_and_no_other(codec, dtype, fault):
    size = BLOCK_SIZES[codec]
    numel = 3 * size + 5
    for bits, place in enumerate([0, 1, size - 1, size, size + 77, 3 * size - 1, 3 * size, numel - 1], 1):
        x = normal(numel).to(dtype)
        x[place] = fault
        assert torch.equal(round_trip(x, bits, codec).isnan(), torch.arange(numel) // size == place // size)
