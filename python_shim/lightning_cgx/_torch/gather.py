"""Gathers tensors with different numbers of rows, and sends each row's gradient back to its rank."""

from typing import Protocol

import torch
import torch.distributed as dist


class _Context(Protocol):
    rows: list[int]
    group: dist.ProcessGroup
    shape: torch.Size


class Gather(torch.autograd.Function):
    """`rows` has how many each rank adds. One that adds none has a stand-in, which has no gradient."""

    @staticmethod
    def forward(ctx: _Context, own: torch.Tensor, rows: list[int], group: dist.ProcessGroup) -> torch.Tensor:
        ctx.rows, ctx.group, ctx.shape = rows, group, own.shape
        count = rows[group.rank()]
        padded = own.new_zeros(max(rows), *own.shape[1:])
        padded[:count] = own[:count]
        parts = [torch.empty_like(padded) for _ in rows]
        dist.all_gather(parts, padded, group)
        return torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)])

    @staticmethod
    def backward(ctx: _Context, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        rank = ctx.group.rank()
        is_stand_in = ctx.rows[rank] < ctx.shape[0]
        total = torch.zeros_like(gradients[0]) if is_stand_in else gradients[0].clone()
        dist.all_reduce(total := total.contiguous(), group=ctx.group)
        return total.new_zeros(ctx.shape) if is_stand_in else total.split(ctx.rows)[rank], None, None
