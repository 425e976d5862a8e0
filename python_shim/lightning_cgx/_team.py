"""The process groups of a run. No other file keeps one, or makes any but the default group."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_cgx._backend import groups
from lightning_cgx._backend.native import Native
from lightning_cgx._backend.purpose import purpose

MESH_DIMENSIONS = ("replicate", "shard", "tensor_parallel")

_T = TypeVar("_T")

# These outlive a run, so that later runs need not make them again, and find their models on the same mesh.
_twins: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()
_parts: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], dist.ProcessGroup]]
_meshes: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[torch.Size, str], DeviceMesh]]
_parts, _meshes = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Generation:
    """The processes that train together. With min_ranks, they may be only some of the launch."""

    number: int
    seats: list[int]  # the rank that each has in the launch
    launch_size: int


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a sharded model lies on the ranks."""

    mesh: DeviceMesh
    summary: str

    @classmethod
    def plan(cls, device: torch.device, shard_size: int | None, tensor_size: int) -> "Layout":
        """Without a `shard_size`, each host holds a replica. This is a collective."""
        replicas, summary = torch.ops.cgx._plan_mesh(_twin_of(None).boxed(), shard_size, tensor_size)
        ranks = torch.tensor(replicas, device="cpu").view(len(replicas), -1, tensor_size).squeeze(2)
        known = _meshes.setdefault(_twin_of(None), {})
        if (key := (ranks.shape, device.type)) not in known:
            known[key] = DeviceMesh(device.type, ranks, mesh_dim_names=MESH_DIMENSIONS[: ranks.dim()])
        return cls(known[key], summary)

    def own_replica(self) -> list[int]:
        return self.mesh.mesh[self.mesh.get_local_rank("replicate")].flatten().tolist()

    def sampler_arguments(self) -> dict[str, int]:
        """The ranks of one tensor-parallel group get the same samples."""
        mesh = self.mesh
        replica, shard, *_ = mesh.get_coordinate() or ()
        return {"num_replicas": mesh.size(0) * mesh.size(1), "rank": replica * mesh.size(1) + shard}


@dataclasses.dataclass(frozen=True)
class Subteam:
    """Some ranks of a Team. An object that makes calls among them keeps this, and never their group."""

    team: "Team"
    scope: int
    native: Native = dataclasses.field(compare=False)

    @property
    def group(self) -> dist.ProcessGroup:
        return self.team._groups[self.scope]


class Team:
    """Lasts for one generation. All ranks must make one, and call its methods alike."""

    def __init__(
        self,
        world: dist.ProcessGroup | None = None,
        *,
        timeout: timedelta | None = None,
        trains_apart: bool = False,
        layout: Layout | None = None,
        generation: Generation | None = None,
    ) -> None:
        self.world = self.host = _twin_of(world)
        self.is_first, size = self.world.rank() == 0, self.world.size()
        self.generation = generation or Generation(0, list(range(size)), size)
        self.seat = self.generation.seats[self.world.rank()]
        if trains_apart:
            self.host = self._part(layout.own_replica() if layout else self._own_host(), timeout)
        self.native = torch.classes.cgx._Team(self.world.boxed(), self.host.boxed(), self.generation.number)
        self._groups: dict[int, dist.ProcessGroup] = {}  # by scope
        for group in filter(_is_ours, layout.mesh.get_all_groups() if layout else ()):
            self.subteam(group)  # so that whoever waits there hears of this rank's failure

    def subteam(self, group: dist.ProcessGroup) -> Subteam:
        """Only its ranks must call. If it has another backend, they get a twin of it with ours."""
        native = self.native.add((twin := _twin_of(group)).boxed())
        self._groups[native.scope()] = twin
        return Subteam(self, native.scope(), native)

    def part(self, ranks: list[int]) -> Subteam:
        """Only those ranks must call."""
        return self.subteam(self._part(ranks, None))

    def disband(self) -> None:
        """Once the next generation has taken over."""
        self.native.disband()
        self._groups.clear()
        del self.world, self.host

    def hosts(self) -> list[list[int]]:
        """Returns the ranks of each."""
        return torch.ops.cgx._hosts(self.world.boxed())

    def gather(self, own: _T, what: str, *, within_host: bool = False) -> list[_T]:
        """`what` names the call in errors."""
        group = self.host if within_host else self.world
        gathered = [own] * group.size()
        with purpose(what, what):
            dist.all_gather_object(gathered, own, group)
        return gathered

    def gather_on_first(self, own: _T, what: str) -> list[_T]:
        """The other ranks get an empty list."""
        gathered = [own] * self.world.size() if self.is_first else None
        with purpose(what, what):
            dist.gather_object(own, gathered, group=self.world, group_dst=0)
        return gathered or []

    def broadcast(self, own: _T, source: int, what: str, group: dist.ProcessGroup | None = None) -> _T:
        """`source` counts within the group."""
        box = [own]
        with purpose(what, what):
            dist.broadcast_object_list(
                box, group=group or self.world, group_src=source, device=torch.device("cpu")
            )
        return box[0]

    def _part(self, ranks: list[int], timeout: timedelta | None) -> dist.ProcessGroup:
        known = _parts.setdefault(self.world, {})
        if tuple(ranks) not in known:
            known[tuple(ranks)] = _new_group(ranks, timeout, is_part=True)
        return known[tuple(ranks)]

    def _own_host(self) -> list[int]:
        """On a single host each rank is alone."""
        hosts, rank = self.hosts(), dist.get_rank()
        return next(each for each in hosts if rank in each) if len(hosts) > 1 else [rank]


@contextlib.contextmanager
def endless_barrier() -> Iterator[None]:
    """Waits for prepare_data however long it takes. Lightning's would also wait for a rank that is lost."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    group = _new_group(None, timedelta(days=365), is_part=False)
    try:
        yield
    finally:
        with purpose("the wait for prepare_data"):
            dist.all_reduce(torch.zeros(1), group=group)  # a barrier might start NCCL
        dist.destroy_process_group(group)


def _is_ours(group: dist.ProcessGroup) -> bool:
    return groups.NAME in dist.get_backend(group)


def _twin_of(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    group = group or dist.distributed_c10d._get_default_group()
    if _is_ours(group):
        return group
    if group not in _twins:
        ranks = dist.get_process_group_ranks(group)
        _twins[group] = _new_group(ranks, None, is_part=len(ranks) < dist.get_world_size())
    return _twins[group]


def _new_group(ranks: list[int] | None, timeout: timedelta | None, *, is_part: bool) -> dist.ProcessGroup:
    group = dist.new_group(ranks, timeout, groups.NAME, use_local_synchronization=is_part)
    assert isinstance(group, dist.ProcessGroup)
    return group
