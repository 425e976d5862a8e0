"""Registers the ``cgx`` backend with torch.distributed."""

import functools
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _DistributedBackendOptions

from lightning_cgx._backend import ending, gloo, nccl
from lightning_cgx._launch import roll_call

NAME = "cgx"

_CPU = torch.device("cpu")
_OPS = torch.library.Library("cgx", "IMPL")
_warned: set[str] = set()


def register() -> None:
    """Also the ``torch.distributed.backends`` entry point, by which torch finds the backend unaided."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        _OPS.impl("_add_backend", _add_backend, "CompositeExplicitAutograd")
        nccl.register()
        ending.shut_down_at_exit()
        # If the default group has a device and can split, torch calls this on the ranks that a new group
        # leaves out. Only NCCL needs it, and only NCCL has it.
        if not hasattr(Backend, "perform_nocolor_split"):
            Backend.perform_nocolor_split = lambda _backend, _device: None  # type: ignore[attr-defined]


def _create(options: _DistributedBackendOptions, _backend_options: object) -> Backend:
    group = dist.ProcessGroup(options.store, options.group_rank, options.group_size)
    _connect(group, options.store, options.group_id, options.global_ranks_in_group, options.timeout)
    return group._get_backend(_CPU)


def _add_backend(boxed_group: torch.ScriptObject, name: str, ranks: list[int], timeout_ms: int) -> None:
    """For a part of a group that is being split."""
    group = dist.ProcessGroup.unbox(boxed_group)
    _connect(group, group.get_group_store(), name, ranks, timedelta(milliseconds=timeout_ms))


def _connect(
    result: dist.ProcessGroup, store: dist.Store, name: str, ranks: list[int], timeout: timedelta
) -> None:
    """Connects to the other ``ranks``, and puts the backend in the group, which has none yet."""
    with roll_call.making_group(result, timeout):
        _warn_about_variables()
        ending.watch_for_interrupts()

        rank, size, timeout_ms = result.rank(), result.size(), round(timeout.total_seconds() * 1000)
        carrier = dist.ProcessGroup(store, rank, size)
        world_size = dist.get_world_size() if dist.is_initialized() else size
        watched = functools.partial(ending.run_watched, ranks)
        group = watched(torch.classes.cgx._NewGroup, carrier.boxed(), name, ranks, world_size, timeout_ms)
        inner = watched(gloo.make_gloo, dist.PrefixStore(group.nonce(), store), rank, size, timeout)
        carrier._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, inner)
        group.finish(result.boxed())


def _warn_about_variables() -> None:
    for message in torch.ops.cgx._variable_warnings():
        if message not in _warned:
            _warned.add(message)
            warnings.warn(message, stacklevel=2)
