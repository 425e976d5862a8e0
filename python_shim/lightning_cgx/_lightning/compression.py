"""The half of CgxStrategy that compresses gradients."""

import functools
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch.optim import Optimizer

from lightning_cgx import _backend
from lightning_cgx._hook import GradientCompression, Totals

if TYPE_CHECKING:
    _Base = Any  # the flavour's class, which follows the mixin in the list of bases
else:
    _Base = object

_HOOK_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")

# Fabric's checkpoints get {_CHECKPOINT_KEY: {"version": 1, "step": int}}. The Trainer's need nothing added.
_CHECKPOINT_KEY = "lightning_cgx"
_CHECKPOINT_VERSION = 1


class _Compression(_Base):
    def __init__(
        self,
        *,
        bits: int | None = None,
        codec: str = "hadamard",
        block_size: int | None = None,
        layer_min_size: int = 1024,
        layers: Mapping[str, int] | None = None,
        transport: str = "auto",
        **kwargs: Any,
    ) -> None:
        """Takes these arguments, and DDPStrategy's.

        Args:
            bits: 1 to 8 for each value, or 32 for exact gradients. None takes
                CGX_COMPRESSION_QUANTIZATION_BITS, or else 4.
            codec: "hadamard" or "minmax".
            block_size: How many values share a scale. By default 256 for hadamard and 512 for minmax.
            layer_min_size: Parameters with fewer values stay exact, as 1-D ones do.
            layers: Bits by a glob on the parameter's name. The first match wins.
            transport: "auto" for Gloo on CPUs and NCCL on GPUs, or "mpi".
        """
        self._compression = GradientCompression(
            bits=bits,
            codec=codec,
            block_size=block_size,
            layer_min_size=layer_min_size,
            layers=layers,
            transport=transport,
        )
        _refuse_other_hooks(kwargs)
        self._step = 0
        super().__init__(**kwargs)

    def stats(self) -> dict[str, Any]:
        """Returns the steps, the bytes before and after packing, and each parameter's bits and error."""
        return self._compression.stats()

    def setup_environment(self) -> None:
        super().setup_environment()
        torch.ops.cgx._keep_plain_calls_exact()  # metrics are never compressed, whatever the variables say

    def _get_process_group_backend(self) -> str:
        return self._process_group_backend or _backend.NAME

    def _begin_step(self, step: int) -> None:
        self._step = step
        self._compression._strategy.begin_step(step)


def _refuse_other_hooks(arguments: Mapping[str, Any]) -> None:
    for name in _HOOK_ARGUMENTS:
        if arguments.get(name) is not None:
            raise ValueError(
                f"CgxStrategy cannot take {name}: DDP has room for one communication hook, and the "
                f"compression is that hook. Remove {name}, or use "
                'DDPStrategy(process_group_backend="cgx", ...) to keep it and send what it sends'
            )


class TrainerCompression(_Compression):
    _spawned_stats: dict[str, Any] | None = None
    _logged = Totals()
    _logged_step: int | None = None

    def stats(self) -> dict[str, Any]:
        """Returns the steps, the bytes before and after packing, and each parameter's bits and error.

        They count from the start of the latest fit.
        """
        return self._spawned_stats or super().stats()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        step = self.lightning_module.trainer.global_step
        if step != self._step:
            self._begin_step(step)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        super().post_backward(closure_loss)
        trainer = self.lightning_module.trainer
        if trainer.loggers and trainer._logger_connector.should_update_logs and self.is_global_zero:
            self._log(trainer.loggers, trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _log(self, loggers: list[Any], step: int) -> None:
        now, before = self._compression._totals(), self._logged
        if step == self._logged_step or now.sent_bytes == before.sent_bytes:
            return
        self._logged, self._logged_step = now, step
        metrics = {
            "cgx/compression_ratio": (now.raw_bytes - before.raw_bytes) / (now.sent_bytes - before.sent_bytes)
        }
        if now.error is not None:
            metrics["cgx/error"] = now.error
        if now.waits > before.waits:
            metrics["cgx/wait_seconds"] = (now.wait_seconds - before.wait_seconds) / (
                now.waits - before.waits
            )
        for logger in loggers:
            logger.log_metrics(dict(metrics), step=step)

    def _register_ddp_hooks(self) -> None:
        self._compression._strategy.restart()
        self._step, self._spawned_stats, self._logged, self._logged_step = 0, None, Totals(), None
        rank_zero_info(self._compression._attach(self.model, _weakly(self._find_optimizers)))

    def _find_optimizers(self) -> list[Optimizer]:
        return self.optimizers

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        launcher = self._launcher
        if hasattr(launcher, "get_extra_results"):  # the fit will run in other processes
            launcher.get_extra_results = functools.partial(_send_stats, launcher)
            launcher.update_main_process_results = functools.partial(_receive_stats, launcher)


def _send_stats(launcher: Any, trainer: Any) -> dict[str, Any]:
    return {**type(launcher).get_extra_results(launcher, trainer), "cgx_stats": trainer.strategy.stats()}


def _receive_stats(launcher: Any, trainer: Any, extra: dict[str, Any]) -> None:
    trainer.strategy._spawned_stats = extra["cgx_stats"]
    type(launcher).update_main_process_results(launcher, trainer, extra)


def _weakly(method: Any) -> Any:
    """DDP hides a hook's state from the garbage collector, so a cycle through it would leak."""
    reference = weakref.WeakMethod(method)
    return lambda: (reference() or list)()


class FabricCompression(_Compression):
    _optimizers: tuple[weakref.ref[Optimizer], ...] = ()

    def setup_module(self, module: torch.nn.Module) -> Any:
        model = super().setup_module(module)
        rank_zero_info(self._compression._attach(model, _weakly(self._find_optimizers), more_may_follow=True))
        return model

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        optimizer = super().setup_optimizer(optimizer)
        self._optimizers += (weakref.ref(optimizer),)
        return optimizer

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, **kwargs)
        self._begin_step(self._step + 1)
        return result

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        ours = {"version": _CHECKPOINT_VERSION, "step": self._step}
        super().save_checkpoint(path, {**state, _CHECKPOINT_KEY: ours}, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        remainder = super().load_checkpoint(*args, **kwargs)
        ours = remainder.pop(_CHECKPOINT_KEY, None) if isinstance(remainder, dict) else None
        if ours is not None:
            if ours["version"] > _CHECKPOINT_VERSION:
                raise ValueError(
                    f"the checkpoint's '{_CHECKPOINT_KEY}' entry has version {ours['version']}, and this "
                    f"lightning-cgx reads up to {_CHECKPOINT_VERSION}. Upgrade it, or delete that entry"
                )
            self._begin_step(ours["step"])
        return remainder

    def _find_optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]
