"""Takes a rank that has no batch through the collectives of the others' passes, and leaves no trace of it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_cgx._torch import ddp
from lightning_cgx._torch.patches import Patches


class _Context(Protocol):
    gradients: list[torch.Tensor | None]


class _NoGradients(torch.autograd.Function):
    """A loss that reaches every parameter, as DDP demands, and gives none a gradient."""

    @staticmethod
    def forward(
        ctx: _Context, value: torch.Tensor, are_sparse: list[bool], *parameters: torch.Tensor
    ) -> torch.Tensor:
        pairs = zip(parameters, are_sparse, strict=True)
        ctx.gradients = [_no_rows(each) if is_sparse else None for each, is_sparse in pairs]
        return value.clone()

    @staticmethod
    def backward(ctx: _Context, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.gradients


def _no_rows(table: torch.Tensor) -> torch.Tensor:
    rows = torch.empty(1, 0, dtype=torch.long, device=table.device)
    return torch.sparse_coo_tensor(rows, table[:0].clone(), table.shape, check_invariants=False)


def empty_loss(model: DistributedDataParallel, value: torch.Tensor | None) -> torch.Tensor:
    """Returns a loss to use after a forward pass whose own reaches no parameter."""
    parameters, are_sparse = ddp.reduced_parameters(model)
    value = (
        torch.zeros((), device=model.device)
        if value is None
        else value.detach().to(model.device, torch.float)
    )
    return ddp.replace_output(model, _NoGradients.apply(value, are_sparse, *parameters))


def reaches_parameters(loss: torch.Tensor) -> bool:
    """A loss does not if it has no graph, or is made of fresh numbers, as a zero that requires a gradient."""
    nodes, seen = [loss.grad_fn], set()
    for node in nodes:  # which grows
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) or (isinstance(leaf, torch.Tensor) and leaf.dim()):
            return True
        # Such a function may run a backward pass of its own, as reentrant checkpointing does.
        if isinstance(node, torch.autograd.function.BackwardCFunction) and "DDPSink" not in node.name():
            return True
        for child, _ in node.next_functions:
            nodes.append(child)
    return isinstance(loss, nn.Parameter)


def skip_forward(model: DistributedDataParallel) -> None:
    """Does DDP's own part of a forward pass."""
    with Patches() as patches:
        patches.wrap(model.module, "forward", lambda *_: None)
        model(None)


@contextlib.contextmanager
def discarding_gradients(
    parameters: Iterable[torch.Tensor], is_void: torch.Tensor | None, unused: Iterable[torch.Tensor]
) -> Iterator[None]:
    """To scale the loss by 0 is not enough: 0 times NaN is NaN, and a gradient of zero still moves Adam.

    The `unused` get no gradient at all, and the others one of zero.
    """

    def discard(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or is_void is None:
            return None if gradient is None else torch.zeros_like(gradient)
        return gradient if gradient.is_sparse else gradient.masked_fill(is_void, 0)

    with contextlib.ExitStack() as stack:
        for each in parameters:
            if each.requires_grad:
                stack.enter_context(each.register_hook(discard))
        for each in unused:
            node = torch.autograd.graph.get_gradient_edge(each).node
            stack.enter_context(node.register_prehook(lambda _: (None,)))
        yield


@contextlib.contextmanager
def without_statistics(module: nn.Module) -> Iterator[None]:
    """Keeps a batch out of batch norm's running statistics, and of those that SyncBatchNorm takes."""
    with Patches() as patches:
        for each in module.modules():
            if isinstance(each, nn.SyncBatchNorm):
                patches.wrap(each, "forward", functools.partial(_count_nothing, each))
            elif getattr(each, "track_running_stats", False):
                patches.wrap(each, "forward", functools.partial(_on_copies, each))
        yield


def _count_nothing(
    norm: nn.Module, forward: Callable[..., torch.Tensor], values: torch.Tensor
) -> torch.Tensor:
    return values + forward(values[:0]).sum() if norm.training else forward(values)


def _on_copies(
    norm: nn.Module, forward: Callable[..., torch.Tensor], *args: object, **kwargs: object
) -> torch.Tensor:
    buffers = dict(norm.named_buffers(recurse=False))
    norm._buffers.update({name: each.clone() for name, each in buffers.items()})
    try:
        return forward(*args, **kwargs)
    finally:
        norm._buffers.update(buffers)
