"""CgxShardedStrategy, less its base class, which is Lightning's ModelParallelStrategy."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import nn

from lightning_cgx._backend.arguments import check_type
from lightning_cgx._lightning import checkpoints, private
from lightning_cgx._lightning.accounting import FabricAccounting, TrainerAccounting
from lightning_cgx._lightning.launch import Launch
from lightning_cgx._lightning.resuming import Resuming
from lightning_cgx._lightning.running import Running
from lightning_cgx._lightning.strategy import NamedCalls
from lightning_cgx._lightning.syncing import ENTRY
from lightning_cgx._torch import fsdp, sharding
from lightning_cgx._torch.hook import GradientCompression
from lightning_cgx._torch.patches import Patches
from lightning_cgx._torch.sharded_hook import ShardedHook

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class _Sharding(private.StrategyBase):
    _is_sharded = True
    _hook: Any = None

    def __init__(
        self,
        *,
        shard_size: int | Literal["auto"] = "auto",
        tensor_parallel_size: int = 1,
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = dist.default_pg_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **others: Any,
    ) -> None:
        """Takes these arguments, and CgxStrategy's for compression.

        Args:
            shard_size: How many ranks share one replica. "auto" is those of a host.
            tensor_parallel_size: The size of the mesh's "tensor_parallel" dimension.
            save_distributed_checkpoint: Each rank saves its shards. With False, rank 0 saves one file.
        """
        fsdp.check_release()
        if others or self._chooses_bits:
            name = next(iter(others), 'bits="auto"')
            raise ValueError(f"CgxShardedStrategy cannot take {name}. Remove it, or use CgxStrategy")
        self._shard_size: Any = None if str(shard_size).strip().lower() == "auto" else shard_size
        for name, size in (("shard_size", self._shard_size), ("tensor_parallel_size", tensor_parallel_size)):
            check_type(name, size, int, optional=name == "shard_size")
            if size is not None and int(size) < 1:
                raise ValueError(f"{name} must be at least 1, got {size}")
        self._tensor_size = tensor_parallel_size
        whole = "file" if isinstance(self, FabricSharded) else "plugin"
        self._way_to_save: Any = "shards" if save_distributed_checkpoint else whole
        super().__init__(
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
            save_distributed_checkpoint=save_distributed_checkpoint,
        )

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return sharding.sampler_arguments(self.device_mesh)

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Returns the whole model's weights on rank 0, on the CPU, and {} elsewhere. All ranks must call."""
        return sharding.full_state_dict(self._sharded_model)

    def _make_mesh(self) -> Any:
        mesh, self._layout = sharding.make_mesh(self.root_device, self._shard_size, self._tensor_size)
        return mesh

    def _shard_the_rest(self, model: nn.Module) -> nn.Module:
        sharding.shard_the_rest(model, self.device_mesh)
        self._sharded_model = model
        return model

    def _compress(self, model: nn.Module) -> None:
        sharding.share_first_weights(model, self.device_mesh)
        self._hook = ShardedHook(model, self._native)
        rank_zero_info(f"{self._hook.summary()}\n  {self._layout}")

    def _replica(self) -> Any:
        return self._hook.replica


class TrainerSharded(
    TrainerAccounting, GradientCompression, _Sharding, Launch, Running, private.ShardedTrainerBase
):
    def setup(self, trainer: Any) -> None:
        from torch.distributed.fsdp import register_fsdp_forward_method

        module = self._shard_the_rest(self.lightning_module)
        for name in _STEPS:
            if name not in vars(module) and inspect.getattr_static(module, name) is not _lightnings(
                self, name
            ):
                register_fsdp_forward_method(module, name)  # which leaves a module that is not sharded alone
        with Patches() as patches, sharding.materializing():
            patches.wrap(module, "configure_model", lambda configure: configure())  # Lightning insists on one
            super().setup(trainer)
        if trainer.state.fn == "fit":
            self._restart()
            self._compress(module)
            self._native.check_patterns()

    def model_to_device(self) -> None:
        sharding.move_to(self.model, self.root_device)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Accumulates shards, and so takes no more memory."""
        modules = fsdp.sharded_modules(self.lightning_module)
        for each in modules:
            each.set_requires_all_reduce(False, recurse=False)
        try:
            yield
        finally:
            for each in modules:
                each.set_requires_all_reduce(True, recurse=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_voting": None, "_hook": None}

    def _begin_run(self, trainer: Any) -> None:
        super()._begin_run(trainer)
        if trainer.state.fn == "fit":
            Resuming(trainer, self._voting.patches, types.SimpleNamespace())


class FabricSharded(
    FabricAccounting, GradientCompression, _Sharding, Launch, NamedCalls, private.ShardedFabricBase
):
    def __init__(self, *, parallelize_fn: Callable[[Any, Any], Any] | None = None, **kwargs: Any) -> None:
        """`parallelize_fn(model, device_mesh)` shards the model. The default shards repeated blocks."""
        self._users_way = parallelize_fn
        super().__init__(**kwargs)

    def _parallelize(self, module: nn.Module, mesh: Any) -> Any:
        module = self._users_way(module, mesh) if self._users_way else module
        return self._shard_the_rest(module) if isinstance(module, nn.Module) else module

    def setup_module(self, module: nn.Module) -> nn.Module:
        with sharding.materializing():
            module = super().setup_module(module)
        self._compress(module)
        return module

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Any], *args: Any) -> Any:
        """Sharding replaces the parameters, and an optimizer would go on with the old ones."""
        places = {
            id(each): (owner, name)
            for owner in module.modules()
            for name, each in owner.named_parameters(recurse=False)
        }
        results = super().setup_module_and_optimizers(module, optimizers, *args)
        for optimizer in optimizers:
            if optimizer.state:
                raise ValueError(
                    "This optimizer has a state already. Make it after fabric.setup_module(model)"
                )
            for group in optimizer.param_groups:
                group["params"] = [
                    getattr(*places[id(each)]) if id(each) in places else each for each in group["params"]
                ]
        return results

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        with checkpoints.saving(self, path, self._way_to_save) as target:
            entry = {"version": 1, "step": self._native.step()}
            super().save_checkpoint(target, {**state, ENTRY: entry}, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        remainder = super().load_checkpoint(*args, **kwargs)
        if entry := remainder.pop(ENTRY, None):
            self._native.resume(entry["version"], entry.get("step"))
        return remainder


def _lightnings(strategy: Any, name: str) -> Any:
    return getattr(strategy._lightning_class("LightningModule"), name)
