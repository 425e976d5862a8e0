"""Drives the C++ Environment: asks it about the launch, calls the roll and makes the process group."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.cuda.nccl
import torch.distributed as dist

from lightning_cgx._backend import ending, variables
from lightning_cgx._backend.native import Native

DEFAULT_TIMEOUT = timedelta(minutes=10)
SETTLE_SECONDS = 0.5

log = logging.getLogger("lightning_cgx")


@dataclass
class _Job:
    """What this process remembers of its job from one run to the next."""

    self_launch: str | None = None  # the CGX_SELF_LAUNCH of the processes that it has started
    roll_call: Native | None = None  # the C++ Environment of the latest, until `starting_up` takes it
    library_variables: dict[str, str] = field(default_factory=dict)  # that it chose for Gloo and NCCL
    made_group: bool = False
    lost: set[int] = field(default_factory=set)  # the processes of this host that a fit has gone on without
    run: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # what the end of a run undoes

    def export(self, values: Mapping[str, str]) -> None:
        """Sets environment variables until the present run ends."""
        self.run.enter_context(variables.exported(values))


job = _Job()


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
    warning: str  # on rank 0, if GPUs are idle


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


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt, by the signs that Lightning goes by."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def read_launch(arguments: Mapping[str, object]) -> Native:
    """Returns a C++ Environment for this process's variables as they are now."""
    known: dict[str, object] = {"self_launch": job.self_launch, "is_interactive": is_interactive() or None}
    if dist.is_initialized() and dist.get_world_size() > 1:
        known |= {"global_rank": dist.get_rank(), "world_size": dist.get_world_size(), "has_group": True}
        if not job.made_group and (device := getattr(dist.group.WORLD, "bound_device_id", None)):
            known["device_index"] = device.index  # such a group takes tensors from no other GPU
    elif job.made_group:
        known["after_group"] = True
    pairs = [*known.items(), *arguments.items()]
    return torch.classes.cgx.Environment({name: str(value) for name, value in pairs if value is not None})


def place_in(launch: Native) -> Place:
    return Place(**launch.place())


def call_roll(
    launch: Native, gpus: Gpus, timeout: timedelta, *, settle: float, is_moot: Callable[[], bool]
) -> Place:
    """Meets the other processes, or raises a RuntimeError on all of them.

    Where ranks are set by hand, a full roll stays open `settle` seconds for a surplus process to spoil it.
    """
    group = dist.group.WORLD.boxed() if dist.group.WORLD else None
    nccl = _nccl_version() if gpus.uuids else []
    _check(is_moot)
    launch.start_roll_call(list(gpus.uuids), list(gpus.chosen), nccl, timeout.total_seconds(), settle, group)
    try:
        done = False
        while not done:
            done, lines = launch.poll_roll_call()
            for line in lines:
                log.warning(line)
            if not done:
                _check(is_moot)
    finally:
        launch.end_roll_call()
    job.roll_call = launch
    job.library_variables = {**launch.for_libraries(), **({} if group is None else job.library_variables)}
    return place_in(launch)


def _check(is_moot: Callable[[], bool]) -> None:
    if is_moot():
        raise RuntimeError("The job is under way already")


def starting_up() -> contextlib.AbstractContextManager[None]:
    """For what lies between a roll call and the default group: a rank that fails there is named to all."""
    roll_call, job.roll_call = job.roll_call, None
    monitor = None if roll_call is None else roll_call.monitor_startup()
    return contextlib.nullcontext() if monitor is None else ending.starting_up(monitor)


def make_group(place: Place, backend: str, timeout: timedelta | None, device: torch.device) -> None:
    """Makes the default process group on the store of the roll call that gave `place`."""
    timeout = timeout or dist.default_pg_timeout
    store: dist.Store = dist.HashStore()
    if place.world_size > 1:
        connect = functools.partial(dist.TCPStore, is_master=False, timeout=timeout)
        client = ending.run_watched([], connect, place.store_address, place.main_port)
        store = dist.PrefixStore(place.store_prefix, client)
    init = functools.partial(
        dist.init_process_group,
        backend,
        store=store,
        rank=place.global_rank,
        world_size=place.world_size,
        timeout=timeout,
        device_id=None if device.type == "cpu" else device,
    )
    if _is_ours(backend):
        init()  # which watches its own steps
    else:
        ending.run_watched([], init)
    job.made_group = True


def _is_ours(backend: str) -> bool:
    return "cgx" in backend.lower()  # also as in "cpu:gloo,cuda:cgx"


@contextlib.contextmanager
def making_group(group: dist.ProcessGroup, timeout: timedelta) -> Iterator[None]:
    """Gives a cgx group that is being made the roll call's variables, and a monitor if none is at work."""
    is_monitored = ending.startup.get() is not None
    if dist.is_initialized():
        is_monitored |= _is_ours(dist.get_backend())
    elif not is_monitored:  # a new world, which has had no roll call
        job.library_variables = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(variables.exported(variables.unset_among(job.library_variables)))
        if not is_monitored and group.size() > 1:
            rank = dist.get_rank() if dist.is_initialized() else group.rank()
            monitor = torch.classes.cgx._Startup(group.boxed(), rank)
            stack.enter_context(ending.starting_up(monitor, timeout.total_seconds()))
        yield


def drop_group_of_one() -> None:
    """Destroys what an earlier Trainer on one device has left in the way of a larger job."""
    if job.made_group and dist.is_initialized() and dist.get_world_size() == 1:
        dist.destroy_process_group()
