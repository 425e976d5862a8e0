"""The process groups of a run."""

import weakref
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from lightning_cgx._backend import groups
from lightning_cgx._backend.purpose import purpose

_T = TypeVar("_T")

# Groups outlive a run, so that a process's later runs need not make them again.
_twins: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()
_parts: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], dist.ProcessGroup]]
_parts = weakref.WeakKeyDictionary()


def cgx_group(group: dist.ProcessGroup | None = None) -> dist.ProcessGroup:
    """Returns `group` if its backend is ours, and else a group of the same ranks. All of them must call."""
    group = group or dist.distributed_c10d._get_default_group()
    if groups.NAME in dist.get_backend(group):
        return group
    if group not in _twins:
        ranks = dist.get_process_group_ranks(group)
        _twins[group] = new_group(ranks, None, is_part=len(ranks) < dist.get_world_size())
    return _twins[group]


def new_group(ranks: list[int], timeout: timedelta | None, *, is_part: bool = True) -> dist.ProcessGroup:
    group = dist.new_group(ranks, timeout, groups.NAME, use_local_synchronization=is_part)
    assert isinstance(group, dist.ProcessGroup)
    return group


def part_of_world(ranks: list[int], timeout: timedelta | None = None) -> dist.ProcessGroup:
    """All of those ranks must call."""
    known = _parts.setdefault(cgx_group(), {})
    if tuple(ranks) not in known:
        known[tuple(ranks)] = new_group(ranks, timeout)
    return known[tuple(ranks)]


def ranks_of_own_host() -> list[int]:
    """On a single host each rank is alone."""
    hosts, rank = torch.ops.cgx._hosts(cgx_group().boxed()), dist.get_rank()
    return next(each for each in hosts if rank in each) if len(hosts) > 1 else [rank]


class Team:
    """All ranks must make one, and call its methods alike."""

    def __init__(self, timeout: timedelta | None = None, host: list[int] | None = None) -> None:
        """`host` has the ranks that keep together, if hosts train apart."""
        self.world = cgx_group()
        self.host = part_of_world(host, timeout) if host else self.world
        self.is_first = self.world.rank() == 0
        # With min_ranks, these ranks may be only some of the launch. Each keeps its rank in that as its seat.
        self.seats, self.launch_size = list(range(self.world.size())), self.world.size()
        self.native = torch.classes.cgx._Team(self.world.boxed(), self.host.boxed())

    @property
    def seat(self) -> int:
        return self.seats[self.world.rank()]

    def gather(self, own: _T, what: str, *, within_host: bool = False) -> list[_T]:
        """`what` names the call in errors."""
        group = self.host if within_host else self.world
        gathered = [own] * group.size()
        with purpose(what, what):
            dist.all_gather_object(gathered, own, group)
        return gathered

    def gather_on_first(self, own: _T, what: str) -> list[_T]:
        """The other ranks get an empty list."""
        gathered = [own] * self.world.size() if self.world.rank() == 0 else None
        with purpose(what, what):
            dist.gather_object(own, gathered, group=self.world, group_dst=0)
        return gathered or []

    def broadcast(self, own: _T, source: int, what: str, *, within_host: bool = False) -> _T:
        box, group = [own], self.host if within_host else self.world
        with purpose(what, what):
            dist.broadcast_object_list(box, group=group, group_src=source, device=torch.device("cpu"))
        return box[0]
