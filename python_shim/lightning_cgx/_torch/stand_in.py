"""Takes a rank that has no batch through the collectives of the others' forward and backward passes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_cgx._torch import ddp
from lightning_cgx._torch.patches import Patches


class _NoGradients(torch.autograd.Function):
    """A loss that reaches every parameter, as DDP demands, and gives none a gradient."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, are_sparse: list[bool], *parameters: Any) -> torch.Tensor:
        pairs = zip(parameters, are_sparse, strict=True)
        ctx.gradients = [_no_rows(each) if is_sparse else None for each, is_sparse in pairs]
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Any, ...]:
        return None, None, *ctx.gradients


def _no_rows(table: torch.Tensor) -> torch.Tensor:
    rows = torch.empty(1, 0, dtype=torch.long, device=table.device)
    return torch.sparse_coo_tensor(rows, table[:0].clone(), table.shape, check_invariants=False)


def empty_loss(model: DistributedDataParallel, value: torch.Tensor | None) -> torch.Tensor:
    """Returns a loss to use after a forward pass that has made none with a graph."""
    parameters, are_sparse = ddp.reduced_parameters(model)
    value = torch.zeros((), device=model.device) if value is None else value.to(model.device, torch.float)
    return ddp.replace_output(model, _NoGradients.apply(value, are_sparse, *parameters))


def skip_forward(model: DistributedDataParallel) -> None:
    """Does DDP's own part of a forward pass."""
    with Patches() as patches:
        patches.wrap(model.module, "forward", lambda *_: None)
        model(None)


def needs_replay(model: DistributedDataParallel) -> bool:
    """Whether only the model's true passes make the collectives that the other ranks expect."""
    return ddp.follows_the_graph(model) or bool(_synced_norms(model))


@contextlib.contextmanager
def replaying(model: DistributedDataParallel) -> Iterator[None]:
    """Keeps a stand-in out of the statistics that SyncBatchNorm takes over all ranks."""
    with Patches() as patches:
        for norm in _synced_norms(model):
            patches.wrap(norm, "forward", functools.partial(_count_nothing, norm))
        yield


def _count_nothing(norm: torch.nn.Module, forward: Callable[..., Any], values: torch.Tensor) -> torch.Tensor:
    return values + forward(values[:0]).sum() if norm.training else forward(values)


def _synced_norms(model: DistributedDataParallel) -> list[torch.nn.Module]:
    return [each for each in model.modules() if isinstance(each, torch.nn.SyncBatchNorm)]
