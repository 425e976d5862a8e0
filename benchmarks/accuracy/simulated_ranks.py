"""Several ranks in one process, at little more than the cost of one. The codec is the library's own."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import lightning_cgx  # noqa: F401 (registers the ops)

BLOCK = 256
LAYER_MIN_SIZE = 1024


class SideBySide(nn.Module):
    """A copy of a layer for each rank. Its input is the ranks' batches, end to end."""

    def __init__(self, layer: nn.Module, ranks: int) -> None:
        super().__init__()
        self.kind, self.ranks = type(layer), ranks
        for name in "weight", "bias":
            own = getattr(layer, name, None)
            self.register_parameter(name, own if own is None else nn.Parameter(torch.stack([own] * ranks)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.kind is nn.Embedding:
            first_rows = torch.arange(self.ranks)[:, None] * self.weight.size(1)
            return F.embedding((x.reshape(self.ranks, -1) + first_rows).view_as(x), self.weight.flatten(0, 1))
        rows = x.reshape(self.ranks, -1, x.size(-1))
        if self.kind is nn.LayerNorm:
            rows = torch.addcmul(
                self.bias[:, None], F.layer_norm(rows, rows.shape[-1:]), self.weight[:, None]
            )
        elif self.bias is None:
            rows = rows @ self.weight.mT
        else:
            rows = torch.baddbmm(self.bias[:, None], rows, self.weight.mT)
        return rows.view(*x.shape[:-1], -1)


def side_by_side(model: nn.Module, ranks: int) -> nn.Module:
    """Returns a copy in which every parameter has a first dimension for the ranks."""
    model = copy.deepcopy(model)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear | nn.LayerNorm | nn.Embedding):
                setattr(module, name, SideBySide(child, ranks))
    return model


def scales_of(matrices: torch.Tensor) -> torch.Tensor:
    """Returns the scale of each value, as ops/codec/scales.h has the ranks agree on it."""

    def rounded(scale: torch.Tensor) -> torch.Tensor:
        return scale.log2().mul_(2).floor_().div_(2).exp2_()

    sizes = matrices.abs()
    rows = rounded(sizes.mean(2, keepdim=True))
    relative = (rows.reciprocal().nan_to_num_(posinf=0).mT) @ sizes
    norms = sizes.square_().sum(1, keepdim=True) / rows.square().sum(1, keepdim=True)
    least = norms.sqrt_().nan_to_num_(0) * (rows > 0).sum(1, keepdim=True) / 2
    return rows.amax(0) * rounded(torch.maximum(relative, least) / 256).amax(0)


def is_exact(parameter: torch.Tensor) -> bool:
    return parameter.dim() < 2 or parameter.numel() < LAYER_MIN_SIZE


def through_codec(values: torch.Tensor, bits: int, seed: int) -> torch.Tensor:
    packed = torch.ops.cgx.quantize(values, bits, BLOCK, "hadamard", seed)
    return torch.ops.cgx.dequantize(packed, values.numel(), values.dtype).view_as(values)


def average(values: torch.Tensor, bits: int, seed: int) -> torch.Tensor:
    """Returns what the all-reduce makes of one parameter's values, with each rank on a host of its own."""
    if bits == 32 or is_exact(values[0]):
        return values.mean(0)
    ranks, scales = len(values), scales_of(values)
    scaled = (values / scales).nan_to_num_(0).view(ranks, ranks, -1)  # by sender and owner
    received = through_codec(scaled, bits, 2 * seed)
    received.diagonal().copy_(scaled.diagonal())  # an owner's own part does not travel
    return through_codec(received.mean(0), bits, 2 * seed + 1).view_as(scales) * scales


def fewer_bytes(model: nn.Module, bits: float) -> float:
    """Counts the codes, their blocks' headers, the scales and the exact parameters."""
    raw = packed = 0.0
    for each in model.parameters():
        raw += each.nbytes
        packed += each.nbytes if is_exact(each) else each.numel() * (bits / 8 + 4 / BLOCK) + sum(each.shape)
    return raw / packed
