"""The packed format is frozen, is what docs/codecs.md says, and means the same on every vector path."""

import io
import itertools
import struct

import numpy as np
import pytest
import torch

from support.codec import DTYPES, GOLDEN, digest, normal, packed_in, quantize, varied_blocks

SLOPES = [2, 3.125, 3.125, 3.75, 4.5, 5.5, 6, 6]
OFFSETS = [-1, -0.25, 1.125, 7.375, 27, 85.75, 197.375, 395.75]


def mix(seed, value):
    state = (seed + 0x9E3779B97F4A7C15 * (value + 1)) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def read_codes(stream, count, bits):
    words = np.frombuffer(stream.read((count * bits + 31) // 32 * 4), np.uint8)
    return np.unpackbits(words, bitorder="little")[: count * bits].reshape(count, bits) @ 2 ** np.arange(bits)


def read_hadamard(stream, count, bits, seed):
    size = max(32, 1 << (count - 1).bit_length())
    (scale,) = np.frombuffer(stream.read(4), "<f4")
    negative, magnitude = np.divmod(read_codes(stream, size, bits), 2 ** (bits - 1))
    if scale == 0 or not np.isfinite(scale):
        return np.full(count, 0 if scale == 0 else np.nan)
    level = np.maximum(2 * magnitude + 1, SLOPES[bits - 1] * magnitude - OFFSETS[bits - 1])
    values = np.where(negative, -level, level).astype(np.float32)
    for round in [1, 0] if scale < 0 else [0]:
        for stride in 2 ** np.arange(size.bit_length() - 1):
            low, high = values.reshape(-1, 2, stride).swapaxes(0, 1)
            values = np.stack([low + high, low - high], axis=1).ravel()
        values = np.where(
            [mix(seed, 16 * round + i // 64) >> i % 64 & 1 for i in range(size)], -values, values
        )
    return values[:count] * abs(scale)


def read_minmax(stream, count, bits, seed):
    low, step = header = np.frombuffer(stream.read(8), "<f4")
    codes = read_codes(stream, count, bits).astype(np.float32)
    return low + codes * step if np.isfinite(header).all() else np.full(count, np.nan)


def decode_as_documented(packed, dtype):
    stream = io.BytesIO(packed.numpy().tobytes())
    magic, version, codec, bits, zeros, size, seed, numel = struct.unpack("<3sBBB6sIQQ", stream.read(32))
    assert (magic, version, zeros) == (b"CGX", 1, bytes(6))
    read_block = [read_hadamard, read_minmax][codec]
    blocks = [
        read_block(stream, min(size, numel - start), bits, mix(mix(seed, 0), start // size))
        for start in range(0, numel, size)
    ]
    assert not stream.read()
    limit = torch.finfo(dtype).max
    return torch.from_numpy(np.concatenate(blocks)).float().clamp(-limit, limit).to(dtype)


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_version_1_decodes_as_it_always_has(dtype):
    for golden in GOLDEN:
        decoded = torch.ops.cgx.dequantize(packed_in(golden), golden["numel"], dtype)
        assert digest(decoded) == golden[str(dtype)], golden


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_decoder_written_from_the_manual_gives_the_same_bits(dtype):
    for golden in GOLDEN:
        assert digest(decode_as_documented(packed_in(golden), dtype)) == golden[str(dtype)], golden


@pytest.mark.parametrize("path", torch.ops.cgx._vector_paths())
@pytest.mark.parametrize("codec", ["hadamard", "minmax"])
def test_every_vector_path_encodes_and_decodes_like_the_ops(codec, path):
    numel = 2000
    for dtype, bits in itertools.product(DTYPES, range(1, 9)):
        x = varied_blocks(numel, 128, dtype)
        packed = quantize(x, bits, codec, 128)
        blocks, decoded = torch.empty_like(packed[32:]), torch.empty_like(x)
        for source, destination in [(x, blocks), (blocks, decoded)]:
            torch.ops.cgx._combine([source], destination, [numel], [bits], 128, codec, dtype, path=path)
        assert torch.equal(blocks, packed[32:])
        assert digest(decoded) == digest(torch.ops.cgx.dequantize(packed, numel, dtype))


@pytest.mark.parametrize("codec", ["hadamard", "minmax"])
def test_flushing_denormals_changes_nothing(codec):
    x = normal(1000) * 1e-40
    packed = quantize(x, 4, codec)
    expected = torch.ops.cgx.dequantize(packed, 1000, x.dtype)
    torch.set_flush_denormal(True)
    try:
        repacked, decoded = quantize(x, 4, codec), torch.ops.cgx.dequantize(packed, 1000, x.dtype)
    finally:
        torch.set_flush_denormal(False)
    assert expected.any() and torch.equal(decoded, expected) and torch.equal(repacked, packed)
