"""What the hook needs of DistributedDataParallel that has no public name."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def has_joined(model: DistributedDataParallel) -> bool:
    """Whether the model is or was under ``join()``, where ranks take different numbers of steps."""
    return model._join_config.enable


def divides_by_active_ranks(model: DistributedDataParallel) -> bool:
    return has_joined(model) and not model._divide_by_initial_world_size


def is_in_backward() -> bool:
    """A rank that has joined calls the hook without a backward pass."""
    return torch._C._current_graph_task_id() >= 0


def is_traced(model: torch.nn.Module) -> bool:
    """Whether torch.compile is putting DDP itself into a graph, which must not be broken."""
    return bool(model._use_python_reducer) and torch.compiler.is_compiling()


def rebuild_reducer(model: DistributedDataParallel, state: object, hook: Callable[..., object]) -> None:
    """Makes DDP reduce the parameters that require a gradient now. It keeps its settings and its identity."""
    model.reducer._remove_autograd_hooks()
    parameters, expect_sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, expect_sparse, names, model.static_graph)
    dist._register_comm_hook(model.reducer, state, hook)
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    if model._use_python_reducer:
        while model._accum_grad_hooks:
            model._accum_grad_hooks.pop().remove()
        model._register_accum_grad_hook()


def unwrap(model: DistributedDataParallel) -> torch.nn.Module:
    """Returns its module, whose gradients it then no longer reduces."""
    model._remove_autograd_hooks()
    model.register_forward_pre_hook(_refuse_forward)
    return model.module


def _refuse_forward(_model: torch.nn.Module, _inputs: object) -> None:
    raise RuntimeError(
        "cgx: this DistributedDataParallel no longer averages gradients, as the ranks have regrouped since "
        "it was made. Take trainer.strategy.model anew in each step"
    )


def follows_the_graph(model: DistributedDataParallel) -> bool:
    """Whether DDP's calls depend on how a backward pass reaches the parameters."""
    return (
        model.static_graph
        or model._use_python_reducer
        or getattr(model, "skip_all_reduce_unused_params", False)
    )


def reduced_parameters(model: DistributedDataParallel) -> tuple[list[torch.Tensor], list[bool]]:
    """Returns them, and whether each has a sparse gradient."""
    return model._build_params_for_reducer()


def own_parameters(model: DistributedDataParallel) -> list[tuple[str, torch.Tensor]]:
    """Without those that DDP has been told to ignore."""
    return [each for each in model.module.named_parameters() if each[0] not in model.parameters_to_ignore]


def may_go_unused(model: DistributedDataParallel) -> list[torch.Tensor]:
    """Returns the parameters that DDP leaves without a gradient if no rank gives them one."""
    if not model.find_unused_parameters or follows_the_graph(model):
        return []
    return [each for each, is_sparse in zip(*reduced_parameters(model), strict=True) if not is_sparse]


def calls_so_far() -> int:
    """Counts the collectives of all this process's groups."""
    backends = (each._get_backend(each._device_types[0]) for each in dist.distributed_c10d._world.pg_map)
    return sum(each._get_sequence_number_for_group() for each in backends)  # type: ignore[attr-defined]


def replace_output(model: DistributedDataParallel, output: torch.Tensor) -> torch.Tensor:
    """Has DDP await the backward pass of `output`, and not of what its forward pass returned."""
    return model._post_forward(output)


def sync_buffers_now(model: DistributedDataParallel, source: int = 0) -> None:
    """Takes the broadcast out of the next forward pass, which some rank may not make."""
    if model.will_sync_module_buffers():
        with torch.no_grad():
            model._assign_modules_buffers()
            model._sync_module_buffers(source)
    model.require_forward_param_sync = False


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def buffer_bytes(model: DistributedDataParallel) -> int:
    """Returns what DDP broadcasts in each step."""
    return sum(each.nbytes for each in model.modules_buffers) if model.broadcast_buffers else 0


def change_group(model: DistributedDataParallel, group: dist.ProcessGroup) -> None:
    model._update_process_group(group)


def broadcast_state(model: DistributedDataParallel, group: dist.ProcessGroup, *, parameters: bool) -> None:
    """Gives all ranks the first one's buffers, and its parameters if asked."""
    state = dict(model.module.named_parameters() if parameters else ())
    state.update(model.module.named_buffers() if model.broadcast_buffers else ())
    broadcast(
        [each.detach() for name, each in state.items() if name not in model.parameters_to_ignore], group
    )


def broadcast(tensors: list[torch.Tensor], group: dist.ProcessGroup) -> None:
    """From the group's first rank, a few MB at a time."""
    if tensors and group.size() > 1:
        dist._broadcast_coalesced(group, tensors, 25 << 20, 0)
