"""The parts of a strategy that tell the compression what the run is doing, and the user what it has found."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch.optim import Optimizer

from lightning_cgx._activity import Activity, spending
from lightning_cgx._lightning import private
from lightning_cgx._torch.hook import log_notices

_STEPS_BETWEEN_FABRICS_LOGS = 10


class TrainerAccounting(private.StrategyBase):
    _spawned_stats: dict[str, Any] | None = None  # from the process that ran the fit, if this one did not

    def stats(self) -> dict[str, Any]:
        """Returns the steps, the bytes before and after packing, and figures for each parameter and rank.

        They count from the start of the latest fit.
        """
        return self._spawned_stats or super().stats()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self._native.follow_step(self.lightning_module.trainer.global_step)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        super().post_backward(closure_loss)
        trainer = self.lightning_module.trainer
        step = private.logger_step(trainer)
        _tell(self, trainer.loggers, step, trainer.log_every_n_steps, bool(trainer.should_stop))

    def on_train_end(self) -> None:
        super().on_train_end()
        if report := self._replica().report():
            rank_zero_info(report)

    def _find_optimizers(self) -> list[Optimizer]:
        return self.optimizers

    def _restart(self) -> None:
        self._native.restart()
        self._spawned_stats = None

    def _begin_run(self, trainer: Any) -> None:
        super()._begin_run(trainer)
        patches = self._voting.patches
        patches.wrap(trainer, private.BEGIN_EPOCH, self._fetch)
        patches.wrap(trainer, private.RUN_BATCH, self._fetch)
        patches.wrap(trainer, private.BEGIN_BATCH_OF_METRICS, self._end_fetch)
        patches.wrap(trainer, private.VALIDATE, self._evaluate)

    def _fetch(self, go_on: Callable[[Any], None], fetcher: Any) -> None:
        with spending(self._native, Activity.DATA):  # until a batch begins
            go_on(fetcher)

    def _end_fetch(self, begin: Callable[..., None], *args: Any) -> None:
        if self.lightning_module.trainer.training:
            self._native.turn_to(Activity.COMPUTE)
        begin(*args)

    def _evaluate(self, validate: Callable[[], Any]) -> Any:
        self._before_evaluation()
        with spending(self._native, Activity.EVALUATION):
            return validate()

    def _before_evaluation(self) -> None:
        """What is done here counts as a part of the step."""


class FabricAccounting(private.StrategyBase):
    _fabric_loggers: Sequence[Any] = ()
    _optimizer_references: tuple[weakref.ref[Optimizer], ...] = ()

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        optimizer = super().setup_optimizer(optimizer)
        self._optimizer_references += (weakref.ref(optimizer),)
        return optimizer

    def _find_optimizers(self) -> list[Optimizer]:
        return [each for reference in self._optimizer_references if (each := reference()) is not None]

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, **kwargs)
        _tell(self, self._fabric_loggers, self._native.step(), _STEPS_BETWEEN_FABRICS_LOGS, False)
        self._native.end_step()
        return result


def _tell(strategy: Any, loggers: Sequence[Any], step: int, every: int, is_stopping: bool) -> None:
    if not strategy.is_global_zero:
        return
    log_notices(strategy._native)
    metrics = strategy._native.metrics(step, every, is_stopping) if loggers else ()
    for logger in loggers if metrics else ():
        logger.log_metrics(dict(metrics), step=step)
