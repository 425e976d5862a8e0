"""Puts the C++ Strategy between FSDP's backward pass and the process group."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist

from lightning_cgx._backend.native import Native
from lightning_cgx._compression import Activity, Compression, spending
from lightning_cgx._team import Team
from lightning_cgx._torch import ddp, fsdp, parameters, routing
from lightning_cgx._torch.sharding import unsharded_parameters


class ShardedHook:
    """Follows one model that fully_shard has sharded. strategy/replicas/mesh.h says which call it takes."""

    replica: Native

    def __init__(self, model: torch.nn.Module, compression: Compression, team: Team) -> None:
        fsdp.check_release()
        self.on_forward: Callable[[], None] | None = None  # of any sharded module, if it records a graph
        self.after_backward: Callable[[], None] | None = None
        self._native = compression._native
        self._optimizers = parameters.Optimizers(compression._optimizers)
        groups = fsdp.groups_in(model)
        info = _one_mesh(model, [*groups])
        replicas = _replicas_in(info)
        self.takes_reduce_scatter, facts = torch.ops.cgx._route_shards(team.hosts(), replicas)
        compression._options.check(*facts if dist.get_world_size() > 1 else ())
        self._shards, self._has_replicas = len(replicas[0]), len(replicas) > 1
        ranks = [rank for each in replicas for rank in each]
        world = team.subteam(team.world)
        everyone = world if len(ranks) == team.world.size() else team.part(ranks)
        self.twins = team.subteam(info.mesh.get_group(0)) if self._has_replicas else None
        self._ranks = self.twins if self.twins and not self.takes_reduce_scatter else everyone
        # Tensor-parallel ranks hold copies of some weights, which would drift apart under different bits.
        self._timed = world if compression._options.chooses_bits else everyone
        self._describe(model, [*groups])
        self._bind(None)
        self.routing = routing.Routing(groups, everyone)
        self._pending: list[dist.Work] = []
        self._is_in_backward = False
        self._calls = 0  # in this backward pass
        self._members: list[fsdp.Member] = []  # whose gradients are being reduced
        self.is_in_use = self.replica.compresses() or not self.takes_reduce_scatter
        routing.name_gathers(model)
        fsdp.watch_backward(model, self._begin_backward)
        for group in groups:
            fsdp.wrap(group, "pre_forward", functools.partial(self._forward, group))
            fsdp.wrap(group, "post_backward", functools.partial(self._reduce, group))
            if self.is_in_use and self.takes_reduce_scatter:
                fsdp.take_reduce_scatter(group, functools.partial(self._reduce_scatter, group))
            if self.is_in_use and self._has_replicas:
                reduce = _finish_sum if self.takes_reduce_scatter else self._all_reduce
                fsdp.take_all_reduce(group, functools.partial(reduce, group))

    def summary(self) -> str:
        if self.is_in_use or self._ranks.group.size() == 1:
            return self.replica.summary()
        return "cgx: nothing is compressed, as bits is 32 or NVLink joins all the shards"

    def shards(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns each parameter as the replica knows it, with its values."""
        return [(shape, fsdp.padded_shard(member)) for member, shape in self._shapes.items()]

    def _describe(self, model: torch.nn.Module, groups: list[fsdp.Group]) -> None:
        prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
        self._shapes: dict[fsdp.Member, torch.Tensor] = {}  # of the padded shards; they take no memory
        self.names: dict[fsdp.Member, str] = {}
        self._uses: list[tuple[str, torch.Tensor, str]] = []
        gathered = 0
        for group in groups:
            for member in group.fsdp_params:
                size = member.padded_sharded_param_size
                one = torch.empty((), dtype=fsdp.reduce_dtype(member), device=group.device)
                self._shapes[member] = shape = one.expand(size)
                names = [prefixes[module] + name for module, name in fsdp.places_of(member)]
                self._uses += [(fsdp.plain_name(name), shape, "dense") for name in names]
                self.names[member] = fsdp.plain_name(names[0])
                dtype = member.mp_policy.param_dtype or member.sharded_param.dtype
                gathered += fsdp.gathers_in_a_step(group) * self._shards * size.numel() * dtype.itemsize
        # Bytes are counted as an all-reduce's, of which a gather sends half.
        self._exact_bytes = gathered // 2 * self.takes_reduce_scatter

    def _shapes_by_parameter(self) -> dict[int, torch.Tensor]:
        return {id(member.sharded_param): shape for member, shape in self._shapes.items()}

    def _bind(self, earlier: Native | None) -> None:
        for member, shape in self._shapes.items():
            shape.requires_grad_(shape.requires_grad or member.sharded_param.requires_grad)
        self.replica = self._native.bind(
            ranks=self._ranks.native,
            timed=self._timed.native,
            uses=self._uses,
            exact_bytes=self._exact_bytes,
            shards=self._shards,
            reduces_all_shards=self.takes_reduce_scatter,
            earlier=earlier,
        )

    def _forward(self, group: fsdp.Group, pre_forward: Callable[..., object], *args: object) -> object:
        self._is_in_backward &= ddp.is_in_backward()  # one that raised has had no end
        if self.on_forward and torch.is_grad_enabled() and not self._is_in_backward:
            self.on_forward()
        self.routing.see_forward(group)
        return pre_forward(*args)

    def _begin_backward(self) -> None:
        """A reentrant checkpoint runs a pass of its own within this one, whose end is not the round's."""
        if not self._is_in_backward:
            self._is_in_backward, self._calls = True, 0
            ddp.at_end_of_backward(self._await_gradients)

    def _await_gradients(self) -> None:
        """FSDP's own callback comes next. It reduces the root's gradients, and has a GPU wait for all."""
        self._native.turn_to(Activity.GRADIENT_WAIT)
        ddp.at_end_of_backward(self._end_backward)

    def _reduce(self, group: fsdp.Group, post_backward: Callable[..., None], *args: object) -> None:
        if group.reduce_grads:
            self.routing.fill(group)
            self._members = fsdp.members_to_reduce(group)
        with spending(self._native, Activity.GRADIENT_WAIT):  # a GPU waits here for the previous module's
            post_backward(*args)

    def _all_reduce(
        self, owner: fsdp.Group, tensor: torch.Tensor, group: dist.ProcessGroup, op: dist.ReduceOp
    ) -> None:
        work = self._start(tensor, 1)
        # A GPU does all this on a stream beside the backward pass. A CPU can only leave the wait until later.
        is_later = tensor.is_cpu and op == dist.ReduceOp.AVG and ddp.is_in_backward()
        if is_later and fsdp.is_unread_until_backward_ends(owner, self._members, tensor.dtype):
            self._pending.append(work)
            return
        _wait(work)
        _finish_sum(owner, tensor, group, op)

    def _reduce_scatter(
        self,
        owner: fsdp.Group,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
    ) -> None:
        _wait(self._start(input_tensor, self._shards))
        output_tensor.copy_(input_tensor.view(self._shards, -1)[group.rank()])
        if op != dist.ReduceOp.AVG:
            factor = None if op == dist.ReduceOp.SUM else owner.gradient_divide_factor
            output_tensor.mul_(self._shards / (factor or 1))

    def _start(self, tensor: torch.Tensor, copies: int) -> dist.Work:
        if self._calls == 0 and self._has_replicas:
            self.routing.check_replicas(self._ranks)
        self._calls += 1
        shapes = [self._shapes[each] for each in self._members] * copies
        if not all(each.requires_grad for each in shapes):  # it has been unfrozen
            self._bind(self.replica)
        if self._calls == 1:
            self._optimizers.tell(self.replica, self._shapes_by_parameter)
        return dist.Work.unbox(self.replica.reduce(tensor, shapes, self._calls - 1, False))

    def _end_backward(self) -> None:
        pending, self._pending, self._is_in_backward = self._pending, [], False
        _wait(*pending)
        self._native.turn_to(Activity.COMPUTE)
        self.routing.end_backward()
        if self._calls:
            self.replica.end_round()
        if self.after_backward:
            self.after_backward()


def _wait(*works: dist.Work) -> None:
    for work in works:
        work.wait()
        work.get_future().wait()  # which raises its fault


def _finish_sum(
    _owner: fsdp.Group, tensor: torch.Tensor, group: dist.ProcessGroup, op: dist.ReduceOp
) -> None:
    """`tensor` has the mean over the group."""
    if op != dist.ReduceOp.AVG:
        tensor.mul_(group.size())


def _one_mesh(model: torch.nn.Module, groups: list[fsdp.Group]) -> fsdp.MeshInfo:
    """Returns FSDP's description of the mesh that the whole model is sharded over."""
    if names := unsharded_parameters(model):
        raise ValueError(
            f"{names[0]!r} is in no sharded module, so its gradient would not be averaged. "
            "Call fully_shard on the root module too"
        )
    if len(meshes := {each.mesh_info.mesh for each in groups}) != 1:
        raise ValueError(f"Compression needs one mesh for the whole model, and this one has {len(meshes)}")
    return groups[0].mesh_info


def _replicas_in(info: fsdp.MeshInfo) -> list[list[int]]:
    """Returns the ranks of each."""
    ranks = info.mesh.mesh
    return (
        ranks.view(-1, 1).tolist()
        if info.shard_mesh_dim is None
        else ranks.reshape(-1, ranks.size(-1)).tolist()
    )
