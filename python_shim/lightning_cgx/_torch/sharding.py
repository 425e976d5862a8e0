"""Lays a model out over the ranks with FSDP, and puts it together again."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_cgx._backend.purpose import purpose
from lightning_cgx._team import MESH_DIMENSIONS
from lightning_cgx._torch import ddp, fsdp, routing
from lightning_cgx._torch.patches import Patches

_CHOICES = re.compile("expert|head|adapter|branch|task", re.IGNORECASE)


def shard_the_rest(model: nn.Module, mesh: DeviceMesh) -> None:
    """Shards the repeated blocks, unless the program has sharded something, and then the root."""
    from torch.distributed.fsdp import fully_shard

    mesh, root = mesh[MESH_DIMENSIONS[:2]], fsdp.uncompiled(model)
    is_default = not fsdp.sharded_modules(model)
    for block in _repeated_blocks(root, _uses(root)) if is_default else ():
        fully_shard(block, mesh=mesh)
    # Even without parameters of its own. FSDP would take each block for a root, and leave its weights whole.
    if is_default or unsharded_parameters(model):
        fully_shard(root, mesh=mesh)
    for group, name in fsdp.groups_in(model).items() if mesh.size(0) > 1 else ():
        if (own := group.mesh_info.mesh.mesh.tolist()) != mesh.mesh.tolist():  # replicas would mix up shards
            raise ValueError(
                f"{name or 'the root'!r} is sharded over the ranks {own}, but the strategy's replicas are "
                f'{mesh.mesh.tolist()}. Give fully_shard mesh=device_mesh["replicate", "shard"]'
            )
    routing.name_gathers(model)


def unsharded_parameters(model: nn.Module) -> list[str]:
    members = (member for group in fsdp.groups_in(model) for member in group.fsdp_params)
    places = {place for member in members for place in fsdp.places_of(member)}
    return [
        f"{prefix}.{name}".removeprefix(".")
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad and (module, name) not in places
    ]


@contextlib.contextmanager
def materializing() -> Iterator[None]:
    """A CPU draws a shard's first values from its rank's generator, so equal seeds would repeat them."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed((torch.initial_seed() + dist.get_rank()) % 2**63)
        yield


def move_to(model: nn.Module, device: torch.device) -> None:
    """As `model.to(device)`, but the shards that FSDP offloads stay on the CPU."""
    members = (member for group in fsdp.groups_in(model) for member in group.fsdp_params)
    offloaded = {id(each.sharded_param) for each in members if each.offload_to_cpu}

    def spare_them(apply: Callable[..., object], move: Callable[[torch.Tensor], torch.Tensor]) -> object:
        return apply(lambda tensor: tensor if id(tensor) in offloaded else move(tensor))

    with Patches() as patches:
        patches.wrap(model, "_apply", spare_them)
        model.to(device)


def share_first_weights(model: nn.Module, mesh: DeviceMesh) -> None:
    """FSDP would leave replicas that begin with different weights that way."""
    own = [getattr(each, "to_local", each.detach)() for each in (*model.parameters(), *model.buffers())]
    with purpose("the first weights of the replicas"), torch.no_grad():
        ddp.broadcast(own, mesh.get_group("replicate"))


@contextlib.contextmanager
def saving_first_replica() -> Iterator[None]:
    """torch would save each tensor from any replica, and so mix the moments of their optimizers."""
    from torch.distributed.checkpoint import state_dict_saver

    with Patches() as patches:
        patches.wrap(
            state_dict_saver, "DefaultSavePlanner", lambda make: make(dedup_save_to_lowest_rank=True)
        )
        yield


def full_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the whole weights on rank 0, on the CPU, and nothing on the others. This is a collective.

    The names are those of the plain model, without what DDP, torch.compile and checkpointing add.
    """
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    with purpose("full_state_dict()"):
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    return state  # type: ignore[return-value]


def _repeated_blocks(module: nn.Module, all_uses: collections.Counter[int]) -> Iterator[nn.Module]:
    """Yields the outermost modules of which a container holds several, unless they share a parameter."""
    containers = nn.ModuleList | nn.ModuleDict
    kinds = collections.Counter(map(type, module.children()))
    for name, child in module.named_children():
        is_block = isinstance(module, containers | nn.Sequential) and not isinstance(child, containers)
        if is_block and kinds[type(child)] > 1:
            if (own := _uses(child)) and own.items() <= all_uses.items():
                yield child
        elif not (isinstance(child, containers) and _holds_choices(name, child)):
            yield from _repeated_blocks(child, all_uses)


def _holds_choices(name: str, container: nn.Module) -> bool:
    """Whether a rank may run only some of its modules. A wrong yes costs memory, and a wrong no an error."""
    has_blocks = any(next(each.children(), None) is not None for each in container.children())
    return bool(_CHOICES.search(name)) or not has_blocks


def _uses(module: nn.Module) -> collections.Counter[int]:
    return collections.Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))
