"""A model that fully_shard has sharded, as a Run sees it."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_cgx._backend.native import Native
from lightning_cgx._compression import Compression
from lightning_cgx._team import Subteam, Team
from lightning_cgx._torch import fsdp, parameters, sharding, stand_in
from lightning_cgx._torch.drift import Drift
from lightning_cgx._torch.model import Model
from lightning_cgx._torch.sharded_hook import ShardedHook


class ShardedModel(Model):
    def __init__(
        self, module: nn.Module, compression: Compression, team: Team, mesh: DeviceMesh | None = None
    ) -> None:
        """`mesh` is that of a strategy's Layout."""
        self.reference, self.hook = weakref.ref(module), ShardedHook(module, compression, team)
        self.hook.after_backward = self._end_backward
        self.trained = list(module.parameters())
        self._groups = list(fsdp.groups_in(module))
        exempt = parameters.renormalised(module)
        self._names = {
            each: name for each, name in self.hook.names.items() if each.sharded_param not in exempt
        }
        self._mesh, self._compression, self._team = mesh, compression, team
        self._host: Subteam | None = None  # while the replicas train apart
        own = team.subteam(mesh.get_group("replicate")) if mesh else self.hook.twins
        self.twins = own or team.part([dist.get_rank()])

    @functools.cached_property
    def drift(self) -> Drift:  # type: ignore[override]
        """Is made late, as a program may give the parameters their values after register_hook."""
        twins = self.twins_within(self._host) if self._host else self.twins
        return Drift(twins, weakref.WeakMethod(self._compared), self._compression)

    @property
    def replica(self) -> Native:  # type: ignore[override]
        return self.hook.replica

    def module(self) -> nn.Module:
        module = self.reference()
        assert module is not None
        return module

    def ranks_in_average(self) -> int:
        return (self._host.group if self._host else self._team.world).size()

    def keep_within(self, host: Subteam | None) -> None:
        if host != self._host:
            self._host = host
            self.hook.routing.keep_within(host)
            vars(self).pop("drift", None)

    def twins_within(self, host: Subteam) -> Subteam:
        return self._team.part([dist.get_rank()])

    def share_state(self, *, parameters: bool) -> None:
        fsdp.reshard(self.module())  # whole weights that a pass has left would be old
        if parameters and self._mesh:
            sharding.share_first_weights(self.module(), self._mesh)

    def shards(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return self.hook.shards()

    def begin_backward(self) -> bool:
        """The ranks of a replica mix gradients in every pass, and the replicas only in a step's last."""
        self.has_reduced = False
        if self.apart:
            self.apart.follow_shards()
        return True

    @contextlib.contextmanager
    def discarding_gradients(self, is_void: torch.Tensor | None = None) -> Iterator[None]:
        members = (member for group in self._groups for member in group.fsdp_params)
        gathered = [each._unsharded_param for each in members if hasattr(each, "_unsharded_param")]
        uses = self.hook.routing.using_nothing() if is_void is None else contextlib.nullcontext()
        with uses, stand_in.discarding_gradients(gathered, is_void, []):
            yield

    def take_buffers_from(self, rank: int) -> None:
        """FSDP leaves each rank its own buffers."""

    def _end_backward(self) -> None:
        self.has_reduced = self._groups[0].reduce_grads and self._groups[0].all_reduce_grads
        self.drift.native.count_reduction()

    def _compared(self) -> list[tuple[str, torch.Tensor, bool]]:
        named = ((name, member.sharded_param) for member, name in self._names.items())
        return [(name, each, True) for name, each in named if each.requires_grad]
