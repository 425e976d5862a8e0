"""Drives the C++ Environment: asks it about the launch, calls the roll and makes the process group."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist

DEFAULT_TIMEOUT = timedelta(minutes=10)

_log = logging.getLogger("lightning_cgx")
_made_group = False


@dataclass(frozen=True)
class Place:
    """A process's place in its job. Before the roll call, what the launcher leaves open is a guess."""

    launcher: str
    global_rank: int
    world_size: int
    node_rank: int
    num_nodes: int
    local_rank: int
    local_world_size: int
    device_index: int | None
    main_address: str  # empty if nothing tells
    main_port: int  # 0 if a self-launch has yet to choose one
    starts_others: bool
    # The rest comes from the roll call.
    local_devices: list[int]
    store_address: str
    store_prefix: str
    summary: str  # on rank 0


@dataclass(frozen=True)
class Gpus:
    """The GPUs that a process sees, and those of them that `devices` stands for."""

    uuids: Sequence[str] = field(default_factory=list)  # one per visible GPU, empty where unknown
    chosen: Sequence[int] = field(default_factory=list)


def cuda_uuids(count: int) -> list[str]:
    # Without the driver's word, as under a stand-in for CUDA, the variables tell the GPUs apart.
    with contextlib.suppress(AssertionError, AttributeError, RuntimeError):
        gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
        return [f"{'MIG' if ' MIG ' in str(gpu.name) else 'GPU'}-{gpu.uuid}" for gpu in gpus]
    return [""] * count


def _nccl_version() -> list[int]:
    with contextlib.suppress(AttributeError):  # a torch without NCCL
        return list(torch.cuda.nccl.version()[:3])
    return []


def read_launch(arguments: Mapping[str, object]) -> Any:
    """Returns a C++ Environment for this process's variables as they are now."""
    given = {name: str(value) for name, value in arguments.items() if value is not None}
    if dist.is_initialized() and dist.get_world_size() > 1:
        given = {"global_rank": str(dist.get_rank()), "world_size": str(dist.get_world_size()), **given}
    elif _made_group:
        given["after_group"] = "yes"
    return torch.classes.cgx.Environment(given)


def place_in(launch: Any) -> Place:
    return Place(**launch.place())


def call_roll(launch: Any, gpus: Gpus, timeout: timedelta, *, settle: float = 0.5) -> Place:
    """Meets the other processes, or raises a RuntimeError on all of them.

    Where ranks are set by hand, a full roll stays open `settle` seconds for a surplus process to spoil it.
    """
    group = dist.group.WORLD.boxed() if dist.group.WORLD else None
    nccl = _nccl_version() if gpus.uuids else []
    launch.start_roll_call(list(gpus.uuids), list(gpus.chosen), nccl, timeout.total_seconds(), settle, group)
    try:
        done = False
        while not done:
            done, lines = launch.poll_roll_call()
            for line in lines:
                _log.warning(line)
    finally:
        launch.end_roll_call()
    os.environ.update(launch.for_libraries())
    return place_in(launch)


def make_group(place: Place, backend: str, timeout: timedelta | None, device: torch.device) -> None:
    """Makes the default process group on the store of the roll call that gave `place`."""
    global _made_group
    timeout = timeout or dist.default_pg_timeout
    store: dist.Store = dist.HashStore()
    if place.world_size > 1:
        client = dist.TCPStore(place.store_address, place.main_port, is_master=False, timeout=timeout)
        store = dist.PrefixStore(place.store_prefix, client)
    dist.init_process_group(
        backend,
        store=store,
        rank=place.global_rank,
        world_size=place.world_size,
        timeout=timeout,
        device_id=None if device.type == "cpu" else device,
    )
    _made_group = True


def drop_group_of_one() -> None:
    """Destroys what an earlier Trainer on one device has left in the way of a larger job."""
    if _made_group and dist.is_initialized() and dist.get_world_size() == 1:
        dist.destroy_process_group()
