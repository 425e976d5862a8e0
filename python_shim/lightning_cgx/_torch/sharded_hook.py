"""Puts the C++ Strategy between FSDP's backward pass and the process group."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist

from lightning_cgx._compression import Activity, spending
from lightning_cgx._backend.groups import NAME
from lightning_cgx._team import cgx_group
from lightning_cgx._torch import ddp, fsdp, parameters


class ShardedHook:
    """Follows one model that fully_shard has sharded.

    If each replica lies within a host, this takes the place of the all-reduce between the replicas. Otherwise
    it takes that of the reduce-scatter, and averages whole gradients over all replicas and shards at once.
    """

    replica: Any = None
    _group: Any

    def __init__(self, model: torch.nn.Module, owner: Any) -> None:
        fsdp.check_release()
        self._native = owner._native
        self._optimizers = parameters.Optimizers(weakref.WeakMethod(owner._find_optimizers))
        modules = [each for each in fsdp.sharded_modules(model) if fsdp.groups_of(each)]
        groups = [group for each in modules for group in fsdp.groups_of(each)]
        info = _one_mesh(model, groups)
        replicas = _replicas_in(info)
        host_of = {rank: host[0] for host in torch.ops.cgx._hosts(cgx_group().boxed()) for rank in host}
        spans_hosts = any(len({host_of[rank] for rank in ranks}) > 1 for ranks in replicas)
        self.takes_reduce_scatter = spans_hosts or len(replicas) == 1
        self._shards = len(replicas[0])
        if not self.takes_reduce_scatter:
            self._group = cgx_group(info.replicate_process_group)
        elif len(replicas) * self._shards == dist.get_world_size():
            self._group = cgx_group()
        else:
            ranks = [rank for each in replicas for rank in each]
            self._group = dist.new_group(ranks, backend=NAME, use_local_synchronization=True)
        self._describe(model, groups)
        self._bind()
        self._pending: list[Any] = []
        self._backward_pass: int | None = None
        self._index = 0
        self._members: list[Any] = []  # whose gradients are being reduced
        self.is_in_use = self.replica.compresses() or not self.takes_reduce_scatter
        for module, group in zip(modules, groups, strict=True) if self.is_in_use else ():
            fsdp.watch_gradients(group, functools.partial(setattr, self, "_members"))
            if self.takes_reduce_scatter:
                module.set_custom_reduce_scatter(_Call(self._reduce_scatter, group))
            if len(replicas) > 1:
                reduce = _finish_sum if self.takes_reduce_scatter else self._all_reduce
                module.set_custom_all_reduce(_Call(reduce, group))

    def summary(self) -> str:
        if self.is_in_use or self._group.size() == 1:
            return self.replica.summary()
        return "cgx: nothing is compressed, as bits is 32 or NVLink joins all the shards"

    def _describe(self, model: torch.nn.Module, groups: list[Any]) -> None:
        prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
        self._shapes: dict[Any, torch.Tensor] = {}  # of the padded shards; they take no memory
        self._uses: list[tuple[str, torch.Tensor, str]] = []
        gathered = 0
        for group in groups:
            for member in group.fsdp_params:
                size, policy = member.padded_sharded_param_size, member.mp_policy
                dtype = policy.param_dtype or fsdp.parameter_of(member).dtype
                one = torch.empty((), dtype=policy.reduce_dtype or dtype, device=group.device)
                self._shapes[member] = shape = one.expand(size)
                names = [prefixes[module] + name for module, name in fsdp.places_of(member)]
                self._uses += [
                    (name.replace("_checkpoint_wrapped_module.", ""), shape, "dense") for name in names
                ]
                gathered += fsdp.gathers_in_a_step(group) * self._shards * size.numel() * dtype.itemsize
        # Bytes are counted as an all-reduce's, of which a gather sends half.
        self._wrapping = gathered // 2 * self.takes_reduce_scatter, self._shards, self.takes_reduce_scatter

    def _shapes_by_parameter(self) -> dict[int, torch.Tensor]:
        return {id(fsdp.parameter_of(member)): shape for member, shape in self._shapes.items()}

    def _bind(self) -> None:
        for member, shape in self._shapes.items():
            shape.requires_grad_(shape.requires_grad or fsdp.parameter_of(member).requires_grad)
        self.replica = self._native.bind(self._group.boxed(), self._uses, self._wrapping, self.replica)

    def _all_reduce(self, owner: Any, tensor: torch.Tensor, group: Any, op: Any) -> None:
        work = self._start(tensor, 1)
        # A GPU does all this on a stream beside the backward pass. A CPU can only leave the wait until later.
        is_later = tensor.is_cpu and op == dist.ReduceOp.AVG and ddp.is_in_backward()
        if is_later and fsdp.is_unread_until_backward_ends(owner, self._members, tensor.dtype):
            self._pending.append(work)
            return
        self._wait([work], tensor.is_cpu)
        _finish_sum(owner, tensor, group, op)

    def _reduce_scatter(self, owner: Any, output_tensor: Any, input_tensor: Any, group: Any, op: Any) -> None:
        self._wait([self._start(input_tensor, self._shards)], input_tensor.is_cpu)
        output_tensor.copy_(input_tensor.view(self._shards, -1)[group.rank()])
        if op != dist.ReduceOp.AVG:
            output_tensor.mul_(
                self._shards / (1 if op == dist.ReduceOp.SUM else owner.gradient_divide_factor)
            )

    def _start(self, tensor: torch.Tensor, copies: int) -> Any:
        previous, self._backward_pass = self._backward_pass, torch._C._current_graph_task_id()
        self._index = self._index + 1 if self._backward_pass == previous else 0
        if self._index == 0 and ddp.is_in_backward():
            ddp.at_end_of_backward(self._end_backward)
        shapes = [self._shapes[each] for each in self._members] * copies
        if not all(each.requires_grad for each in shapes):  # it has been unfrozen
            self._bind()
        if self._index == 0:
            self._optimizers.tell(self.replica, self._shapes_by_parameter)
        return dist.Work.unbox(self.replica.reduce(tensor, shapes, self._index, False))

    def _wait(self, works: list[Any], holds_up: bool) -> None:
        with spending(self._native, Activity.GRADIENT_WAIT if holds_up else Activity.COMPUTE):
            for work in works:
                work.wait()
                work.get_future().wait()  # which raises its fault

    def _end_backward(self) -> None:
        # FSDP reduces the root's gradients in a callback of its own, so ours goes to the end of the queue.
        ddp.at_end_of_backward(self._end_round)

    def _end_round(self) -> None:
        pending, self._pending = self._pending, []
        self._wait(pending, bool(pending))
        self.replica.end_round()


class _Call:
    """One of FSDP's custom collectives."""

    def __init__(self, function: Any, owner: Any) -> None:
        self._function = functools.partial(function, owner)

    def allocate(self, size: Any, **options: Any) -> torch.Tensor:
        return torch.empty(*size, **options)

    def __call__(self, **arguments: Any) -> None:
        self._function(**arguments)


def _finish_sum(_owner: Any, tensor: torch.Tensor, group: dist.ProcessGroup, op: Any) -> None:
    """`tensor` has the mean over the group."""
    if op != dist.ReduceOp.AVG:
        tensor.mul_(group.size())


def unsharded_parameters(model: torch.nn.Module) -> list[str]:
    groups = [group for each in fsdp.sharded_modules(model) for group in fsdp.groups_of(each)]
    places = {place for group in groups for member in group.fsdp_params for place in fsdp.places_of(member)}
    return [
        f"{prefix}.{name}".removeprefix(".")
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad and (module, name) not in places
    ]


def _one_mesh(model: torch.nn.Module, groups: list[Any]) -> Any:
    """Returns FSDP's description of the mesh that the whole model is sharded over."""
    if names := unsharded_parameters(model):
        raise ValueError(
            f"{names[0]!r} is in no sharded module, so its gradient would not be averaged. "
            "Call fully_shard on the root module too"
        )
    if len(meshes := {each.mesh_info.mesh for each in groups}) != 1:
        raise ValueError(f"Compression needs one mesh for the whole model, and this one has {len(meshes)}")
    return groups[0].mesh_info


def _replicas_in(info: Any) -> list[list[int]]:
    """Returns the ranks of each."""
    ranks = info.mesh.mesh
    return (
        ranks.view(-1, 1).tolist()
        if info.shard_mesh_dim is None
        else ranks.reshape(-1, ranks.size(-1)).tolist()
    )
