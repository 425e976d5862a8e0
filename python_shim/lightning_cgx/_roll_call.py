"""Drives the C++ Environment: asks it about the launch, calls the roll and makes the process group."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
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
    needs_mpi: bool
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
        return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count)]
    return [""] * count


def read_launch(arguments: Mapping[str, object]) -> Any:
    """Returns a C++ Environment for this process's variables as they are now."""
    given = {name: str(value) for name, value in arguments.items() if value is not None}
    if dist.is_initialized() and dist.get_world_size() > 1:
        given = {"global_rank": str(dist.get_rank()), "world_size": str(dist.get_world_size()), **given}
    elif _made_group:
        given["after_group"] = "yes"
    return torch.classes.cgx.Environment(given)


def place_in(launch: Any) -> Place:
    facts: dict[str, Any] = {**launch.numbers(), **launch.texts(), "local_devices": launch.local_devices()}
    if facts["device_index"] < 0:
        facts["device_index"] = None
    facts |= {flag: bool(facts[flag]) for flag in ("starts_others", "needs_mpi")}
    return Place(**facts)


def call_roll(launch: Any, gpus: Gpus, timeout: timedelta, *, settle: float = 0.5) -> Place:
    """Meets the other processes, or raises a RuntimeError on all of them.

    Where ranks are set by hand, a full roll stays open `settle` seconds for a surplus process to spoil it.
    """
    seconds = timeout.total_seconds()
    group = dist.group.WORLD
    if not launch.is_refused():
        place = place_in(launch)
        if group and dist.get_world_size() != place.world_size:
            raise RuntimeError(
                f"The job has {place.world_size} processes, but a process group of {dist.get_world_size()} "
                "exists already. Call torch.distributed.destroy_process_group() first."
            )
        if place.needs_mpi and not group:
            _ask_mpi_for_main_address(launch, place, seconds)
    launch.start_roll_call(
        list(gpus.uuids), list(gpus.chosen), seconds, settle, group.boxed() if group else None
    )
    try:
        done = False
        while not done:
            done, lines = launch.poll_roll_call()
            for line in lines:
                _log.warning(line)
    finally:
        launch.end_roll_call()
    os.environ.update(launch.for_interface())
    return place_in(launch)


def _ask_mpi_for_main_address(launch: Any, place: Place, seconds: float) -> None:
    offer = launch.offer() if place.global_rank == 0 else ""
    try:
        offer = torch.ops.cgx._mpi_broadcast(offer, place.global_rank, place.world_size, seconds)
    except RuntimeError as error:
        raise RuntimeError(
            f"The launcher ({place.launcher}) names no main host, and MPI cannot tell it. Export "
            "MASTER_ADDR, the name of rank 0's host, to every process (Open MPI: `mpirun -x`). "
            f"MPI's reason: {error}"
        ) from None
    launch.accept(offer)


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
