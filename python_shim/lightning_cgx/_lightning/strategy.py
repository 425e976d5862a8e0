"""CgxStrategy, less its base class: joins its parts, and tells the compression what the run is doing."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch.optim import Optimizer

from lightning_cgx._hook import GradientCompression, hooks, hooks_in
from lightning_cgx._lightning import private
from lightning_cgx._lightning.launch import Launch
from lightning_cgx._lightning.saving import Saving
from lightning_cgx._lightning.stepping import Stepping
from lightning_cgx._lightning.uneven_fabric import UnevenFabric
from lightning_cgx._purpose import purpose, users_call

_HOOK_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")
_CHECKPOINT_KEY = "lightning_cgx"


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


class TrainerStrategy(GradientCompression, _OnlyHook, Launch, private.TrainerBase, Stepping):
    _spawned_stats: dict[str, Any] | None = None  # from the process that ran the fit, if this one did not

    def stats(self) -> dict[str, Any]:
        """Returns the steps, the bytes before and after packing, and each parameter's bits and error.

        They count from the start of the latest fit.
        """
        return self._spawned_stats or super().stats()

    def set_world_ranks(self) -> None:
        self._settle_ranks()

    def setup_distributed(self) -> None:
        self._make_group()
        super().setup_distributed()

    def configure_ddp(self) -> None:
        super().configure_ddp()
        self._native.restart()
        self._spawned_stats = None
        rank_zero_info(self._attach(self.model))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if not self._hooks():
            raise RuntimeError(
                "The model did not get CgxStrategy's hook, so its gradients would not be compressed. "
                "CgxStrategy.configure_ddp() must be what wraps it in DistributedDataParallel: an override "
                "has to call super(). If you have none, upgrade lightning-cgx or use Lightning 2.6"
            )
        self._native.follow_step(self.lightning_module.trainer.global_step)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        super().post_backward(closure_loss)
        trainer = self.lightning_module.trainer
        if trainer.loggers and self.is_global_zero:
            step = private.logger_step(trainer)
            metrics = self._native.metrics(step, trainer.log_every_n_steps, bool(trainer.should_stop))
            for logger in trainer.loggers if metrics else ():
                logger.log_metrics(dict(metrics), step=step)

    def _find_optimizers(self) -> list[Optimizer]:
        return self.optimizers


class FabricStrategy(GradientCompression, _OnlyHook, Launch, private.FabricBase, UnevenFabric, Saving):
    _optimizer_references: tuple[weakref.ref[Optimizer], ...] = ()

    def setup_module(self, module: torch.nn.Module) -> Any:
        model = super().setup_module(module)
        rank_zero_info(self._attach(model, more_may_follow=True))
        return model

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        optimizer = super().setup_optimizer(optimizer)
        self._optimizer_references += (weakref.ref(optimizer),)
        return optimizer

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, **kwargs)
        self._native.end_step()
        firsts = {id(group["params"][0]) for group in optimizer.param_groups if group["params"]}
        for hook in list(hooks.values()):
            if not hook.reduced.isdisjoint(firsts):
                hook.drift.end_step()
        return result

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

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        for module in (each for each in state.values() if isinstance(each, torch.nn.Module)):
            for hook in hooks_in(module):
                hook.drift.compare(f"in fabric.save at {users_call()[0]}")
        ours = dict(self._native.checkpoint_entry())
        with self._saving(path) as target:
            super().save_checkpoint(target, {**state, _CHECKPOINT_KEY: ours}, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        remainder = super().load_checkpoint(*args, **kwargs)
        if isinstance(remainder, dict) and (ours := remainder.pop(_CHECKPOINT_KEY, None)):
            self._native.resume(ours["version"], ours.get("step"))
        return remainder

    def _find_optimizers(self) -> list[Optimizer]:
        return [each for reference in self._optimizer_references if (each := reference()) is not None]


def _at_users_line() -> AbstractContextManager[None]:
    """Fabric has no hook for exceptions, so its calls say beforehand where they come from."""
    return purpose("{1}() at {0}".format(*users_call()))
