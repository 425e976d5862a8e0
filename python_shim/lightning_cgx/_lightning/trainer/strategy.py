"""The Trainer's strategies: their public hooks, each of which hands over to the run."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_cgx._backend import ending
from lightning_cgx._backend.purpose import purpose
from lightning_cgx._compression import Stats
from lightning_cgx._formats import ENTRY, Entry
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Checkpoint, Trainer
from lightning_cgx._lightning.regrouping.regrouping import Regrouping
from lightning_cgx._lightning.strategy import Strategy
from lightning_cgx._lightning.trainer.run import TrainerRun
from lightning_cgx._lightning.trainer.training import Training
from lightning_cgx._run import Closure, Run
from lightning_cgx._torch.hook import DdpModel
from lightning_cgx._torch.loaders import Loader
from lightning_cgx._torch.patches import Patches

if TYPE_CHECKING:  # the class of the flavour follows ours in the list of bases
    import lightning.pytorch as pl
    from lightning.pytorch.strategies import DDPStrategy as _Ddp
    from lightning.pytorch.strategies import ParallelStrategy as _Parallel
    from lightning.pytorch.utilities.types import STEP_OUTPUT
else:
    _Parallel = _Ddp = object


class TrainerStrategy(Strategy, _Parallel):
    _of_run = "_run", "_loop", "_training", "_patches", "_regrouping"
    _loop: TrainerRun | None = None
    _training: Training  # of that run
    _patches: Patches  # that last for all generations of that run
    _spawned_stats: Stats | None = None  # from the process that ran the fit, if this one did not
    _last_entry: Entry | None = None  # for a checkpoint after the fit

    if TYPE_CHECKING:  # the Trainer connects these before it calls any hook below
        model: nn.Module

        @property
        def lightning_module(self) -> pl.LightningModule: ...

    def stats(self) -> Stats:
        return self._spawned_stats or super().stats()

    def set_world_ranks(self) -> None:
        self._launch.settle_ranks()

    def setup_environment(self) -> None:
        super().setup_environment()
        self._replace_endless_barrier()
        ending.watch_for_interrupts()  # an earlier run's teardown has set the signal handlers anew
        self._end_run()
        if not self._is_in_run():
            return
        if self._own_trainer.state.fn == "fit":
            self._compression._restart()
            self._spawned_stats = self._last_entry = None
        run, self._patches = self._make_run(), Patches()
        self._patches.wrap(self._own_trainer, private.RUN_STAGE, self._guard_loops)
        self._begin_run(run).begin(is_late=self._launch.is_quiet, regroups=bool(self._launch.generations))

    def setup_optimizers(self, trainer: "pl.Trainer") -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            self._running().run.add_optimizer(optimizer)

    def teardown(self) -> None:
        rescue = self._loop and self._loop.rescue
        self._end_run()
        super().teardown()  # which waits for checkpoints that are written in the background
        if rescue:
            rescue.close()

    def process_dataloader(self, dataloader: object) -> Loader:
        loader = cast(Loader, super().process_dataloader(dataloader))
        return self._loop.prepare_loader(loader) if self._loop else loader

    def on_train_start(self) -> None:
        super().on_train_start()
        self._running().begin_training()

    def training_step(self, *args: object, **kwargs: object) -> "STEP_OUTPUT":
        return self._training.step(super().training_step, args, kwargs)  # type: ignore[return-value]

    def backward(
        self, closure_loss: torch.Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object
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
        self, optimizer: Optimizer, closure: Closure, model: nn.Module | None = None, **kwargs: Any
    ) -> object:
        step = functools.partial(super().optimizer_step, optimizer, model=model, **kwargs)
        return self._training.run.commit(step, closure)

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._running().evaluation.begin()

    def on_train_end(self) -> None:
        super().on_train_end()
        self._last_entry = self._running().end_training()

    def lightning_module_state_dict(self) -> Checkpoint:
        if self._loop and self._loop.ending.are_all_here():
            self._loop.synchronize()
        return super().lightning_module_state_dict()

    def save_checkpoint(
        self, checkpoint: Checkpoint, filepath: str | Path, storage_options: object = None
    ) -> None:
        entry = self._loop.entry_for(checkpoint) if self._loop else None
        if (entry := entry or self._last_entry) and "optimizer_states" in checkpoint:
            checkpoint = {**checkpoint, ENTRY: entry}
        with self._saving(filepath) as target:
            super().save_checkpoint(checkpoint, target, storage_options)

    def barrier(self, name: str | None = None) -> None:
        end = self._loop and self._loop.ending
        if end and end.is_requeueing_alone:
            return
        # What a callback does about an exception must not replace it with the fault that it has caused.
        faults = (dist.DistBackendError,) if end and end.is_failing() else ()
        with contextlib.suppress(*faults), purpose(name or "strategy.barrier()"):
            super().barrier(name)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self._loop:
            self._loop.ending.fail(exception)

    @property
    def _own_trainer(self) -> Trainer:
        return cast(Trainer, self.lightning_module.trainer)

    def _is_in_run(self) -> bool:
        """A program may also call setup_environment by hand."""
        return self.lightning_module is not None and self._own_trainer.state.status == "running"

    def _latest_module(self) -> nn.Module:
        return self.lightning_module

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
        self._run, self._loop = run, TrainerRun(self._own_trainer, run, earlier)
        self._training = self._loop.training
        if earlier:
            earlier.run.team.disband()
        return self._loop

    def _running(self) -> TrainerRun:
        if self._loop is None:
            raise RuntimeError("This hook of the strategy is for the Trainer to call, during a run")
        return self._loop

    def _end_run(self) -> None:
        if self._loop:
            self._loop.close()
            self._patches.close()
            del self._training, self._patches
        self._loop = self._run = None


class ReplicatedTrainer(TrainerStrategy, _Ddp):
    _regrouping: Regrouping | None = None

    def setup_environment(self) -> None:
        self._close_door()
        is_fit = self._is_in_run() and self._own_trainer.state.fn == "fit"
        if self._options.min_ranks and is_fit and not private.is_trial(self._own_trainer):
            self._launch.open_door(self._options.min_ranks)
        try:
            super().setup_environment()
        except BaseException:
            self._close_door()
            raise
        if self._launch.generations:
            self._regrouping = Regrouping(self, self._launch.generations)
            self._patches.wrap(self._own_trainer, private.LOG_METRICS, self._regrouping.log_metrics)

    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            self._close_door()

    def setup_distributed(self) -> None:
        self._launch.make_group(self.root_device)
        super().setup_distributed()

    def configure_ddp(self) -> None:
        self._check_model(self.model)
        super().configure_ddp()
        run = self._running().run
        model = DdpModel(cast(DistributedDataParallel, self.model), run.compression, run.team)
        run.native.check_patterns()
        model.attach()
        summary = run.add(model)
        if run.team.generation.number == 0:
            rank_zero_info(summary)

    def _run_loops(self, run_loops: Callable[[], object]) -> object:
        return self._regrouping.train(run_loops) if self._regrouping else super()._run_loops(run_loops)

    def _close_door(self) -> None:
        self._launch.close_door()
        self._regrouping = None
