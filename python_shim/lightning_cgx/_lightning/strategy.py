"""CgxStrategy, less its base class: joins its parts, and tells the compression what the run is doing."""

import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch.optim import Optimizer

from lightning_cgx._backend.purpose import purpose, users_call
from lightning_cgx._lightning import checkpoints, private
from lightning_cgx._lightning.accounting import FabricAccounting, TrainerAccounting
from lightning_cgx._lightning.launch import Launch
from lightning_cgx._lightning.stepping import Stepping
from lightning_cgx._lightning.syncing import ENTRY, Syncing
from lightning_cgx._lightning.uneven_fabric import UnevenFabric
from lightning_cgx._torch import sharding
from lightning_cgx._torch.hook import GradientCompression, hooks, hooks_in

_HOOK_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class _OnlyHook(private.StrategyBase):
    def __init__(self, **kwargs: Any) -> None:
        for name in _HOOK_ARGUMENTS:
            if kwargs.get(name) is not None:
                raise ValueError(
                    f"CgxStrategy cannot take {name}: DDP has room for one communication hook, and the "
                    f"compression is that hook. Remove {name}, or use "
                    'DDPStrategy(process_group_backend="cgx", ...) to keep it and send what it sends'
                )
        super().__init__(**kwargs)


class TrainerStrategy(
    TrainerAccounting, GradientCompression, _OnlyHook, Syncing, Launch, private.TrainerBase, Stepping
):
    def setup_distributed(self) -> None:
        self._make_group()
        super().setup_distributed()

    def configure_ddp(self) -> None:
        self._check_model(self.model)
        super().configure_ddp()
        self._restart()
        rank_zero_info(self._attach(self.model) + self._begin_syncing(self.model))

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            self._check_optimizer(optimizer)

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Returns the whole model's weights on rank 0, on the CPU, and {} elsewhere. All ranks must call."""
        self.synchronize()
        return sharding.full_state_dict(self.lightning_module)

    def _replica(self) -> Any:
        return self._hooks()[0].replica

    def _before_evaluation(self) -> None:
        self.synchronize()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._are_all_here():
            self.synchronize()
        return super().lightning_module_state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(self._with_entry(checkpoint), filepath, storage_options)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._resume(checkpoint.get(ENTRY, {"version": 1, "step": checkpoint.get("global_step", 0)}))

    def _with_entry(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Version 1 has only the step, which the Trainer saves itself."""
        entry = self._entry(checkpoint["global_step"]) if "optimizer_states" in checkpoint else {"version": 1}
        return checkpoint if entry["version"] == 1 else {**checkpoint, ENTRY: entry}

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if not self._hooks():
            raise RuntimeError(
                "The model did not get CgxStrategy's hook, so its gradients would not be compressed. "
                "CgxStrategy.configure_ddp() must be what wraps it in DistributedDataParallel: an override "
                "has to call super(). If you have none, upgrade lightning-cgx or use Lightning 2.6"
            )

    def _find_optimizers(self) -> list[Optimizer]:
        return self.optimizers


class NamedCalls(private.StrategyBase):
    def all_reduce(self, *args: Any, **kwargs: Any) -> Any:
        with _at_users_line():
            return super().all_reduce(*args, **kwargs)

    def all_gather(self, *args: Any, **kwargs: Any) -> Any:
        with _at_users_line():
            return super().all_gather(*args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        with _at_users_line():
            return super().broadcast(*args, **kwargs)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with _at_users_line():
            super().barrier(*args, **kwargs)


class FabricStrategy(
    FabricAccounting,
    GradientCompression,
    _OnlyHook,
    Syncing,
    Launch,
    private.FabricBase,
    UnevenFabric,
    NamedCalls,
):
    _optimizer_references: tuple[weakref.ref[Optimizer], ...] = ()

    def setup_module(self, module: torch.nn.Module) -> Any:
        self._check_model(module)
        model = super().setup_module(module)
        rank_zero_info(self._attach(model, more_may_follow=True) + self._begin_syncing(model))
        return model

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Returns the whole model's weights on rank 0, on the CPU, and {} elsewhere. All ranks must call."""
        self.synchronize()
        return sharding.full_state_dict(self._hooks()[-1].model())

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._check_optimizer(optimizer)
        optimizer = super().setup_optimizer(optimizer)
        self._optimizer_references += (weakref.ref(optimizer),)
        return optimizer

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, **kwargs)
        firsts = {id(group["params"][0]) for group in optimizer.param_groups if group["params"]}
        for hook in self._hooks():
            if not hook.reduced.isdisjoint(firsts):
                hook.end_step()
        return result

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self.synchronize()
        for module in (each for each in state.values() if isinstance(each, torch.nn.Module)):
            for hook in hooks_in(module):
                hook.drift.compare(f"in fabric.save at {users_call()[0]}")
        ours = self._entry(self._native.step())
        with checkpoints.saving(self, path, "plugin") as target:
            super().save_checkpoint(target, {**state, ENTRY: ours}, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        remainder = super().load_checkpoint(*args, **kwargs)
        ours = remainder.pop(ENTRY, None) if isinstance(remainder, dict) else None
        if ours or self._trains_apart:  # whose anchors must follow the new weights
            self._resume(ours or {"version": 1, "step": self._native.step()})
        return remainder

    def _hooks(self) -> list[Any]:
        return [hook for hook in list(hooks.values()) if hook._native is self._native]

    def _find_optimizers(self) -> list[Optimizer]:
        return [each for reference in self._optimizer_references if (each := reference()) is not None]


def _at_users_line() -> AbstractContextManager[None]:
    """Fabric has no hook for exceptions, so its calls say beforehand where they come from."""
    return purpose("{1}() at {0}".format(*users_call()))
