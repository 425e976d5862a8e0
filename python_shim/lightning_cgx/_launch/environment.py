"""CgxEnvironment, less its base class, which differs between the flavours of Lightning."""

import inspect
import math
import os
import signal
from collections.abc import Callable, Mapping
from datetime import timedelta
from types import MappingProxyType
from typing import Any

import torch

from lightning_cgx._backend.native import Native
from lightning_cgx._launch import roll_call
from lightning_cgx._launch.roll_call import Gpus, Place

_OVERRIDABLE = ("global_rank", "world_size", "local_rank", "device_index", "main_address", "main_port")
_LONGEST_TIMEOUT = timedelta(days=365)


class Environment:
    """Finds a process's place in its job, whatever launched it.

    Each argument replaces what would be detected. A subclass may instead override the method of that name.

    Args:
        launcher: The launcher to believe, such as "slurm", "torchrun", "openmpi", "variables" or "self".
        global_rank: The process's number in the job, from 0.
        world_size: The number of processes in the job.
        local_rank: The process's number on its host.
        device_index: The GPU to use, counted among those that the process sees.
        main_address: The host on which the processes meet.
        main_port: The port at which they meet.
        timeout: How long to wait for all of them, as a timedelta or in seconds. The default is 10 minutes.
    """

    requeue_signal: signal.Signals | None = signal.SIGUSR1

    # Defaults, which also serve a subclass that does not call __init__.
    _arguments: Mapping[str, object] = MappingProxyType({})
    _timeout: timedelta | None = None
    _auto_requeue: bool | None = None
    _devices = 1
    _num_nodes = 1
    _counts_are_final = False
    _reading_overrides = False
    _chosen_port = 0
    _seat: Place | None = None  # from the roll call

    def __init__(
        self,
        *,
        launcher: str | None = None,
        global_rank: int | None = None,
        world_size: int | None = None,
        local_rank: int | None = None,
        device_index: int | None = None,
        main_address: str | None = None,
        main_port: int | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        # The base class is not initialised: Lightning's SLURMEnvironment would refuse `srun --ntasks`.
        self._arguments = {
            "launcher": launcher,
            "global_rank": global_rank,
            "world_size": world_size,
            "local_rank": local_rank,
            "device_index": device_index,
            "main_address": main_address,
            "main_port": main_port,
        }
        roll_call.read_launch(self._arguments)  # checks them
        self._timeout = None if timeout is None else _to_timedelta(timeout)

    @staticmethod
    def detect() -> bool:
        return True

    @property
    def creates_processes_externally(self) -> bool:
        return not self._place().starts_others

    @property
    def main_address(self) -> str:
        place = self._place()
        if not place.main_address:
            raise RuntimeError(
                f"The launcher ({place.launcher}) names no main host. Export MASTER_ADDR, the name of "
                "rank 0's host, to every process, or pass CgxEnvironment(main_address=...)."
            )
        return place.main_address

    @property
    def main_port(self) -> int:
        self._chosen_port = self._place().main_port or self._chosen_port or torch.ops.cgx._free_port()
        return self._chosen_port

    @property
    def auto_requeue(self) -> bool:
        """Whether `requeue_signal` makes Lightning save a checkpoint and requeue the Slurm job."""
        return self._read().can_requeue() if self._auto_requeue is None else self._auto_requeue

    @auto_requeue.setter
    def auto_requeue(self, wanted: bool) -> None:
        self._auto_requeue = wanted

    def world_size(self) -> int:
        return self._place().world_size

    def global_rank(self) -> int:
        return self._place().global_rank

    def local_rank(self) -> int:
        return self._place().local_rank

    def node_rank(self) -> int:
        return self._place().node_rank

    def device_index(self) -> int | None:
        """Returns the process's GPU, counted among those that it sees, or None on the CPU."""
        place = self._place()
        if self._seat or place.device_index is not None:
            return place.device_index
        return place.local_rank % count if (count := torch.cuda.device_count()) else None

    def set_global_rank(self, rank: int) -> None:
        """Does nothing: Lightning's arithmetic is wrong on uneven nodes."""

    # These two are how a strategy other than CgxStrategy tells its devices and nodes.
    def set_world_size(self, size: int) -> None:
        self.validate_settings(max(1, size // self._num_nodes), self._num_nodes)

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if not self._counts_are_final:
            self._devices, self._num_nodes = num_devices, num_nodes

    def _set_counts(self, devices: int, num_nodes: int) -> None:
        self._devices, self._num_nodes, self._counts_are_final = devices, num_nodes, True
        self._seat = None

    def _place(self) -> Place:
        return self._seat or roll_call.place_in(self._read())

    def _read(self) -> Native:
        counts = {"devices": self._devices, "num_nodes": self._num_nodes}
        return roll_call.read_launch({**self._arguments, **counts, **self._overrides()})

    def _overrides(self) -> dict[str, object]:
        """Asks the methods that a subclass has replaced. If they call super(), it answers without them."""
        if self._reading_overrides:
            return {}
        replaced = [
            name for name in _OVERRIDABLE if inspect.getattr_static(self, name) is not vars(Environment)[name]
        ]
        self._reading_overrides = True
        try:
            return answers(self, replaced)
        finally:
            self._reading_overrides = False

    def _self_launch_variables(self) -> dict[str, str]:
        """Returns what makes processes part of this one's launch, all but LOCAL_RANK and MASTER_PORT."""
        return {**self._read().for_self_launch(), "MASTER_ADDR": self.main_address}

    def _begin_self_launch(self) -> None:
        """Makes this process the first of its host. The others inherit its variables."""
        variables = {**self._self_launch_variables(), "MASTER_PORT": str(self.main_port), "LOCAL_RANK": "0"}
        roll_call.job.self_launch = variables["CGX_SELF_LAUNCH"]
        roll_call.job.export({name: variables.pop(name) for name in ("CGX_SELF_LAUNCH", "LOCAL_WORLD_SIZE")})
        # The rest are Lightning's own, and stay as it leaves them. The other processes go on with the script,
        # and a later Trainer with another strategy would otherwise start them again.
        os.environ.update(variables)

    def _call_roll(
        self,
        gpus: Gpus,
        timeout: timedelta,
        *,
        settle: float = roll_call.SETTLE_SECONDS,
        is_moot: Callable[[], bool] = bool,
    ) -> Place:
        self._seat = None
        self._seat = roll_call.call_roll(
            self._read(), gpus, self._timeout or timeout, settle=settle, is_moot=is_moot
        )
        return self._seat


def answers(environment: object, names: list[str]) -> dict[str, Any]:
    """Returns the values of an environment's methods or properties."""
    values = {name: getattr(environment, name) for name in names}
    return {name: value() if callable(value) else value for name, value in values.items()}


def _to_timedelta(timeout: float | timedelta) -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or math.isnan(seconds) or seconds <= 0:
        raise ValueError(f"timeout is {timeout!r}, but must be a positive number of seconds or a timedelta.")
    return timedelta(seconds=min(seconds, _LONGEST_TIMEOUT.total_seconds()))
