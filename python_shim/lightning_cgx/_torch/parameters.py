"""What only Python can see of parameters: their names, their modules and their optimizers."""

import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_cgx._backend.native import Native

# What Adam and its kin, RMSprop and Adagrad call the state by whose root they divide a gradient.
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum")

_log = logging.getLogger("lightning_cgx")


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


def renormalised(model: nn.Module) -> set[torch.Tensor]:
    """Returns the tables whose rows a forward pass shortens in place, so that each replica's differ."""
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return {each.weight for each in tables if each.max_norm is not None}


def other_iterates(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    """Returns the second set of weights that a schedule-free optimizer evaluates with."""
    states = (state for optimizer in optimizers for state in optimizer.state.values())
    return [state["z"] for state in states if isinstance(state, dict) and "z" in state]


@functools.cache
def watch_optimizers() -> Iterable[Optimizer]:
    """Returns a set that every optimizer joins when it takes a step. Plain DDP knows of no optimizer."""
    optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
    register_optimizer_step_post_hook(torch.compiler.disable(lambda optimizer, *_: optimizers.add(optimizer)))
    return optimizers


def has_sharded_state(optimizer: Optimizer) -> bool:
    """Whether each rank holds only a part of its state, as under ZeroRedundancyOptimizer."""
    return hasattr(optimizer, "consolidate_state_dict")


class Optimizers:
    """Tells a C++ Replica which optimizer updates each of its parameters."""

    def __init__(self, announced: list[weakref.ref[Optimizer]]) -> None:
        """The announced optimizers are those that every rank has given to the strategy. The list may grow."""
        self._announced, self.watched = announced, watch_optimizers()
        self._group_counts: dict[weakref.ref[Optimizer], int] = {}

    def tell(self, replica: Native, bound_as: Callable[[], Mapping[int, torch.Tensor]] = dict) -> None:
        """Call it on all ranks, before each backward pass's first bucket.

        `bound_as` gives, by a parameter's id, the tensor that stands for it in the replica.
        """
        announced, are_new = [], False
        for reference in self._announced:
            if (optimizer := reference()) is not None:
                announced.append(optimizer)
                are_new |= self._group_counts.get(reference) != len(optimizer.param_groups)
                self._group_counts[reference] = len(optimizer.param_groups)
        if not replica.needs_optimizers(are_new):
            return
        bound, names = bound_as(), {each: _algorithm_of(each) for each in (*announced, *self.watched)}
        updated = [
            (bound.get(id(parameter), parameter), name)
            for optimizer, name in names.items()
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]
        if summary := replica.assign_optimizers(updated):
            _log.warning(summary)


def _algorithm_of(optimizer: Optimizer) -> str:
    """Returns the name of the class that defines its step, as a subclass with another step is another."""
    if has_sharded_state(optimizer) and hasattr(optimizer, "optim"):
        return _algorithm_of(optimizer.optim)
    # torch gives every class a wrapper of the step that it inherits.
    step = inspect.unwrap(type(optimizer).step)
    owners = [each for each in type(optimizer).__mro__ if inspect.unwrap(vars(each).get("step", id)) is step]
    return (owners[-1] if owners else type(optimizer)).__name__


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


# A module's dictionary of buffers or parameters, and a name in it. A program may put another tensor there.
Slot = tuple[dict[str, torch.Tensor], str]


def slots_in(root: nn.Module, *, buffers: bool) -> list[Slot]:
    """Returns the buffers that a checkpoint holds, or else the parameters."""
    slots: list[Slot] = []
    for module in root.modules():
        table = cast(dict[str, torch.Tensor], module._buffers if buffers else module._parameters)
        names = [name for name in table if name not in module._non_persistent_buffers_set]
        slots += [(table, name) for name in names if table[name] is not None and not is_lazy(table[name])]
    return slots


def version_of(tensor: torch.Tensor) -> int:
    """Grows with every change in place."""
    return tensor._version
