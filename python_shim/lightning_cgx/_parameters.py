"""What only Python can see of parameters: their names, their modules and their optimizer's state."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

# Any other matrix may be indexed like an embedding. Protecting its rows costs a byte each.
_NEVER_LOOKED_UP = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase)
_NARROWEST_UNKNOWN_TABLE = 32

_NO_MOMENT_YET = torch.empty(0)


def describe(model: DistributedDataParallel) -> tuple[list[list[str]], list[torch.Tensor], list[str]]:
    """Returns the parameters' names (several for a tied one), the parameters, and how gradients arrive."""
    names: dict[torch.Tensor, list[str]] = {}
    kinds: dict[torch.Tensor, set[str]] = {}
    for prefix, module in model.module.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
            reduced = parameter.requires_grad and name not in model.parameters_to_ignore
            kinds.setdefault(parameter, set()).add(_kind(module, parameter) if reduced else "absent")
    precedence = ("table", "dense", "sparse", "absent")
    return [*names.values()], [*names], [min(each, key=precedence.index) for each in kinds.values()]


def _kind(module: nn.Module, parameter: torch.Tensor) -> str:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "sparse" if module.sparse else "table"
    if isinstance(module, _NEVER_LOOKED_UP) or parameter.dim() < 2:
        return "dense"
    return "table" if parameter.size(-1) >= _NARROWEST_UNKNOWN_TABLE else "dense"


def second_moments(
    parameters: list[torch.Tensor], optimizers: Iterable[Optimizer]
) -> list[torch.Tensor | None]:
    """Returns each parameter's second moment, an empty tensor if it has yet to get one, or None."""
    moments = {}
    for optimizer in optimizers:
        if hasattr(optimizer, "consolidate_state_dict"):  # sharded, as ZeroRedundancyOptimizer is
            continue
        for group in optimizer.param_groups:
            for parameter in group["params"] if "betas" in group else ():
                moment = optimizer.state.get(parameter, {}).get("exp_avg_sq")
                moments[id(parameter)] = moment if isinstance(moment, torch.Tensor) else _NO_MOMENT_YET
    return [moments.get(id(parameter)) for parameter in parameters]
