"""GPT-2's architecture at any size, with its head tied to its embedding. It needs nothing but torch."""

import dataclasses

import torch
from torch import nn
from torch.nn import functional

HEAD_WIDTH = 64


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    vocabulary: int
    length: int


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.to_heads(hidden).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.from_heads(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Gpt(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.length, shape.width)
        self.blocks = nn.Sequential(
            *(Block(shape.width) for _ in range(shape.layers)), nn.LayerNorm(shape.width)
        )
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the loss. A row has one token more than the shape's length."""
        with torch.autocast(rows.device.type, torch.bfloat16, enabled=has_bfloat16(rows.device)):
            hidden = self.blocks(self.tokens(rows[:, :-1]) + self.positions.weight)
            logits = functional.linear(hidden, self.tokens.weight)
            return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def count_parameters(shape: Shape) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Gpt(shape).parameters())
