"""The Trainer's strategies: their public hooks, each of which hands over to the run."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_info
from torch.optim import Optimizer

from lightning_cgx._backend import ending
from lightning_cgx._backend.purpose import purpose
from lightning_cgx._compression import log
from lightning_cgx._launch.generations import Generations
from lightning_cgx._lightning import checkpoints, private
from lightning_cgx._lightning.private import strategies
from lightning_cgx._lightning.regrouping import Regrouping
from lightning_cgx._lightning.strategy import Strategy
from lightning_cgx._lightning.trainer_run import TrainerRun
from lightning_cgx._lightning.training import Training
from lightning_cgx._run import ENTRY, Run
from lightning_cgx._torch.hook import DdpModel
from lightning_cgx._torch.patches import Patches


class TrainerStrategy(Strategy, strategies.TrainerBase):
    _trainer_run: TrainerRun | None = None
    _training: Training  # of that run
    _patches: Patches  # that last for all generations of that run
    _spawned_stats: dict[str, Any] | None = None  # from the process that ran the fit, if this one did not
    _last_entry: dict[str, object] | None = None  # for a checkpoint after the fit

    def stats(self) -> dict[str, Any]:
        return self._spawned_stats or super().stats()

    def setup_environment(self) -> None:
        super().setup_environment()
        ending.watch_for_interrupts()  # an earlier run's teardown has set the signal handlers anew
        self._end_run()
        module = self.lightning_module
        if module is None or module.trainer.state.status != "running":  # a program has called this by hand
            return
        if module.trainer.state.fn == "fit":
            self._compression._restart()
            self._spawned_stats = self._last_entry = None
        run, self._patches = self._make_run(), Patches()
        self._patches.wrap(module.trainer, private.RUN_STAGE, self._guard_loops)
        self._begin_run(run).begin(is_late=self._is_quiet, regroups=self._generations is not None)

    def setup_optimizers(self, trainer: object) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            self._running().run.add_optimizer(optimizer)

    def teardown(self) -> None:
        rescue = self._trainer_run and self._trainer_run.rescue
        self._end_run()
        super().teardown()  # which waits for checkpoints that are written in the background
        if rescue:
            rescue.close()

    def process_dataloader(self, dataloader: object) -> object:
        dataloader = super().process_dataloader(dataloader)
        return self._trainer_run.prepare_loader(dataloader) if self._trainer_run else dataloader

    def on_train_start(self) -> None:
        super().on_train_start()
        self._running().begin_training()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._training.step(super().training_step, args, kwargs)

    def backward(
        self, closure_loss: torch.Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """As Lightning's, with the weights around the pass itself, where no hook sees them."""
        training, precision, module = self._training, self.precision_plugin, self.lightning_module
        loss = training.prepare_backward(closure_loss) if training.needs_preparing else closure_loss
        self.pre_backward(loss)
        loss = precision.pre_backward(loss, module)
        training.backward(lambda scaled: precision.backward(scaled, module, optimizer, *args, **kwargs), loss)
        loss = precision.post_backward(loss, module)
        self.post_backward(loss)
        return loss

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> object:
        step = functools.partial(super().optimizer_step, optimizer, model=model, **kwargs)
        return self._training.run.commit(step, closure)

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._running().evaluation.begin()

    def on_train_end(self) -> None:
        super().on_train_end()
        self._last_entry = self._running().end_training()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._trainer_run and self._trainer_run.ending.are_all_here():
            self._trainer_run.synchronize()
        return super().lightning_module_state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        entry = self._trainer_run.entry_for(checkpoint) if self._trainer_run else None
        if (entry := entry or self._last_entry) and "optimizer_states" in checkpoint:
            checkpoint = {**checkpoint, ENTRY: entry}
        with checkpoints.saving(self, filepath, self._way_to_save) as target:
            super().save_checkpoint(checkpoint, target, storage_options)

    def barrier(self, name: str | None = None) -> None:
        end = self._trainer_run and self._trainer_run.ending
        if end and end.is_requeueing_alone:
            return
        # What a callback does about an exception must not replace it with the fault that it has caused.
        faults = (dist.DistBackendError,) if end and end.is_failing() else ()
        with contextlib.suppress(*faults), purpose(name or "strategy.barrier()"):
            super().barrier(name)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self._trainer_run:
            self._trainer_run.ending.fail(exception)

    def _guard_loops(self, run_loops: Callable[[], object]) -> object:
        try:
            return self._run_loops(run_loops)
        except BaseException as exception:
            self._running().fail(exception)
            raise

    def _run_loops(self, run_loops: Callable[[], object]) -> object:
        return self._running().run_loops(run_loops)

    def _begin_run(self, run: Run, earlier: TrainerRun | None = None) -> TrainerRun:
        """`earlier` is that of the generation before."""
        if earlier:
            earlier.close()
        self._run, self._trainer_run = run, TrainerRun(self.lightning_module.trainer, run, earlier)
        self._training = self._trainer_run.training
        return self._trainer_run

    def _running(self) -> TrainerRun:
        if self._trainer_run is None:
            raise RuntimeError("This hook of the strategy is for the Trainer to call, during a run")
        return self._trainer_run

    def _end_run(self) -> None:
        if self._trainer_run:
            self._trainer_run.close()
            self._patches.close()
            del self._training, self._patches
        self._trainer_run = self._run = None


class ReplicatedTrainer(TrainerStrategy):
    _regrouping: Regrouping | None = None

    def setup_environment(self) -> None:
        self._close_door()
        trainer = self.lightning_module and self.lightning_module.trainer
        is_fit = trainer and trainer.state.fn == "fit" and trainer.state.status == "running"
        if self._options.min_ranks and is_fit and not private.is_trial(trainer):
            self._open_door(self._options.min_ranks)
        try:
            super().setup_environment()
        except BaseException:
            self._close_door()
            raise
        if self._generations:
            self._regrouping = Regrouping(self, self._generations)
            self._patches.wrap(trainer, private.LOG_METRICS, self._regrouping.log_metrics)

    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            self._close_door()

    def setup_distributed(self) -> None:
        self._make_group()
        super().setup_distributed()

    def configure_ddp(self) -> None:
        self._check_model(self.model)
        super().configure_ddp()
        model = DdpModel(self.model, self._compression)
        self._compression._native.check_patterns()
        model.attach()
        summary = self._running().run.add(model)
        if not self._running().follows_another:
            rank_zero_info(summary)

    def _run_loops(self, run_loops: Callable[[], object]) -> object:
        return self._regrouping.train(run_loops) if self._regrouping else super()._run_loops(run_loops)

    def _open_door(self, min_ranks: int) -> None:
        place = self._seat or self._own_environment()._place()
        launcher = "multiprocessing" if self._spawn_variables else place.launcher
        if warning := torch.ops.cgx._why_not_to_regroup("ray" if "ray.train" in sys.modules else launcher):
            if place.global_rank == 0:
                log.warning(warning)
        elif max(place.world_size, min_ranks) > 1:
            self._generations = Generations(place, min_ranks, self._group_timeout)

    def _close_door(self) -> None:
        if self._generations:
            self._generations.close()
        self._generations = self._regrouping = None
