"""Registers the ``cgx`` backend with torch.distributed."""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist

from lightning_cgx import _ending, _gloo, _nccl

NAME = "cgx"

_CPU = torch.device("cpu")
_warned: set[str] = set()


def register() -> None:
    """Also the ``torch.distributed.backends`` entry point, by which torch finds the backend unaided."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        _nccl.register()
        _ending.shut_down_at_exit()


def _create(options: Any, _backend_options: object) -> Any:
    _warn_about_variables()
    _ending.watch_for_interrupts()

    store, rank, size = options.store, options.group_rank, options.group_size
    carrier, result = dist.ProcessGroup(store, rank, size), dist.ProcessGroup(store, rank, size)
    watched = functools.partial(_ending.run_watched, options.global_ranks_in_group)
    group = watched(
        torch.classes.cgx._NewGroup,
        carrier.boxed(),
        options.group_id,
        options.global_ranks_in_group,
        dist.get_world_size() if dist.is_initialized() else size,
        round(options.timeout.total_seconds() * 1000),
    )
    gloo = watched(_gloo.make_gloo, dist.PrefixStore(group.nonce(), store), rank, size, options.timeout)
    carrier._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
    group.finish(result.boxed())
    return result._get_backend(_CPU)


def _warn_about_variables() -> None:
    for message in torch.ops.cgx._variable_warnings():
        if message not in _warned:
            _warned.add(message)
            warnings.warn(message, stacklevel=2)
