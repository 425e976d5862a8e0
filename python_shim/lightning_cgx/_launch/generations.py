"""Drives the C++ Quorum, and makes the process group of each generation. See strategy/quorum/quorum.h."""

import dataclasses
import enum
import functools
import itertools
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypedDict

import torch
import torch.distributed as dist

from lightning_cgx._backend import ending, files, groups
from lightning_cgx._launch import roll_call
from lightning_cgx._launch.roll_call import Place
from lightning_cgx._team import Generation, Team

_TIME_TO_CONNECT = timedelta(seconds=30)  # to a store that is being served already

_fits = itertools.count()  # a process that returns must not take another fit of the script for its own


class Admission(enum.IntEnum):
    """As Quorum::Admission."""

    WAITING = 0
    SEATED = 1
    OVER = 2


class Greeting(TypedDict, total=False):
    """What a process that returns is told."""

    loggers: list[int | None]  # their versions
    model: int  # its digest
    ranks: Sequence[
        tuple[dict[str, object], dict[str, str]]
    ]  # each one's Place, and its libraries' variables


class Generations:
    """Lasts for one fit. To make one opens this rank's door."""

    def __init__(self, place: Place, min_ranks: int, timeout: timedelta) -> None:
        self.launch, self._timeout = place, timeout
        job = f"{place.main_port} {place.world_size} {next(_fits)}"
        self.native = torch.classes.cgx._Quorum(
            job, place.global_rank, place.world_size, min_ranks, place.main_address, place.main_port
        )
        self.is_late = False  # this process has come back to a fit that is under way
        self.greeting: Greeting = {}
        self._processes: list[tuple[str, int]] = []  # each member's host and id
        self._has_group = False

    def find_place(self, call_roll: Callable[..., Place]) -> Place:
        """A process that is late gets the place that its rank had, and a process group to itself."""
        try:
            self.launch = call_roll(is_moot=functools.partial(self.native.is_late, 0))
        except RuntimeError:
            if not self.native.is_late(1):
                raise
            self.is_late, self.greeting = True, json.loads(self.native.greeting())
            place, variables = self.greeting["ranks"][self.launch.global_rank]
            self.launch = Place(**place)
            dist.init_process_group(groups.NAME, store=dist.HashStore(), rank=0, world_size=1)
            roll_call.job.library_variables, roll_call.job.made_group = variables, True
        return self.launch

    def begin(self, team: Team, greeting: Greeting) -> None:
        """Rank 0's `greeting` is for all processes that return."""
        place = dataclasses.asdict(dataclasses.replace(self.launch, summary="", warning=""))
        own = self.native.process(), (place, roll_call.job.library_variables)
        processes, ranks = zip(*team.gather(own, "the ranks' places in the launch"), strict=True)
        self.greeting = team.broadcast(greeting, 0, "the greeting") | {"ranks": ranks}
        self.native.begin(team.world.boxed(), processes, json.dumps(self.greeting))
        self._has_group = True
        self.settle(team)

    def regroup(self, *, admits: bool) -> tuple[bool, str]:
        """Returns whether this process has a seat in the next generation, and why there is none, if so."""
        world = dist.group.WORLD
        return self.native.regroup(world.boxed() if world and self._has_group else None, admits)

    def drop_groups(self) -> None:
        self._has_group = False
        torch.ops.cgx._break_groups_after_fault()
        if dist.is_initialized():
            dist.destroy_process_group()

    def make_group(self, device: torch.device) -> tuple[Place, Generation]:
        """Returns this process's place in it, and whose it is."""
        self.drop_groups()
        members = self.native.members()
        rank, hook = members.index(self.launch.global_rank), sys.excepthook
        dist.distributed_c10d._world.group_count = 0  # an attempt that has failed has taken the group's name
        with ending.starting_up(self):
            dist.init_process_group(
                groups.NAME,
                store=self._open_store(rank),
                rank=rank,
                world_size=len(members),
                timeout=self._timeout,
                device_id=None if device.type == "cpu" else device,
            )
        sys.excepthook, self._has_group = hook, True  # torch would wrap it once more each time
        place = dataclasses.replace(self.launch, global_rank=rank, world_size=len(members))
        return place, Generation(self.native.generation(), members, self.launch.world_size)

    def settle(self, team: Team) -> str:
        """Returns who has been lost or taken back since the last call."""
        files.fence = self.native.confirm_seat
        processes = team.gather((socket.gethostname(), os.getpid()), "the ranks' hosts")
        lost = set(self._processes) - set(processes)
        roll_call.job.lost |= {process for host, process in lost if host == socket.gethostname()}
        self._processes = processes
        return self.native.settle([host for host, _ in processes])

    def close(self) -> None:
        files.fence = files.no_fence
        self.native.close()

    # These two make it an ending.StartupMonitor.
    def fault(self, _has_failed: bool) -> str | None:
        return self.native.find_obstacle()

    def leave(self, _failure: str | None) -> None:
        """The next election tells the others."""

    def _open_store(self, rank: int) -> dist.Store:
        if rank == 0:
            server = dist.TCPStore("localhost", 0, None, True, self._timeout, wait_for_workers=False)
            self.native.serve_store(server.port)
            return server
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not (store := self.native.find_store())[1]:
            is_late = time.monotonic() > deadline
            if obstacle := self.fault(False) or (is_late and "its first rank has not come in time"):
                raise dist.DistBackendError(f"cgx: cannot create a group: {obstacle}")
            time.sleep(0.02)
        client = ending.run_watched([], dist.TCPStore, *store, None, False, _TIME_TO_CONNECT)
        client.set_timeout(self._timeout)
        return client
