"""Refuses at once, and by name, what DDPStrategy takes and would fail on only after the job has started."""

import inspect
from collections.abc import Mapping
from datetime import timedelta

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_cgx._backend.arguments import check_type

_START_METHODS = ("popen", "spawn", "fork", "forkserver")
_HOOK_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")

# The arguments of DistributedDataParallel that cannot be passed on, each with the reason and the fix.
_REFUSED = {
    "module": "Lightning passes the model itself. Remove it",
    "device_ids": "each process is given its GPU by the roll call. Pass devices to the Trainer instead",
    "mixed_precision": (
        "DDP has room for one communication hook, which this would take from the compression. "
        "Pass precision to the Trainer instead"
    ),
}
_REFUSED_BY_THE_TRAINER = dict.fromkeys(
    ("delay_all_reduce_named_params", "param_to_hook_all_reduce"),
    "the Trainer clears gradients after the forward pass, so DDP would not average delayed ones. Remove it",
)


def check_launch(backend: str | None, timeout: timedelta | None, start_method: str) -> None:
    check_type("process_group_backend", backend, str, optional=True)
    check_type("timeout", timeout, timedelta, optional=True)
    if start_method not in _START_METHODS:
        raise ValueError(f"start_method must be one of {', '.join(_START_METHODS)}, got {start_method!r}")
    # A backend may be given for each kind of device, as in "cpu:gloo,cuda:nccl".
    for name in (each.rpartition(":")[2] for each in backend.split(",")) if backend else ():
        if not dist.is_backend_available(name):
            raise ValueError(
                f"process_group_backend is {backend!r}, but this torch has no backend {name!r}. "
                "Leave it out: CgxStrategy uses Gloo on CPUs and NCCL on GPUs"
            )


def check_hooks(arguments: Mapping[str, object]) -> None:
    for name in _HOOK_ARGUMENTS:
        if arguments.get(name) is not None:
            raise ValueError(
                f"CgxStrategy cannot take {name}: DDP has room for one communication hook, and the "
                f"compression is that hook. Remove {name}, or use "
                'DDPStrategy(process_group_backend="cgx", ...) to keep it and send what it sends'
            )


def check_wrapper(arguments: Mapping[str, object], *, for_trainer: bool) -> None:
    """Takes the arguments that are meant for DistributedDataParallel."""
    known = inspect.signature(DistributedDataParallel.__init__).parameters
    refused = _REFUSED | (_REFUSED_BY_THE_TRAINER if for_trainer else {})
    for name, value in arguments.items():
        if name not in known:
            raise TypeError(f"CgxStrategy() got an unexpected keyword argument {name!r}")
        if name in refused and (value is not None or name in ("module", "device_ids")):
            raise ValueError(f"CgxStrategy cannot take {name}: {refused[name]}")
