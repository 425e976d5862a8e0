"""A sharded fit's rescue: a directory with a file for each shard. See strategy/rescue/rescue.h."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_cgx._backend.native import Native
from lightning_cgx._compression import log
from lightning_cgx._lightning.hints import Checkpoint
from lightning_cgx._lightning.rescue.file import RescueFile, load_whole
from lightning_cgx._team import Team
from lightning_cgx._torch import fsdp
from lightning_cgx._torch.drift import local

SHARDS_ENTRY, _VERSION = "lightning_cgx_shards", 1
_VALUES = "lightning_cgx_shard"


class ShardFiles(RescueFile):
    _what = "a shard of step"

    def __init__(self, directory: str, team: Team, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        super().__init__(directory, team)

    def read_newest(self) -> Checkpoint | None:
        checkpoint, start = read(self.path, self._team, self._mesh)
        self._writers.follow_start(start)
        return checkpoint

    def _make_writers(self) -> Native:
        twins, (_, tensor_size) = _twins_in(self._mesh), _layout_of(self._mesh)
        return torch.ops.cgx._shard_writers(self._team.native, str(self.path), twins, tensor_size)

    def _save(self, checkpoint: Checkpoint, file: BinaryIO) -> None:
        super()._save(_packed(checkpoint), file)


def read(
    path: Path, team: Team, mesh: DeviceMesh, weights_only: bool | None = False
) -> tuple[Checkpoint | None, int]:
    """Returns this rank's part of the furthest whole rescue, and its start's number. This is a collective."""
    names = {name for each in team.gather(_names_in(path), "the search for a rescue") for name in each}
    rescues, damage = torch.ops.cgx._sharded_rescues(str(path), [*names], _layout_of(mesh)), ""
    for name, step, start, is_whole in rescues:
        if not is_whole:
            if team.is_first:
                log.warning(
                    "cgx: the rescue %s lacks some shards of step %d, so that is passed over", path, step
                )
            continue
        own, own_damage = load_whole(_file_of(path, name, mesh), team.world.rank(), weights_only)
        have, damages = zip(
            *team.gather((own is not None, own_damage), "the search for a rescue"), strict=True
        )
        if any(damages) and team.is_first:
            log.warning("cgx: %s", max(damages))
        damage = damage or max(damages)
        if all(any(have[rank] for rank in twins) for twins in _twins_in(mesh)):
            return _complete(own, have, path, team, mesh), start
    if damage:
        raise ValueError(f"cgx: {damage}. Delete {path} to start afresh")
    return None, 0


def _complete(
    own: Checkpoint | None, have: tuple[bool, ...], path: Path, team: Team, mesh: DeviceMesh
) -> Checkpoint:
    """A rank without its file gets it from another replica. What is not sharded is rank 0's, as ever."""
    twins = team.subteam(mesh.get_group("replicate")).group
    if not all(theirs := [have[rank] for rank in dist.get_process_group_ranks(twins)]):
        own = team.broadcast(own, theirs.index(True), "the furthest rescue", twins)
    assert own is not None
    torch.ops.cgx._check_shards_version(str(path), own[SHARDS_ENTRY]["version"])
    common = {name: each for name, each in own.items() if name not in own[SHARDS_ENTRY]["own"]}
    return own | team.broadcast(common, 0, "the furthest rescue")


def unpacked(checkpoint: Checkpoint, module: nn.Module) -> Checkpoint:
    """Makes sharded tensors of this rank's values again. They stay on the CPU."""
    from torch.distributed.tensor import DTensor

    fsdp.reshard(module)
    meshes = [each.device_mesh for each in module.parameters() if isinstance(each, DTensor)]

    def unpack(value: object) -> object:
        if not (isinstance(value, dict) and _VALUES in value):
            return value
        mesh = next(each for each in meshes if each.mesh_dim_names == value["mesh"])
        form = {"shape": torch.Size(value["shape"]), "stride": value["stride"]}
        return DTensor.from_local(value[_VALUES], mesh, value["placements"], **form).cpu()

    return {name: _map(each, unpack) for name, each in checkpoint.items()}


def _packed(checkpoint: Checkpoint) -> Checkpoint:
    """A DTensor's mesh is of this start's ranks, so only the names of its dimensions are kept."""
    from torch.distributed.tensor import DTensor

    packed, own = {}, {"state_dict", "optimizer_states"}

    def pack(entry: str, value: object) -> object:
        if not isinstance(value, DTensor):
            return value
        own.add(entry)
        layout = {"mesh": value.device_mesh.mesh_dim_names, "placements": value.placements}
        return {_VALUES: local(value), **layout, "shape": tuple(value.shape), "stride": value.stride()}

    for name, each in checkpoint.items():
        packed[name] = _map(each, functools.partial(pack, name))
    return packed | {SHARDS_ENTRY: {"version": _VERSION, "own": sorted(own)}}


def _map(value: object, convert: Callable[[object], object]) -> object:
    if (converted := convert(value)) is not value:
        return converted
    if isinstance(value, dict):
        result = copy.copy(value)  # a module's state has the versions of its parts in an attribute
        for key, each in value.items():
            result[key] = _map(each, convert)
        return result
    if type(value) is list:
        return [_map(each, convert) for each in value]
    if type(value) is tuple:
        return tuple(_map(each, convert) for each in value)
    return value


def _twins_in(mesh: DeviceMesh) -> list[list[int]]:
    """Returns the ranks that hold each shard."""
    return mesh.mesh.flatten(1).T.tolist()


def _layout_of(mesh: DeviceMesh) -> list[int]:
    return [*mesh.shape, 1][1:3]


def _file_of(path: Path, name: str, mesh: DeviceMesh) -> Path:
    _, shard, part, *_ = *(mesh.get_coordinate() or ()), 0
    return path / f"{name}.{shard * _layout_of(mesh)[1] + part}"


def _names_in(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return [each for each in os.listdir(path) if not each.startswith(".")]
    return []
