"""What only Python can see of parameters: their names, their modules and their optimizer's state."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

_NO_MOMENT_YET = torch.empty(0)


def uses(model: DistributedDataParallel) -> list[tuple[str, torch.Tensor, str]]:
    """Returns each name of each parameter, with the parameter and what sort of module holds it there."""
    return [
        (name, parameter, "ignored" if name in model.parameters_to_ignore else _sort_of(module))
        for prefix, module in model.module.named_modules(remove_duplicate=False)
        for name, parameter in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
    ]


def _sort_of(module: nn.Module) -> str:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "sparse embedding" if module.sparse else "embedding"
    is_dense = isinstance(module, nn.Linear | nn.modules.conv._ConvNd | nn.MultiheadAttention | nn.RNNBase)
    return "dense" if is_dense else "unknown"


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
