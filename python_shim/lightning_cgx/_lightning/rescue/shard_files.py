"""A sharded fit's rescue: a directory with a file for each shard. See strategy/faults/rescue.h."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_cgx._backend import files
from lightning_cgx._compression import log
from lightning_cgx._lightning.hints import Checkpoint
from lightning_cgx._lightning.rescue.file import RescueFile, Save, load_whole, save_with_checksums
from lightning_cgx._run import Run
from lightning_cgx._team import Team
from lightning_cgx._torch import fsdp
from lightning_cgx._torch.drift import local

SHARDS_ENTRY, _VERSION = "lightning_cgx_shards", 1
_VALUES = "lightning_cgx_shard"


class ShardFiles(RescueFile):
    """Each directory holds whole rescues by itself. In it, the lowest living rank of each shard writes."""

    def __init__(self, directory: str, run: Run, mesh: DeviceMesh) -> None:
        super().__init__(directory, run)
        self._mesh, self._number = mesh, 1  # of this start
        self._twins = dist.get_process_group_ranks(mesh.get_group("replicate"))  # which have the same shard

    def claim(self) -> None:
        super().claim()
        lacks = any(set(self._ranks).isdisjoint(each) for each in self._mesh.mesh.flatten(1).T.tolist())
        self._refuse_on_all(
            "the ranks of a replica do not all see it. Put it on a disk that they share" * lacks
        )
        names = _names_in(self.path)
        is_foreign = self.path.is_file() or any(not _rescues_in([each]) for each in names)
        self._refuse_on_all(
            f"{self.path} is not a sharded fit's rescue. Move it, or pass it as ckpt_path" * is_foreign
        )

    def read_newest(self) -> Checkpoint | None:
        checkpoint, start = read(self.path, self._team, self._mesh)
        self._number = start + 1
        return checkpoint

    def write(self, checkpoint: Checkpoint, step: int, mark: int, *, in_background: bool) -> None:
        self._finish_writing()  # to leave this one out would waste the other shards' files
        if not self._lower_twins():
            write = functools.partial(self._write_shard, self._name(step, mark))
            self._write_with(write, _packed(checkpoint), in_background=in_background)

    def write_last(self, step: int, mark: int, dump: Callable[[], Checkpoint | None]) -> None:
        name = self._name(step, mark)
        own = _file_of(self.path, name, self._mesh)
        self._finish_writing()
        self._wait(self._team.native.seconds_to_leave(self._lower_twins()), own.exists)
        if not own.exists():
            if (checkpoint := dump()) is None:
                return
            if self._write_shard(name, functools.partial(save_with_checksums, _packed(checkpoint))):
                log.warning("cgx: saved a shard of step %d in the rescue %s", step, self.path)
        self._await_whole(lambda each: each == name)

    def await_others(self) -> None:
        earlier = self._whole()
        self._await_whole(lambda each: each not in earlier)

    def _await_whole(self, is_awaited: Callable[[str], bool]) -> None:
        seconds = self._team.native.seconds_to_leave(self._ranks) + 1
        self._wait(seconds, lambda: any(map(is_awaited, self._whole())))

    def _whole(self) -> list[str]:
        return [name for name, _, _, is_whole in _rescues_in(_names_in(self.path)) if is_whole]

    def _lower_twins(self) -> list[int]:
        return [each for each in self._lower_ranks if each in self._twins]

    def _name(self, step: int, mark: int) -> str:
        return f"{step}-{self._number}-{mark}-{self.job}-{'x'.join(map(str, _layout_of(self._mesh)))}"

    def _write_shard(self, name: str, save: Save) -> bool:
        path = _file_of(self.path, name, self._mesh)
        try:
            with files.whole_file(path, self._rank) as partial, partial.open("wb") as file:
                save(file)
        except (OSError, RuntimeError) as error:
            return self._give_up(error)
        for each in torch.ops.cgx._outdated_shards(_names_in(self.path), self.job):
            files.remove(self.path / each)
        return True

    def _partials(self) -> list[Path]:
        with contextlib.suppress(FileNotFoundError):  # another rank may be removing the directory
            return list(self.path.glob(".partial*"))
        return []


def read(
    path: Path, team: Team, mesh: DeviceMesh, weights_only: bool | None = False
) -> tuple[Checkpoint | None, int]:
    """Returns this rank's part of the furthest whole rescue, and its start's number. This is a collective."""
    names = {name for each in team.gather(_names_in(path), "the search for a rescue") for name in each}
    rescues, damage = _rescues_in([*names], path, mesh), ""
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
        if all(any(have[rank] for rank in twins) for twins in mesh.mesh.flatten(1).T.tolist()):
            return _complete(own, have, path, team, mesh), start
    if damage:
        raise ValueError(f"cgx: {damage}. Delete {path} to start afresh")
    return None, 0


def _complete(own: Any, have: tuple[bool, ...], path: Path, team: Team, mesh: DeviceMesh) -> Checkpoint:
    """A rank without its file gets it from another replica. What is not sharded is rank 0's, as ever."""
    twins = team.twin_of(mesh.get_group("replicate"))
    if not all(theirs := [have[rank] for rank in dist.get_process_group_ranks(twins)]):
        own = team.broadcast(own, theirs.index(True), "the furthest rescue", twins)
    torch.ops.cgx._check_shards_version(str(path), own[SHARDS_ENTRY]["version"])
    common = {name: each for name, each in own.items() if name not in own[SHARDS_ENTRY]["own"]}
    return own | team.broadcast(common, 0, "the furthest rescue")


def unpacked(checkpoint: Checkpoint, module: nn.Module) -> Checkpoint:
    """Makes sharded tensors of this rank's values again. They stay on the CPU."""
    from torch.distributed.tensor import DTensor

    fsdp.reshard(module)
    meshes = [each.device_mesh for each in module.parameters() if isinstance(each, DTensor)]

    def unpack(value: Any) -> object:
        if not (isinstance(value, dict) and _VALUES in value):
            return value
        mesh = next(each for each in meshes if each.mesh_dim_names == value["mesh"])
        form = {"shape": torch.Size(value["shape"]), "stride": value["stride"]}
        return DTensor.from_local(value[_VALUES], mesh, value["placements"], **form).cpu()

    return _map(checkpoint, unpack)


def _packed(checkpoint: Checkpoint) -> Checkpoint:
    """A DTensor's mesh is of this start's ranks, so only the names of its dimensions are kept."""
    packed, own = {}, {"state_dict", "optimizer_states"}

    def pack(entry: str, value: Any) -> object:
        if not (isinstance(value, torch.Tensor) and hasattr(value, "placements")):
            return value
        own.add(entry)
        tensor: Any = value
        layout = {"mesh": tensor.device_mesh.mesh_dim_names, "placements": tensor.placements}
        return {_VALUES: local(value), **layout, "shape": tuple(value.shape), "stride": value.stride()}

    for name, each in checkpoint.items():
        packed[name] = _map(each, functools.partial(pack, name))
    return packed | {SHARDS_ENTRY: {"version": _VERSION, "own": sorted(own)}}


def _map(value: Any, convert: Callable[[Any], object]) -> Any:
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


def _layout_of(mesh: DeviceMesh) -> list[int]:
    return [*mesh.shape, 1][1:3]


def _file_of(path: Path, name: str, mesh: DeviceMesh) -> Path:
    _, shard, part, *_ = *(mesh.get_coordinate() or ()), 0
    return path / f"{name}.{shard * _layout_of(mesh)[1] + part}"


def _names_in(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return [each for each in os.listdir(path) if not each.startswith(".")]
    return []


def _rescues_in(
    names: list[str], path: Path | None = None, mesh: DeviceMesh | None = None
) -> list[tuple[str, int, int, bool]]:
    """Refuses one that `mesh` cannot take."""
    return torch.ops.cgx._sharded_rescues(str(path), names, _layout_of(mesh) if mesh else [])
