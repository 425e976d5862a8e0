"""The names of the original torch_cgx, for scripts written for it. Importing this registers the backend.

A layer is addressed as DDP shows it to a hook: by ``bucket.index()``, and its place in
``bucket.parameters()``. ``cgx_utils.cgx_hook`` honours what is set here, which must be the same on all ranks.
"""

import torch as _torch

from lightning_cgx._backend.arguments import check_type as _check_type

__all__ = ["register_layer", "set_quantization_bits", "set_quantization_bucket_size"]


def register_layer(bucket_index: int, layer_index: int, numel: int, bits: int, bucket_size: int) -> None:
    """Sets a layer's bits and how many of its values share a scale, provided that it has ``numel`` values."""
    _set_layer(bucket_index, layer_index, numel=numel, bits=bits, bucket_size=bucket_size)


def set_quantization_bits(bucket_index: int, layer_index: int, bits: int) -> None:
    """Sets a layer's bits: 1 to 8, or 32 for exact."""
    _set_layer(bucket_index, layer_index, bits=bits)


def set_quantization_bucket_size(bucket_index: int, layer_index: int, size: int) -> None:
    """Sets how many of a layer's values share a scale."""
    _set_layer(bucket_index, layer_index, bucket_size=size)


def _set_layer(bucket_index: int, layer_index: int, **given: int) -> None:
    for name, value in {"bucket_index": bucket_index, "layer_index": layer_index, **given}.items():
        _check_type(name, value, int)
    settings = map(given.get, ("numel", "bits", "bucket_size"))
    _torch.ops.cgx._set_torch_cgx_layer(bucket_index, layer_index, *settings)
