"""What only Python can see of parameters: their names, their modules and their optimizer's state."""

import functools
import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

# What Adam and its kin, RMSprop and Adagrad call the state by whose root they divide a gradient.
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum")


def uses(model: DistributedDataParallel) -> list[tuple[str, torch.Tensor, str]]:
    """Returns each name of each parameter, with the parameter and what sort of module holds it there."""
    return [
        (name, parameter, "ignored" if name in model.parameters_to_ignore else _sort_of(module))
        for prefix, module in model.module.named_modules(remove_duplicate=False)
        for name, parameter in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
    ]


def _sort_of(module: nn.Module) -> str:
    is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    return "sparse embedding" if is_sparse else "dense"


@functools.cache
def watch_optimizers() -> Iterable[Optimizer]:
    """Returns a set that every optimizer joins when it takes a step. Plain DDP knows of no optimizer."""
    optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
    register_optimizer_step_post_hook(torch.compiler.disable(lambda optimizer, *_: optimizers.add(optimizer)))
    return optimizers


def has_sharded_state(optimizer: Optimizer) -> bool:
    """Whether each rank holds only a part of its state, as under ZeroRedundancyOptimizer."""
    return hasattr(optimizer, "consolidate_state_dict")


def second_moments(
    parameters: list[torch.Tensor], optimizers: Iterable[Optimizer]
) -> list[torch.Tensor | None]:
    """Returns each parameter's second moment, or None if no optimizer of this process keeps one."""
    moments = {
        id(parameter): state[name]
        for optimizer in optimizers
        for parameter, state in optimizer.state.items()
        for name in _SECOND_MOMENTS
        if isinstance(state, dict) and isinstance(state.get(name), torch.Tensor)
    }
    return [moments.get(id(parameter)) for parameter in parameters]
