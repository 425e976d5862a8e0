"""What the sharded hook needs of FSDP that has no public name."""

from collections.abc import Callable
from typing import Any

import torch

_TAKE_GRADIENTS = "_take_unsharded_grads_to_reduce"


def sharded_modules(model: torch.nn.Module) -> list[Any]:
    """Those that fully_shard was called on. Their class is not named, as it takes seconds to import."""
    return [each for each in model.modules() if hasattr(each, "_get_fsdp_state")]


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)


def check_release() -> None:
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    if not (hasattr(FSDPModule, "set_custom_all_reduce") and hasattr(FSDPParamGroup, _TAKE_GRADIENTS)):
        raise RuntimeError(
            f"To compress a sharded model's gradients needs torch 2.16, and this is {torch.__version__}. "
            "Run: pip install 'torch==2.16.*'"
        )


def groups_of(module: Any) -> list[Any]:
    """A group's parameters are reduced in one call."""
    return module._get_fsdp_state()._fsdp_param_groups


def watch_gradients(group: Any, listener: Callable[[list[Any]], None]) -> None:
    """Tells `listener` whose gradients the group's next call holds, in their order. Some may have none."""

    def take() -> Any:
        members, gradients = getattr(type(group), _TAKE_GRADIENTS)(group)
        listener(members)
        return members, gradients

    setattr(group, _TAKE_GRADIENTS, take)


def gathers_in_a_step(group: Any) -> int:
    return 1 if group.post_forward_mesh_info is None else 2


def is_unread_until_backward_ends(group: Any, members: list[Any], dtype: torch.dtype) -> bool:
    """Whether FSDP only makes views of a reduced tensor, so that it may still be on its way."""
    return group._all_reduce_hook is None and not any(
        each.sharded_param.grad is not None
        or each.sharded_param._post_accumulate_grad_hooks
        or each.sharded_grad_dtype not in (None, dtype)
        or each.offload_to_cpu
        or each.needs_nonzero_dim_padding
        for each in members
    )


def parameter_of(member: Any) -> torch.Tensor:
    return member.sharded_param


def places_of(member: Any) -> list[tuple[torch.nn.Module, str]]:
    """Returns the modules that hold a parameter, each with its name there. A tied one has several."""
    info = member._module_info
    return [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
