"""Registers the ``cgx`` backend with torch.distributed."""

import atexit
import signal
import sys
import threading
import warnings
from typing import Any

import torch
import torch.distributed as dist

NAME = "cgx"

_CPU = torch.device("cpu")
_warned: set[str] = set()


def register() -> None:
    """Also the ``torch.distributed.backends`` entry point, by which torch finds the backend unaided."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        atexit.register(_shut_down)


def _create(options: Any, _backend_options: object) -> Any:
    _warn_about_variables()
    if threading.current_thread() is threading.main_thread() and (
        signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ):
        torch.ops.cgx._count_interrupts()

    store, rank, size = options.store, options.group_rank, options.group_size
    carrier, result = dist.ProcessGroup(store, rank, size), dist.ProcessGroup(store, rank, size)
    group = torch.classes.cgx._NewGroup(
        carrier.boxed(),
        options.group_id,
        options.global_ranks_in_group,
        dist.get_world_size() if dist.is_initialized() else size,
        round(options.timeout.total_seconds() * 1000),
    )
    gloo = dist.ProcessGroupGloo(dist.PrefixStore(group.nonce(), store), rank, size, options.timeout)
    carrier._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
    group.finish(result.boxed())
    return result._get_backend(_CPU)


def _warn_about_variables() -> None:
    for message in torch.ops.cgx._variable_warnings():
        if message not in _warned:
            _warned.add(message)
            warnings.warn(message, stacklevel=2)


def _shut_down() -> None:
    """Ends the groups while their threads can still take the GIL."""
    error = getattr(sys, "last_value", None)
    failed = error is not None and dist.is_initialized() and not hasattr(sys, "ps1")
    torch.ops.cgx._shut_down_groups(f"{type(error).__name__}: {error}" if failed else None)
