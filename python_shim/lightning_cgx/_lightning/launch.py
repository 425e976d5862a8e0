"""Starts a strategy's job. Lightning assumes equal nodes; this asks the roll call."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_only

from lightning_cgx._backend import groups, variables
from lightning_cgx._launch import roll_call
from lightning_cgx._launch.environment import Environment, answers
from lightning_cgx._launch.generations import Generations
from lightning_cgx._launch.roll_call import Gpus, Place
from lightning_cgx._lightning import ddp_arguments
from lightning_cgx._lightning.hints import ClusterEnvironment

StartMethod = Literal["popen", "spawn", "fork", "forkserver"]


class Launch:
    """Knows a process's place in its job. A strategy's attributes of the same names are these."""

    def __init__(
        self,
        environment_class: type[Environment],
        backend: str | None,
        timeout: timedelta | None,
        start_method: StartMethod,
    ) -> None:
        ddp_arguments.check_launch(backend, timeout, start_method)
        self.backend, self.timeout = backend or groups.NAME, timeout or dist.default_pg_timeout
        self.parallel_devices: list[torch.device] = []
        self.requested_nodes = 1
        self.generations: Generations | None = None  # during a fit with min_ranks
        self.is_quiet = False  # it has no seat in that fit, and so is not its first rank, whatever its number
        self._environment_class = environment_class
        self._environment: Any = None  # a ClusterEnvironment of any flavour
        self._spawn_method = None if start_method == "popen" else start_method
        self._requested_devices: list[torch.device] = []
        self._spawn_variables: dict[str, str] | None = None
        self._has_default_environment = self._environment_has_counts = self._tells_rank = False
        self._seat: Place | None = None  # from the roll call

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "generations": None}

    @property
    def cluster_environment(self) -> ClusterEnvironment | None:
        return self._environment

    @cluster_environment.setter
    def cluster_environment(self, environment: object) -> None:
        # Given none, the Trainer would build its own for Slurm, which refuses `--ntasks`.
        self._has_default_environment = environment is None
        self._environment = self._environment_class() if environment is None else environment

    def make_way_for_plugin(self) -> None:
        """Lightning refuses an environment among the plugins if the strategy has one."""
        if self._has_default_environment and not self._environment_has_counts:
            self._environment = None

    def _place(self) -> Place | None:
        """Returns None as long as only Lightning's own arithmetic is to be had."""
        return self._seat or (self._environment._place() if self._environment_has_counts else None)

    @property
    def num_nodes(self) -> int:
        return place.num_nodes if (place := self._place()) else self.requested_nodes

    @num_nodes.setter
    def num_nodes(self, num_nodes: int) -> None:
        self.requested_nodes = num_nodes

    @property
    def num_processes(self) -> int:
        return place.local_world_size if (place := self._place()) else len(self.parallel_devices or ())

    @property
    def global_rank(self) -> int:
        return self._seat.global_rank if self._seat else self._environment.global_rank()

    @property
    def world_size(self) -> int:
        return self._seat.world_size if self._seat else self._environment.world_size()

    @property
    def is_global_zero(self) -> bool:
        return not self.is_quiet and (self._seat.global_rank if self._seat else self.global_rank) == 0

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices
        if devices[0].type == "cpu":
            return devices[0]
        place = self._place()
        if place and place.device_index is not None:
            return torch.device(devices[0].type, place.device_index)
        return devices[self._environment.local_rank() % len(devices)]  # a guess, until the roll call

    @property
    def launcher_name(self) -> str:
        """That of the program which decides what becomes of the other processes when one is lost."""
        if "ray.train" in sys.modules:
            return "ray"
        return "multiprocessing" if self._spawn_variables else self._own_place().launcher

    def settle_ranks(self) -> None:
        environment = self._environment
        if not isinstance(environment, Environment):
            # One that knows of no other process, as LightningEnvironment, waits to be told its rank.
            self._tells_rank |= not environment.creates_processes_externally or environment.world_size() <= 1
            if self._tells_rank and not self._seat:
                first = environment.node_rank() * self.num_processes
                environment.set_global_rank(first + environment.local_rank())
                environment.set_world_size(self.num_nodes * self.num_processes)
        elif not self._seat:
            environment._set_counts(len(self.parallel_devices or [None]), self.requested_nodes)
            self._environment_has_counts = True
            if environment._read().is_refused():
                environment._call_roll(Gpus(), roll_call.DEFAULT_TIMEOUT)  # tells the others, and raises
        self.keep_quiet(self.is_quiet)

    def choose_start_method(self) -> str | None:
        """Returns that of multiprocessing, or None if the processes are not to be spawned."""
        environment = self._environment
        if isinstance(environment, Environment) and environment._place().world_size > 1:
            roll_call.drop_group_of_one()
            if not environment._place().starts_others:  # a launcher has started them
                return None
        method = self._notebooks_method() if roll_call.is_interactive() else self._spawn_method
        if method and isinstance(environment, Environment):
            self._spawn_variables = environment._self_launch_variables()
        return method

    @contextlib.contextmanager
    def starting(self, count_devices: Callable[[], int], *, outlasts_launch: bool) -> Iterator[None]:
        """Calls the roll. The default group must be made within this.

        A Fabric's work `outlasts_launch`, as its launch() may return at once.
        """
        if self._spawn_variables:
            os.environ.update(self._spawn_variables, MASTER_PORT=str(self._environment._chosen_port))
        self.is_quiet = False
        if not (self._seat and dist.is_initialized() and dist.get_world_size() == self._seat.world_size):
            self._call_roll(count_devices)
        chosen = variables.unset_among(roll_call.job.library_variables)
        if outlasts_launch and self.root_device.type != "cpu":
            # NCCL reads its variables once, at the first collective on a GPU, which may be yet to come.
            os.environ.update({name: chosen[name] for name in chosen if name.startswith("NCCL_")})
        roll_call.job.export(variables.unset_among(chosen))
        with roll_call.starting_up():
            yield
        torch.ops.cgx._keep_plain_calls_exact()  # metrics are never compressed, whatever the variables say

    def make_group(self, device: torch.device) -> None:
        if dist.is_initialized() or not self._seat:
            return
        roll_call.make_group(self._seat, self.backend, self.timeout, device)
        if device.type != "cpu":
            atexit.register(_destroy_group)  # NCCL warns of a group that is left to the interpreter

    def open_door(self, min_ranks: int) -> None:
        place = self._own_place()
        if warning := torch.ops.cgx._why_not_to_regroup(self.launcher_name):
            if place.global_rank == 0:
                roll_call.log.warning(warning)
        elif max(place.world_size, min_ranks) > 1:
            self.generations = Generations(place, min_ranks, self.timeout)

    def close_door(self) -> None:
        if self.generations:
            self.generations.close()
        self.generations = None

    def sit(self, seat: Place) -> None:
        self._seat = seat
        if isinstance(self._environment, Environment):
            self._environment._seat = seat

    def keep_quiet(self, is_quiet: bool) -> None:
        self.is_quiet = is_quiet
        rank_zero_only.rank = self.global_rank or int(is_quiet)  # type: ignore[attr-defined]

    def _notebooks_method(self) -> str | None:
        """A notebook has no script that other processes could run or import, so they must be forked."""
        if self._spawn_method not in (None, "fork"):
            raise ValueError(
                f"start_method={self._spawn_method!r} cannot work in a notebook or at a prompt. "
                "Leave it out, and the processes are forked."
            )
        starts_others = self.num_processes > 1 and not self._environment.creates_processes_externally
        return "fork" if starts_others else self._spawn_method

    def _call_roll(self, count_devices: Callable[[], int]) -> None:
        self._seat = None
        self.parallel_devices = self._requested_devices = devices = (
            self._requested_devices or self.parallel_devices
        )
        self.settle_ranks()
        gpus = _gpus_for(devices, count_devices)
        call = functools.partial(self._own_environment()._call_roll, gpus, self._roll_call_timeout())
        self.sit(seat := self.generations.find_place(call) if self.generations else call())
        self.keep_quiet(bool(self.generations and self.generations.is_late))
        # One entry per process of this host, as Lightning expects. Each index is as its own process counts.
        self.parallel_devices = [
            devices[0] if index < 0 else torch.device(devices[0].type, index) for index in seat.local_devices
        ]
        rank_zero_info(seat.summary)
        if seat.warning:
            roll_call.log.warning(seat.warning)

    def _roll_call_timeout(self) -> timedelta:
        # Before a second Trainer a rank may be late for the same good reasons as before any collective.
        is_chosen = self.timeout != dist.default_pg_timeout
        return self.timeout if is_chosen or dist.is_initialized() else roll_call.DEFAULT_TIMEOUT

    def _own_place(self) -> Place:
        return self._seat or self._own_environment()._place()

    def _own_environment(self) -> Environment:
        """Returns the environment, or one of ours that gives the same answers."""
        given = self._environment
        if isinstance(given, Environment):
            return given
        names = ["global_rank", "world_size", "local_rank"]
        names += ["main_address", "main_port"] if given.world_size() > 1 else []
        names += ["device_index"] if hasattr(given, "device_index") else []
        environment = Environment(**answers(given, names))
        environment._set_counts(len(self.parallel_devices), self.requested_nodes)
        return environment


def _gpus_for(devices: list[torch.device], count_devices: Callable[[], int]) -> Gpus:
    if devices[0].type == "cpu":
        return Gpus()
    chosen, count = [device.index or 0 for device in devices], count_devices()
    return Gpus(roll_call.cuda_uuids(count) if devices[0].type == "cuda" else [""] * count, chosen)


def _destroy_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
