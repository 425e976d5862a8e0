"""Compresses a tensor with the C++ library alone: no Lightning, no process group, no Python shim.

python examples/ops_only.py "$(python -c 'import lightning_cgx; print(lightning_cgx.library_path())')"
"""

import argparse

import torch

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("library", help="what lightning_cgx.library_path() returns")
torch.ops.load_library(parser.parse_args().library)

torch.manual_seed(0)
weights = torch.randn(1024, 1024)

for codec, block_size in [("hadamard", 256), ("minmax", 512)]:
    for bits in (2, 4, 8):
        packed = torch.ops.cgx.quantize(weights, bits, block_size, codec, seed=0)
        restored = torch.ops.cgx.dequantize(packed, weights.numel(), weights.dtype).view_as(weights)
        error = (restored - weights).square().sum() / weights.square().sum()
        ratio = weights.nbytes / packed.nbytes
        print(f"{codec:8} {bits} bits: {ratio:4.1f}x smaller, squared error {error:.2g}")
