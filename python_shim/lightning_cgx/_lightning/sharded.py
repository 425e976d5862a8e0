"""CgxShardedStrategy, less its base class, which is Lightning's ModelParallelStrategy."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lightning_cgx._lightning import checkpoints
from lightning_cgx._lightning.fabric.strategy import FabricStrategy
from lightning_cgx._lightning.hints import Checkpoint
from lightning_cgx._lightning.launch import Launch, StartMethod
from lightning_cgx._lightning.private.strategies import StrategyBase
from lightning_cgx._lightning.rescue import shard_files
from lightning_cgx._lightning.strategy import Strategy
from lightning_cgx._lightning.trainer.strategy import TrainerStrategy
from lightning_cgx._options import Options
from lightning_cgx._run import Run
from lightning_cgx._team import Layout, Team
from lightning_cgx._torch import fsdp, sharding
from lightning_cgx._torch.patches import Patches
from lightning_cgx._torch.sharded_model import ShardedModel

if TYPE_CHECKING:  # the class of the flavour follows ours in the list of bases
    import lightning.pytorch as pl
    from lightning.fabric.strategies import ModelParallelStrategy as _OfFabric
    from lightning.pytorch.strategies import ModelParallelStrategy as _OfTrainer
else:
    _OfTrainer = _OfFabric = object

Parallelize = Callable[[nn.Module, DeviceMesh], nn.Module]

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_SHARDED = "a sharded model"  # in the table of refusals


def _construct(
    self: Strategy,
    *,
    bits: int | Literal["auto"] | None = None,
    codec: str = "hadamard",
    block_size: int | None = None,
    layer_min_size: int = 1024,
    layers: Mapping[str, int] | None = None,
    transport: str = "auto",
    global_batch_size: int | None = None,
    balance: bool = False,
    rescue_dir: str | os.PathLike[str] | None = None,
    rescue_every: float | None = 600,
    sync_every: int = 1,
    sync_warmup: int = 100,
    outer_lr: float | None = None,
    outer_momentum: float | None = None,
    outer_on_cpu: bool = False,
    shard_size: int | Literal["auto"] = "auto",
    tensor_parallel_size: int = 1,
    save_distributed_checkpoint: bool = True,
    parallelize_fn: Parallelize | None = None,
    process_group_backend: str | None = None,
    timeout: timedelta | None = dist.default_pg_timeout,
    start_method: StartMethod = "popen",
    **refused: object,
) -> None:
    """Takes these arguments. The others are as CgxStrategy's.

    Args:
        shard_size: How many ranks share one replica. "auto" is those of a host.
        tensor_parallel_size: The size of the mesh's "tensor_parallel" dimension.
        save_distributed_checkpoint: Each rank saves its shards. With False, rank 0 saves one file.
        parallelize_fn: Under Fabric, shards a model over a mesh. The default shards repeated blocks.
    """
    fsdp.check_release()
    options = self._accept(
        Options.among(locals()), _SHARDED, *refused, *["parallelize_fn"] * bool(parallelize_fn)
    )
    if refused:
        raise ValueError(
            f"CgxShardedStrategy cannot take {next(iter(refused))}, as it has no such argument and no "
            "DistributedDataParallel to pass it on to. Remove it, or use CgxStrategy"
        )
    whole: checkpoints.Way = "file" if self._is_fabrics else "plugin"
    self._way_to_save = "shards" if save_distributed_checkpoint else whole
    launch = Launch(self._environment_class, process_group_backend, timeout, start_method)
    theirs: dict[str, object] = {"save_distributed_checkpoint": save_distributed_checkpoint}
    theirs |= {"parallelize_fn": functools.partial(_parallelize, parallelize_fn)} if self._is_fabrics else {}
    StrategyBase.__init__(self, options, launch, **theirs)


def _parallelize(users_way: Parallelize | None, module: nn.Module, mesh: DeviceMesh) -> object:
    module = users_way(module, mesh) if users_way else module
    if isinstance(module, nn.Module):
        sharding.shard_the_rest(module, mesh)
    return module


def _compress(module: nn.Module, run: Run, layout: Layout | None) -> ShardedModel:
    assert layout
    sharding.share_first_weights(module, layout.mesh)
    model = ShardedModel(module, run.compression, run.team, layout.mesh)
    run.add(model)
    rank_zero_info(f"{model.hook.summary()}\n  {layout.summary}")
    return model


class ShardedTrainer(TrainerStrategy, _OfTrainer):
    __init__, _is_sharded = _construct, True

    def setup(self, trainer: "pl.Trainer") -> None:
        from torch.distributed.fsdp import register_fsdp_forward_method

        if trainer.state.fn == "fit":
            kinds = (kind.__name__ for each in self._own_trainer.callbacks for kind in type(each).__mro__)
            self._options.check(_SHARDED, *kinds)
        sharding.shard_the_rest(module := self.lightning_module, self.device_mesh)
        lightnings = vars(self._lightning_class("LightningModule"))
        for name in _STEPS:
            if name not in vars(module) and inspect.getattr_static(module, name) is not lightnings[name]:
                register_fsdp_forward_method(module, name)  # which leaves a module that is not sharded alone
        with Patches() as patches, sharding.materializing():
            patches.wrap(module, "configure_model", lambda configure: configure())  # Lightning insists on one
            super().setup(trainer)
        if trainer.state.fn == "fit":
            _compress(module, self._running().run, self._layout)
            self._compression._native.check_patterns()

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> Checkpoint:
        """A rescue that has been moved is a checkpoint too. Lightning adds `weights_only` from 2.6 on."""
        path, weights_only = Path(self.broadcast(checkpoint_path)), (*args, kwargs.get("weights_only"))[0]
        rescue, _ = shard_files.read(path, Team(), self.device_mesh, weights_only)
        if rescue:
            return shard_files.unpacked(rescue, self.lightning_module)
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Lightning loads any other checkpoint while it reads it, and so has no hook for the optimizers."""
        if shard_files.SHARDS_ENTRY not in checkpoint:
            return
        self.lightning_module.load_state_dict(checkpoint["state_dict"], strict=strict)
        if self.lightning_module.trainer.state.fn == "fit":
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
                optimizer.load_state_dict(state)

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


class ShardedFabric(FabricStrategy, _OfFabric):
    __init__, _is_sharded = _construct, True

    def setup_module(self, module: nn.Module) -> nn.Module:
        with sharding.materializing():
            module = super().setup_module(module)
        loop = self._running()
        model = _compress(module, loop.run, self._layout)

        @torch.compiler.disable
        def before_forward(_module: nn.Module, *arguments: object) -> None:
            if torch.is_grad_enabled():
                loop.on_forward(model, arguments)

        module.register_forward_pre_hook(before_forward, with_kwargs=True, prepend=True)
        return module

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], *args: Any, **kwargs: Any
    ) -> Any:  # noqa: ANN401 - from Lightning 2.5 on, it takes and returns a scheduler too
        """Sharding replaces the parameters, and an optimizer would go on with the old ones."""
        places = {
            id(each): (owner, name)
            for owner in module.modules()
            for name, each in owner.named_parameters(recurse=False)
        }
        results = super().setup_module_and_optimizers(module, optimizers, *args, **kwargs)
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
