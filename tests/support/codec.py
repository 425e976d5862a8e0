"""What the tests of the codecs share."""

import hashlib
import json
from pathlib import Path

import torch

import lightning_cgx  # noqa: F401 (loads the ops)

BLOCK_SIZES = {"hadamard": 256, "minmax": 512}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

# Messages of format version 1, and digests of what they decode to. These must never change.
GOLDEN = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "codec/golden_v1.jsonl").read_text().splitlines()
]


def quantize(x, bits=4, codec="hadamard", block_size=None, seed=0):
    return torch.ops.cgx.quantize(x, bits, block_size or BLOCK_SIZES[codec], codec, seed)


def round_trip(x, *settings, **named_settings):
    return torch.ops.cgx.dequantize(quantize(x, *settings, **named_settings), x.numel(), x.dtype).view(
        x.shape
    )


def squared_error(x, decoded):
    return ((decoded.double() - x.double()).square().sum() / x.double().square().sum()).item()


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def varied_blocks(numel, block_size, dtype=torch.float32):
    """Blocks that are dense, sparse, zero, non-finite, tiny and nearly too large, in turn."""
    x = normal(numel, seed=numel)
    for index, block in enumerate(x.split(block_size)):
        limits = torch.finfo(dtype)
        block *= [1, 0.01, 0, 1, limits.tiny, limits.max / 16, 1][index % 7]
        block[0] += [0, 10, 0, torch.inf, 0, 0, 0][index % 7]
    return x.to(dtype)


def digest(values):
    """Names a tensor's bits. All NaNs count as one."""
    unified = torch.where(values.isnan(), torch.inf, values).cpu()
    return hashlib.sha256(
        values.isnan().cpu().numpy().tobytes() + unified.view(torch.uint8).numpy().tobytes()
    ).hexdigest()[:16]


def packed_in(golden):
    return torch.frombuffer(bytearray.fromhex(golden["packed"]), dtype=torch.uint8)
