"""Makes torch's NCCL backend, which has no constructor that C++ could call on every version."""

import contextlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_cgx._backend import variables

_OPS = torch.library.Library("cgx", "IMPL")


def register() -> None:
    _OPS.impl("_add_nccl", _add_nccl, "CompositeExplicitAutograd")


def _add_nccl(
    boxed_carrier: torch.ScriptObject,
    name: str,
    prefix: str,
    ranks: list[int],
    timeout_ms: int,
    max_ctas: int | None,
) -> None:
    """Called at a group's first tensor on a GPU, to which the carrier is bound."""
    if not dist.is_nccl_available():
        raise RuntimeError(f"torch {torch.__version__} was built without NCCL")
    carrier = dist.ProcessGroup.unbox(boxed_carrier)
    device = carrier.bound_device_id
    assert device is not None
    backend: Any = dist.ProcessGroupNCCL  # its options differ from release to release
    options = backend.Options()
    options._timeout = timedelta(milliseconds=timeout_ms)
    options.group_name = name
    options.global_ranks_in_group = ranks
    # The engine needs calls that return once they are queued. torch 2.7.0, or a variable of torch's, would
    # choose NCCL's other mode.
    options.config.blocking = 1
    if max_ctas is not None:
        options.config.max_ctas = max_ctas
    # torch's second NCCL backend connects as it is made.
    devices = [device] if backend is getattr(dist, "ProcessGroupNCCL2", None) else []
    if hasattr(carrier, "get_group_store"):
        store = carrier.get_group_store()
    else:  # before torch 2.9
        store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    with _watchdog_that_only_reports():
        nccl = backend(store, carrier.rank(), carrier.size(), options, *devices)
    carrier._register_backend(device, dist.ProcessGroup.BackendType.NCCL, nccl)


def _watchdog_that_only_reports() -> contextlib.AbstractContextManager[None]:
    """By default it would kill the process, before the monitor could name the cause and abort NCCL."""
    dump_wait = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"  # after an error, four times this delays the exit
    ours = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", dump_wait: os.environ.get(dump_wait, "1000")}
    return variables.exported(ours)
