"""Lists the private names by the feature that needs them, and checks that each is there."""

import functools
import importlib
import inspect
import pkgutil
import warnings
from collections.abc import Iterable

from torch.torch_version import TorchVersion

from lightning_cgx._options import Options

# Paths within a flavour's package. Methods end in (), and the rest are attributes of instances.
SCRIPT_LAUNCHER = "strategies.launchers.subprocess_script._SubprocessScriptLauncher"
SPAWN_LAUNCHER = "strategies.launchers.multiprocessing._MultiProcessingLauncher"
FABRIC_CONNECTOR = "connector._Connector"
TRAINER_CONNECTOR = "trainer.connectors.accelerator_connector._AcceleratorConnector"
DATA_CONNECTOR = "trainer.connectors.data_connector"
_SIGNALS = "trainer.connectors.signal_connector._SignalConnector"
_METRICS = "trainer.connectors.logger_connector"
_LOGGING = f"{_METRICS}.logger_connector._LoggerConnector"
_CHECKPOINTS = "trainer.connectors.checkpoint_connector._CheckpointConnector"
OLDEST_RELEASE, NEWEST_RELEASE = "2.4", "2.6"
# An older release has nothing in the place of these.
_ADDED_IN = {
    "loops._FitLoop.on_iteration_done()": "2.5",
    "loops._TrainingEpochLoop._broadcast_sigterm_tensor()": "2.5.2",
    "loops._TrainingEpochLoop._val_check_time_interval": "2.6",
    "loops._TrainingEpochLoop._last_val_time": "2.6",
}
_SHARED_NAMES = (
    "strategies.DDPStrategy._configure_launcher()",
    "strategies.DDPStrategy._launcher",
    "strategies.DDPStrategy._ddp_kwargs",
    f"{SCRIPT_LAUNCHER}._call_children_scripts()",
    f"{SCRIPT_LAUNCHER}.procs",
    f"{SPAWN_LAUNCHER}.launch()",
)
FABRIC_NAMES = (
    *_SHARED_NAMES,
    f"{FABRIC_CONNECTOR}._check_config_and_set_final_flags()",
    "strategies.DDPStrategy._num_nodes",
    "strategies.DDPStrategy._set_world_ranks()",
    "strategies.DDPStrategy._setup_distributed()",
)
TRAINER_NAMES = (
    *_SHARED_NAMES,
    *_ADDED_IN,
    f"{TRAINER_CONNECTOR}._check_config_and_set_final_flags()",
    f"{DATA_CONNECTOR}._InfiniteBarrier()",
    f"{SPAWN_LAUNCHER}.get_extra_results()",
    f"{SPAWN_LAUNCHER}.update_main_process_results()",
    "trainer.trainer.Trainer._signal_connector",
    "trainer.trainer.Trainer._logger_connector",
    "trainer.trainer.Trainer._results",
    f"{_SIGNALS}._sigterm_notifier_fn()",
    f"{_SIGNALS}._slurm_sigusr_handler_fn()",
    f"{_SIGNALS}.received_sigterm",
    f"{_LOGGING}.on_batch_start()",
    f"{_LOGGING}.on_batch_end()",
    f"{_LOGGING}.on_epoch_end()",
    f"{_LOGGING}._first_loop_iter",
    f"{_LOGGING}._callback_metrics",
    f"{_METRICS}.result._ResultCollection.update_metrics()",
    f"{_METRICS}.result._ResultCollection.valid_items()",
    f"{_METRICS}.result._ResultCollection._forked_name()",
    f"{_METRICS}.result._ResultCollection._computed",
    f"{_METRICS}.result._ResultCollection._forward_cache",
    f"{_METRICS}.result._ResultMetric.has_reset",
    f"{_METRICS}.result._ResultMetric.cumulated_batch_size",
    "loops.fit_loop._select_data_fetcher()",
    "loops.fit_loop.sized_len()",
    "loops._FitLoop.setup_data()",
    "loops._FitLoop.on_advance_start()",
    "loops._FitLoop.on_advance_end()",
    "loops._FitLoop.on_run_end()",
    "loops._FitLoop.epoch_progress",
    "loops._FitLoop._should_accumulate()",
    "loops._FitLoop._combined_loader",
    "loops._FitLoop._combined_loader_states_to_load",
    "loops._FitLoop._last_train_dl_reload_epoch",
    "loops._FitLoop._restarting",
    "loops._TrainingEpochLoop.on_run_start()",
    "loops._TrainingEpochLoop.on_advance_end()",
    "loops._TrainingEpochLoop.update_lr_schedulers()",
    "loops._TrainingEpochLoop.batch_progress",
    "loops._TrainingEpochLoop._should_check_val_epoch()",
    "loops._TrainingEpochLoop._batches_that_stepped",
    "loops._TrainingEpochLoop._is_training_done",
    "loops._TrainingEpochLoop._results",
    "loops._EvaluationLoop.setup_data()",
    "loops._EvaluationLoop._store_dataloader_outputs()",
    "loops._EvaluationLoop._max_batches",
    "loops._EvaluationLoop._last_val_dl_reload_epoch",
    "loops.fetchers._DataFetcher._start_profiler",
    "loops.fetchers._DataFetcher._stop_profiler",
    "utilities.CombinedLoader._mode",
    "trainer.call._call_callback_hooks()",
    "trainer.call._call_lightning_module_hook()",
    "trainer.trainer.Trainer._run_stage()",
    "trainer.trainer.Trainer._checkpoint_connector",
    f"{_CHECKPOINTS}._restore_modules_and_callbacks()",
    f"{_CHECKPOINTS}._loaded_checkpoint",
)
RESCUE_NAMES = (
    "plugins.Precision._after_closure()",
    "callbacks.LearningRateFinder._early_exit",
    "loggers.CSVLogger._version",
    "loggers.CSVLogger._experiment",
    f"{_CHECKPOINTS}.restore_training_state()",
    f"{_CHECKPOINTS}.dump_checkpoint()",
)
REGROUPING_NAMES = (
    "loops.fit_loop._request_dataloader()",
    "loops._EvaluationLoop._data_fetcher",
    "loops._EvaluationLoop._combined_loader",
    "callbacks.TQDMProgressBar._train_progress_bar",
    f"{_LOGGING}.log_metrics()",
    f"{_LOGGING}.reset_metrics()",
    f"{_CHECKPOINTS}.restore_model()",
    f"{_CHECKPOINTS}.restore_datamodule()",
    f"{_CHECKPOINTS}.restore_callbacks()",
)
_SHARDED_NAMES = (
    "strategies.ModelParallelStrategy._configure_launcher()",
    "strategies.ModelParallelStrategy._setup_distributed()",
    "strategies.ModelParallelStrategy._device_mesh",
)
_SHARDED_FABRIC_NAMES = (*_SHARDED_NAMES, "strategies.ModelParallelStrategy._set_world_ranks()")
_SHARDED_TRAINER_NAMES = (*_SHARDED_NAMES, "core.LightningModule._device_mesh")


def needed_by(options: Options, is_fabrics: bool, is_sharded: bool) -> list[str]:
    return [
        *(FABRIC_NAMES if is_fabrics else TRAINER_NAMES),
        *(_SHARDED_FABRIC_NAMES if is_fabrics else _SHARDED_TRAINER_NAMES) * is_sharded,
        *RESCUE_NAMES * options.marks_steps,
        *REGROUPING_NAMES * bool(options.min_ranks),
    ]


def _exists(path: str) -> bool:
    owner_path, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_path)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, name.removesuffix("()")):
        return True
    # There is no instance to ask yet, but an attribute shows in the code of the methods that use it.
    members = (each for kind in getattr(owner, "__mro__", [owner]) for each in vars(kind).values())
    methods = (getattr(each, "fget", getattr(each, "__func__", each)) for each in members)
    functions = map(inspect.unwrap, filter(inspect.isfunction, methods))
    return any(name in each.__code__.co_names for each in filter(inspect.isfunction, functions))


def names_in(release: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if TorchVersion(release) >= _ADDED_IN.get(name, "0")]


def require_release(root: str) -> None:
    """Each flavour's package has a version of its own, and an installer upgrades only `lightning`."""
    version = importlib.import_module(root).__version__
    if TorchVersion(version) < f"{OLDEST_RELEASE}.dev0":
        name = root.replace("_", "-")
        raise ImportError(
            f"lightning-cgx needs {name} {OLDEST_RELEASE} or newer, and this is {version}. "
            f"Run: pip install '{name}>={OLDEST_RELEASE}'"
        )


@functools.cache
def _warn_if_untested(root: str, version: str) -> None:
    if TorchVersion(".".join(version.split(".")[:2])) > NEWEST_RELEASE:
        warnings.warn(
            f"lightning-cgx has been tested with {root} up to {NEWEST_RELEASE}, and this is {version}. "
            "It relies on the order in which Lightning's loops work. "
            f"Upgrade it, or run: pip install '{root}=={NEWEST_RELEASE}.*'",
            stacklevel=1,
        )


def require_names(package: str, names: Iterable[str]) -> None:
    root = importlib.import_module(package.partition(".")[0])
    _warn_if_untested(root.__name__, root.__version__)
    paths = [f"{package}.{name}" for name in names_in(root.__version__, names)]
    if missing := [path for path in paths if not _exists(path)]:
        raise RuntimeError(
            f"CgxStrategy needs {', '.join(missing)}, which {root.__name__} {root.__version__} does not "
            f"have. Upgrade lightning-cgx, or run: pip install '{root.__name__}=={NEWEST_RELEASE}.*'"
        )
