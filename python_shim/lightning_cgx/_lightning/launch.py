"""The part of CgxStrategy that starts the job. DDPStrategy assumes equal nodes; this asks the roll call."""

import atexit
import contextlib
import functools
import operator
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_only

from lightning_cgx._backend import groups, variables
from lightning_cgx._backend.purpose import purpose
from lightning_cgx._launch import roll_call
from lightning_cgx._launch.environment import Environment, answers
from lightning_cgx._launch.generations import Generations
from lightning_cgx._launch.roll_call import Gpus, Place
from lightning_cgx._lightning import ddp_arguments
from lightning_cgx._lightning.private import strategies

StartMethod = Literal["popen", "spawn", "fork", "forkserver"]


class Launch(strategies.StrategyBase):
    _environment_class: type[Environment]  # the flavour's CgxEnvironment

    parallel_devices: Any
    _cluster_environment: Any = None
    _requested_devices: list[torch.device] | None = None
    _spawn_variables: dict[str, str] | None = None
    _environment_has_counts = False
    _tells_rank = False
    _seat: Place | None = None  # from the roll call
    _generations: Generations | None = None  # during a fit with min_ranks
    _is_quiet = False  # it has no seat in that fit, and so is not its first rank, whatever its number

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: timedelta | None = dist.default_pg_timeout,
        start_method: StartMethod = "popen",
        **kwargs: Any,
    ) -> None:
        ddp_arguments.check_launch(process_group_backend, timeout, start_method)
        self._group_timeout = timeout or dist.default_pg_timeout
        self._spawn_method = None if start_method == "popen" else start_method
        backend = process_group_backend or groups.NAME
        super().__init__(process_group_backend=backend, timeout=timeout, start_method=start_method, **kwargs)
        ddp_arguments.check_wrapper(
            self._arguments_for_ddp(), for_trainer=isinstance(self, strategies.TrainerBase)
        )

    def _set_environment(self, environment: Any) -> None:
        # Given none, the Trainer would build its own for Slurm, which refuses `--ntasks`.
        self._has_default_environment = environment is None
        self._cluster_environment = self._environment_class() if environment is None else environment

    cluster_environment: Any = property(operator.attrgetter("_cluster_environment"), _set_environment)

    def _make_way_for_plugin(self) -> None:
        """Lightning refuses an environment among the plugins if the strategy has one."""
        if self._has_default_environment and not self._environment_has_counts:
            self._cluster_environment = None

    @property
    def num_nodes(self) -> int:
        place = self._place()
        return place.num_nodes if place else super().num_nodes

    @num_nodes.setter
    def num_nodes(self, num_nodes: int) -> None:
        super(Launch, type(self)).num_nodes.fset(self, num_nodes)

    @property
    def global_rank(self) -> int:
        return self._seat.global_rank if self._seat else super().global_rank

    @property
    def world_size(self) -> int:
        return self._seat.world_size if self._seat else super().world_size

    @property
    def is_global_zero(self) -> bool:
        return not self._is_quiet and (self._seat.global_rank if self._seat else super().global_rank) == 0

    @property
    def num_processes(self) -> int:
        place = self._place()
        return place.local_world_size if place else super().num_processes

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices
        if devices[0].type == "cpu":
            return devices[0]
        place = self._place()
        if place and place.device_index is not None:
            return torch.device(devices[0].type, place.device_index)
        return devices[self.local_rank % len(devices)]  # a guess, until the roll call

    def setup_environment(self) -> None:
        if self._spawn_variables:
            os.environ.update(self._spawn_variables, MASTER_PORT=str(self.cluster_environment._chosen_port))
        self._is_quiet = False
        if not (self._seat and dist.is_initialized() and dist.get_world_size() == self._seat.world_size):
            self._call_roll()
        self._export_library_variables()
        with roll_call.starting_up():
            super().setup_environment()
        self._replace_endless_barrier(_endless_barrier)
        torch.ops.cgx._keep_plain_calls_exact()  # metrics are never compressed, whatever the variables say

    def _export_library_variables(self) -> None:
        chosen = variables.unset_among(roll_call.job.library_variables)
        if self._works_after_launch and self.root_device.type != "cpu":
            # NCCL reads its variables once, at the first collective on a GPU, which may be yet to come.
            os.environ.update({name: chosen[name] for name in chosen if name.startswith("NCCL_")})
        roll_call.job.export(variables.unset_among(chosen))

    def _place(self) -> Place | None:
        """Returns None as long as only Lightning's own arithmetic is to be had."""
        return self._seat or (self.cluster_environment._place() if self._environment_has_counts else None)

    def _settle_ranks(self) -> None:
        environment = self.cluster_environment
        if not isinstance(environment, Environment):
            # One that knows of no other process, as LightningEnvironment, waits to be told its rank.
            self._tells_rank |= not environment.creates_processes_externally or environment.world_size() <= 1
            if self._tells_rank and not self._seat:
                environment.set_global_rank(self.node_rank * self.num_processes + self.local_rank)
                environment.set_world_size(self.num_nodes * self.num_processes)
        elif not self._seat:
            environment._set_counts(len(self.parallel_devices or [None]), super().num_nodes)
            self._environment_has_counts = True
            if environment._read().is_refused():
                environment._call_roll(Gpus(), roll_call.DEFAULT_TIMEOUT)  # tells the others, and raises
        self._keep_quiet(self._is_quiet)

    def _keep_quiet(self, is_quiet: bool) -> None:
        self._is_quiet = is_quiet
        rank_zero_only.rank = self.global_rank or int(is_quiet)  # type: ignore[attr-defined]

    def _sit(self, seat: Place) -> None:
        self._seat = seat
        if isinstance(self.cluster_environment, Environment):
            self.cluster_environment._seat = seat

    def _prepare_launch(self) -> str | None:
        """Returns multiprocessing's start method, or None if the processes are not to be spawned."""
        environment = self.cluster_environment
        if isinstance(environment, Environment) and environment._place().world_size > 1:
            roll_call.drop_group_of_one()
            if not environment._place().starts_others:  # a launcher has started them
                return None
        method = self._notebooks_method() if roll_call.is_interactive() else self._spawn_method
        if method and isinstance(environment, Environment):
            self._spawn_variables = environment._self_launch_variables()
        return method

    def _notebooks_method(self) -> str | None:
        """A notebook has no script that other processes could run or import, so they must be forked."""
        if self._spawn_method not in (None, "fork"):
            raise ValueError(
                f"start_method={self._spawn_method!r} cannot work in a notebook or at a prompt. "
                "Leave it out, and the processes are forked."
            )
        starts_others = self.num_processes > 1 and not self.cluster_environment.creates_processes_externally
        return "fork" if starts_others else self._spawn_method

    def _call_roll(self) -> None:
        self._seat = None
        self.parallel_devices = self._requested_devices = devices = (
            self._requested_devices or self.parallel_devices
        )
        self._settle_ranks()
        call = functools.partial(
            self._own_environment()._call_roll, self._gpus(devices), self._roll_call_timeout()
        )
        self._sit(seat := self._generations.find_place(call) if self._generations else call())
        self._keep_quiet(bool(self._generations and self._generations.is_late))
        # One entry per process of this host, as Lightning expects. Each index is as its own process counts.
        self.parallel_devices = [
            devices[0] if index < 0 else torch.device(devices[0].type, index) for index in seat.local_devices
        ]
        rank_zero_info(seat.summary)
        if seat.warning:
            roll_call.log.warning(seat.warning)

    def _roll_call_timeout(self) -> timedelta:
        # Before a second Trainer a rank may be late for the same good reasons as before any collective.
        is_chosen = self._group_timeout != dist.default_pg_timeout
        return self._group_timeout if is_chosen or dist.is_initialized() else roll_call.DEFAULT_TIMEOUT

    def _own_environment(self) -> Environment:
        """Returns the environment, or one of ours that gives the same answers."""
        given = self.cluster_environment
        if isinstance(given, Environment):
            return given
        names = ["global_rank", "world_size", "local_rank"]
        names += ["main_address", "main_port"] if given.world_size() > 1 else []
        names += ["device_index"] if hasattr(given, "device_index") else []
        environment = Environment(**answers(given, names))
        environment._set_counts(len(self.parallel_devices), super().num_nodes)
        return environment

    def _gpus(self, devices: list[torch.device]) -> Gpus:
        if devices[0].type == "cpu":
            return Gpus()
        chosen = [device.index or 0 for device in devices]
        count = self.accelerator.auto_device_count()
        return Gpus(roll_call.cuda_uuids(count) if devices[0].type == "cuda" else [""] * count, chosen)

    def _make_group(self) -> None:
        if dist.is_initialized() or not self._seat:
            return
        roll_call.make_group(self._seat, self.process_group_backend, self._group_timeout, self.root_device)
        if self.root_device.type != "cpu":
            atexit.register(_destroy_group)  # NCCL warns of a group that is left to the interpreter


@contextlib.contextmanager
def _endless_barrier() -> Iterator[None]:
    """Waits for prepare_data however long it takes. Lightning's would also wait for a rank that is lost."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    group: Any = dist.new_group(backend=groups.NAME, timeout=timedelta(days=365))
    try:
        yield
    finally:
        with purpose("the wait for prepare_data"):
            dist.all_reduce(torch.zeros(1), group=group)  # a barrier might start NCCL
        dist.destroy_process_group(group)


def _destroy_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
