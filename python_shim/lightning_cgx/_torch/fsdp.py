"""What is needed of FSDP that has no public name, or that differs between the releases of torch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist

if TYPE_CHECKING:  # they take seconds to import
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_common import DataParallelMeshInfo
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    Group = FSDPParamGroup
    Member = FSDPParam
    MeshInfo = DataParallelMeshInfo


def sharded_modules(model: torch.nn.Module) -> list[FSDPModule]:
    """Those that fully_shard was called on."""
    return [cast("FSDPModule", each) for each in model.modules() if hasattr(each, "_get_fsdp_state")]


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)


def check_release() -> None:
    if torch.__version__ < "2.11.dev0":
        raise RuntimeError(
            f"To compress a sharded model's gradients needs torch 2.11 or newer, and this is "
            f"{torch.__version__}. Run: pip install 'torch>=2.11'"
        )


def groups_in(model: torch.nn.Module) -> dict[Group, str]:
    """A group's parameters are gathered and reduced in one call. Each comes with the name of its module."""
    groups: dict[Group, str] = {}
    for name, module in model.named_modules():
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()
            own = (
                state._fsdp_param_groups
                if hasattr(state, "_fsdp_param_groups")
                else [state._fsdp_param_group]
            )
            for group in filter(None, own):
                groups.setdefault(group, plain_name(name))
    return groups


def reshard(model: torch.nn.Module) -> None:
    """Gives the modules their shards back, where a pass has left them whole weights. It is no collective."""
    for group in groups_in(model):
        group._to_sharded()


def padded_shard(member: Member) -> torch.Tensor:
    """Returns the values that FSDP gathers, which are also those that the optimizer updates."""
    return member._sharded_param_data.detach().view(member.padded_sharded_param_size)


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_checkpoint_wrapped_module")


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """`wrapper` gets the method and its arguments. It replaces an earlier fit's."""
    setattr(owner, name, functools.partial(wrapper, getattr(type(owner), name).__get__(owner)))


def watch_backward(model: torch.nn.Module, listener: Callable[[], None]) -> None:
    """Calls `listener` whenever a backward pass reaches a sharded module, before FSDP plans for its end."""

    def plan(plan_end: Callable[[], None]) -> None:
        listener()
        plan_end()

    for module in sharded_modules(model):
        wrap(module._get_fsdp_state(), "_register_root_post_backward_final_callback", plan)


def has_gradient(member: Member) -> bool:
    """Whether the whole parameter has one that is yet to be reduced."""
    whole = getattr(member, "_unsharded_param", None)
    earlier = getattr(member, "unsharded_accumulated_grad", None)
    return whole is not None and (whole.grad is not None or earlier is not None)


def give_zero_gradient(member: Member) -> None:
    whole = member.unsharded_param
    whole.grad = torch.zeros_like(whole, dtype=getattr(whole, "grad_dtype", None))


def members_to_reduce(group: Group) -> list[Member]:
    """Those whose gradients the group's next call holds, in their order."""
    order = getattr(group, "_reduce_scatter_param_indices", None) or range(len(group.fsdp_params))
    members = (group.fsdp_params[index] for index in order)
    if hasattr(group, "_get_unsharded_grad_to_reduce"):  # which adds zeros for those of earlier batches
        return [
            each
            for each in members
            if has_gradient(each) or group._get_unsharded_grad_to_reduce(each) is not None
        ]
    return [each for each in members if has_gradient(each)]


def reduce_dtype(member: Member) -> torch.dtype:
    policy, parameter = member.mp_policy, member.sharded_param
    usual = policy.param_dtype if torch.__version__ < "2.15.dev0" else getattr(parameter, "grad_dtype", None)
    return policy.reduce_dtype or usual or parameter.dtype


def take_reduce_scatter(group: Group, function: Callable[..., None]) -> None:
    group._reduce_scatter_comm = _Call(function)  # type: ignore[assignment]


def take_all_reduce(group: Group, function: Callable[..., None]) -> None:
    if hasattr(group, "_all_reduce_comm"):
        group._all_reduce_comm = _Call(function)  # type: ignore[assignment]
    else:
        group.post_backward = _Diversion(function, group)(group.post_backward)  # type: ignore[method-assign]


class _Call:
    """One of FSDP's custom collectives."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def allocate(self, size: tuple[int, ...], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, **arguments: object) -> None:
        self._function(**arguments)


class _Diversion(torch.overrides.TorchFunctionMode, contextlib.ContextDecorator):
    """Before torch 2.16, FSDP calls dist.all_reduce itself. This catches that call, on one thread only."""

    def __init__(self, function: Callable[..., None], group: Group) -> None:
        self._function, self._replicas = function, group._all_reduce_process_group

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is dist.all_reduce and kwargs and kwargs["group"] is self._replicas:
            return self._function(tensor=args[0], group=self._replicas, op=kwargs["op"])
        return func(*args, **kwargs or {})


def gathers_in_a_step(group: Group) -> int:
    return 1 if group.post_forward_mesh_info is None else 2


def is_unread_until_backward_ends(group: Group, members: list[Member], dtype: torch.dtype) -> bool:
    """Whether FSDP only makes views of a reduced tensor, so that it may still be on its way."""
    return group._all_reduce_hook is None and not any(
        each.sharded_param.grad is not None
        or each.sharded_param._post_accumulate_grad_hooks
        or getattr(each, "sharded_grad_dtype", each.orig_dtype) not in (None, dtype)
        or each.offload_to_cpu
        or getattr(each, "needs_nonzero_dim_padding", False)
        for each in members
    )


def places_of(member: Member) -> list[tuple[torch.nn.Module, str]]:
    """Returns the modules that hold a parameter, each with its name there. A tied one has several."""
    info = member._module_info
    return [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
