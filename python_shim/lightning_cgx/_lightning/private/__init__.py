"""Every private name of Lightning that the strategies rely on. This file has those of the Trainer's loops.

They have no public counterpart in Lightning 2.4 to 2.6. Files outside this folder use only its public names.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from lightning_cgx._lightning.hints import Checkpoint, CombinedLoader, Logger, ProgressBar, Trainer
from lightning_cgx._torch.patches import Patches, assign, lookup

if TYPE_CHECKING:
    from lightning.pytorch.loops import _EvaluationLoop
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric

    EvaluationLoop = _EvaluationLoop
    Results = _ResultCollection
    Logged = _ResultMetric
else:
    EvaluationLoop = Results = Logged = object

# Methods that a run wraps, as paths from the Trainer. A Callback could serve for a few. But it would show in
# trainer.callbacks, whose order programs rely on, and which the Tuner replaces.
RUN_STAGE = "_run_stage"
ON_SIGTERM = "_signal_connector._sigterm_notifier_fn"
ON_REQUEUE_SIGNAL = "_signal_connector._slurm_sigusr_handler_fn"
BROADCAST_SIGTERM = "fit_loop.epoch_loop._broadcast_sigterm_tensor"
SET_UP_LOADER = "fit_loop.setup_data"
START_EPOCH = "fit_loop.on_advance_start"  # runs its first hooks
BEGIN_EPOCH = "fit_loop.epoch_loop.on_run_start"  # starts its loader
BEGIN_BATCH = "_logger_connector.on_batch_start"
BEFORE_OPTIMIZER_MOVES = "precision_plugin._after_closure"
STEP_SCHEDULERS = "fit_loop.epoch_loop.update_lr_schedulers"
END_HOOKS_OF_BATCH = "_logger_connector.on_batch_end"
END_BATCH = "fit_loop.epoch_loop.on_advance_end"  # validates if that is due
VALIDATE = "fit_loop.epoch_loop.val_loop.run"
END_LOADER = "_store_dataloader_outputs"  # from a loop of evaluation
END_HOOKS_OF_EPOCH = "_logger_connector.on_epoch_end"
END_EPOCH = "fit_loop.on_advance_end"
END_FIT = "fit_loop.on_run_end"
RESTORE_MODEL = "_checkpoint_connector._restore_modules_and_callbacks"
RESTORE_TRAINING = "_checkpoint_connector.restore_training_state"
RESTORE_LOOPS = "fit_loop.load_state_dict"
LOG_METRICS = "_logger_connector.log_metrics"
# In the module of the fit's loop.
REQUEST_LOADER, MAKE_FETCHER, MEASURE_LOADER = "_request_dataloader", "_select_data_fetcher", "sized_len"

# What a run reads or sets, likewise.
RECEIVED_SIGTERM = "_signal_connector.received_sigterm"
LOGGER_STEP = "fit_loop.epoch_loop._batches_that_stepped"  # counts a batch once, however many optimizers step
IS_FIRST_BATCH = "_logger_connector._first_loop_iter"  # in which a hook's metrics are reset
CALLBACK_METRICS = "_logger_connector._callback_metrics"
ACTIVE_METRICS = "_results"
LOADED_CHECKPOINT = "_checkpoint_connector._loaded_checkpoint"
TRAINING_LOADER = "fit_loop._combined_loader"
DDP_ARGUMENTS = "_ddp_kwargs"  # from the strategy
LOADER_STATES = "fit_loop._combined_loader_states_to_load"
EPOCHS_OF_LOADING = (
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
)
DUMP_CHECKPOINT = "_checkpoint_connector.dump_checkpoint"

_STAGES = "ready", "started", "processed", "completed"


class Fetcher:
    """What a loop of training expects of the object that it draws its batches from."""

    fetched, done = 0, False

    def __init__(self) -> None:
        self._start_profiler = self._stop_profiler = lambda: None

    def profiled(self, batches: Iterator[object], end: object) -> object:
        self._start_profiler()
        try:
            return next(batches, end)
        finally:
            self._stop_profiler()


def counts_of(tracker: object) -> list[int]:
    return [getattr(tracker, stage) for stage in _STAGES]


def set_counts(tracker: object, count: int) -> None:
    for stage in _STAGES:
        setattr(tracker, stage, count)


def has_stepped(trainer: Trainer) -> bool:
    """Whether the latest batch left no accumulated gradients."""
    return not (trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate())


def is_epoch_done(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._is_training_done


def validates_in_this_epoch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_check_val_epoch()


def end_restart(trainer: Trainer) -> None:
    """Has the loops go on as in any fit. What they would do on resuming differs from release to release."""
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop):
        loop._restarting = False
        getattr(loop, "on_iteration_done", bool)()


def call_hooks(trainer: Trainer, name: str, *args: object, with_callbacks: bool = True) -> None:
    call = trainer.strategy._lightning_class("trainer.call")
    if with_callbacks:
        call._call_callback_hooks(trainer, name, *args)
    call._call_lightning_module_hook(trainer, name, *args)


def is_trial(trainer: Trainer) -> bool:
    """Whether the fit is a fast_dev_run, or only serves the Tuner."""
    return bool(trainer.fast_dev_run) or any(
        getattr(each, "_early_exit", False) for each in trainer.callbacks
    )


def keep_version(logger: Logger, version: int | None, *, by_force: bool = False) -> bool:
    """Gives a logger its folder. One that has found its own takes it only by force."""
    if version is None or not hasattr(logger, "_version") or not (by_force or logger._version is None):
        return False
    logger._version = version
    return True


def open_anew(logger: Logger, columns: list[str]) -> None:
    """For a CSVLogger."""
    assign(logger, "_experiment", None)
    assign(logger, "experiment.metrics_keys", columns)


def close_bar(trainer: Trainer, bar: ProgressBar) -> None:
    if drawn := getattr(bar, "_train_progress_bar", None):
        drawn.close()
    bar.teardown(trainer, trainer.lightning_module, "fit")


def forget_loops(trainer: Trainer) -> None:
    """Drops the loaders, which were made for other ranks, and all that belongs to a step under way."""
    validation = trainer.fit_loop.epoch_loop.val_loop
    if validation._data_fetcher is not None:
        validation._data_fetcher.teardown()
    trainer.fit_loop._combined_loader = validation._combined_loader = validation._data_fetcher = None
    for results in metric_collections(trainer):
        results.clear()
    trainer._logger_connector.reset_metrics()


def restore_in_place(trainer: Trainer, checkpoint: Checkpoint, wrap_model: Callable[[], None]) -> None:
    """In the order in which a fit resumes."""
    connector = trainer._checkpoint_connector
    with Patches() as patches:
        patches.set(connector, "_loaded_checkpoint", checkpoint)
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        wrap_model()
        connector.restore_training_state()


def broadcasts_sigterm(trainer: Trainer) -> bool:
    return hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def validation_interval(trainer: Trainer) -> float | None:
    """Returns `val_check_interval` in seconds, if it is a time."""
    return getattr(trainer, "_val_check_time_interval", None)


def last_validation(trainer: Trainer) -> float:
    return vars(trainer)["_last_val_time"]


def set_last_validation(trainer: Trainer, time: float) -> None:
    vars(trainer)["_last_val_time"] = time


def evaluation_loops(trainer: Trainer) -> list[EvaluationLoop]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


def metric_collections(trainer: Trainer) -> list[Results]:
    """That of training is first."""
    return [loop._results for loop in (trainer.fit_loop.epoch_loop, *evaluation_loops(trainer))]


def is_computed(metric: Logged) -> bool:
    return metric._computed is not None


def epoch_names(results: Results, metric: Logged) -> tuple[str, str]:
    """Returns the name of its value of an epoch for callbacks, and for loggers."""
    return results._forked_name(metric, False)


def set_synced(metric: Logged, value: torch.Tensor | None, *, of_epoch: bool) -> None:
    if of_epoch:
        assign(metric, "_computed", value)
    else:
        metric._forward_cache = value


def evaluation_limits(loop: EvaluationLoop) -> list[float]:
    """Returns the batches of each loader, in a list that is new whenever they are."""
    return loop._max_batches


def loaders_of(loop: EvaluationLoop) -> list[object]:
    return lookup(loop, "_combined_loader").flattened


def mode_of(combined: CombinedLoader) -> str:
    return combined._mode
