"""Every private name of Lightning that the strategies rely on, and the check that each is there.

What is here has no public counterpart in Lightning 2.4 to 2.6. The other files use only its public names.
"""

import atexit
import functools
import importlib
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch.torch_version import TorchVersion

from lightning_cgx._backend import variables
from lightning_cgx._launch import roll_call
from lightning_cgx._launch.children import await_children
from lightning_cgx._launch.environment import Environment
from lightning_cgx._options import Options
from lightning_cgx._torch.patches import Patches

if TYPE_CHECKING:
    _Base = Any  # the flavour's class, which follows the mixin in the list of bases
else:
    _Base = object

# Paths within a flavour's package. Methods end in (), and the rest are attributes of instances.
_SCRIPT_LAUNCHER = "strategies.launchers.subprocess_script._SubprocessScriptLauncher"
_SPAWN_LAUNCHER = "strategies.launchers.multiprocessing._MultiProcessingLauncher"
_FABRIC_CONNECTOR = "connector._Connector"
_TRAINER_CONNECTOR = "trainer.connectors.accelerator_connector._AcceleratorConnector"
_DATA_CONNECTOR = "trainer.connectors.data_connector"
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
    f"{_SCRIPT_LAUNCHER}._call_children_scripts()",
    f"{_SCRIPT_LAUNCHER}.procs",
    f"{_SPAWN_LAUNCHER}.launch()",
)
FABRIC_NAMES = (
    *_SHARED_NAMES,
    f"{_FABRIC_CONNECTOR}._check_config_and_set_final_flags()",
    "strategies.DDPStrategy._set_world_ranks()",
    "strategies.DDPStrategy._setup_distributed()",
)
TRAINER_NAMES = (
    *_SHARED_NAMES,
    *_ADDED_IN,
    f"{_TRAINER_CONNECTOR}._check_config_and_set_final_flags()",
    f"{_DATA_CONNECTOR}._InfiniteBarrier()",
    f"{_SPAWN_LAUNCHER}.get_extra_results()",
    f"{_SPAWN_LAUNCHER}.update_main_process_results()",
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
    f"{_CHECKPOINTS}.restore_model()",
    f"{_CHECKPOINTS}.restore_datamodule()",
    f"{_CHECKPOINTS}.restore_callbacks()",
)
_SHARDED_NAMES = (
    "strategies.ModelParallelStrategy._configure_launcher()",
    "strategies.ModelParallelStrategy._setup_distributed()",
    "strategies.ModelParallelStrategy._device_mesh",
)
SHARDED_FABRIC_NAMES = (*FABRIC_NAMES, *_SHARDED_NAMES, "strategies.ModelParallelStrategy._set_world_ranks()")
SHARDED_TRAINER_NAMES = (*TRAINER_NAMES, *_SHARDED_NAMES, "core.LightningModule._device_mesh")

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


def _exists(path: str) -> bool:
    owner_path, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_path)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, name.removesuffix("()")):
        return True
    # There is no instance to ask yet, but an attribute shows in the code of the methods that use it.
    members = (getattr(each, "fget", each) for _, each in inspect.getmembers(owner))
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    return any(name in method.__code__.co_names for method in filter(inspect.isfunction, methods))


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


class StrategyBase(_Base):
    """Turns Lightning's private calls into calls of `Launch`."""

    _package: str  # the flavour, such as "lightning.pytorch"
    _private_names: tuple[str, ...]
    _connector: str  # the class that reads the arguments of a Trainer or a Fabric
    _launcher: Any
    _ddp_kwargs: dict[str, Any]
    _works_after_launch = False  # as Fabric does, whose launch() may return at once
    _options: Options

    def __init__(self, **kwargs: Any) -> None:
        root = importlib.import_module(self._package.partition(".")[0])
        _warn_if_untested(root.__name__, root.__version__)
        names = *self._private_names, *(RESCUE_NAMES if self._options.marks_steps else ())
        names += REGROUPING_NAMES if self._options.min_ranks else ()
        paths = [f"{self._package}.{name}" for name in names_in(root.__version__, names)]
        if missing := [path for path in paths if not _exists(path)]:
            raise RuntimeError(
                f"CgxStrategy needs {', '.join(missing)}, which {root.__name__} {root.__version__} does not "
                f"have. Upgrade lightning-cgx, or run: pip install '{root.__name__}=={NEWEST_RELEASE}.*'"
            )
        environment_class = self._lightning_class("plugins.environments.ClusterEnvironment")
        _watch_plugins(self._lightning_class(self._connector), environment_class)
        super().__init__(**kwargs)

    def _lightning_class(self, path: str) -> Any:
        return pkgutil.resolve_name(f"{self._package}.{path}")

    def _arguments_for_ddp(self) -> dict[str, Any]:
        """Returns the strategy's arguments that Lightning passes on to DistributedDataParallel."""
        return self._ddp_kwargs

    def _replace_endless_barrier(self, barrier: Callable[[], Any]) -> None:
        """Until the run ends, `barrier()` is the context in which a Trainer calls prepare_data."""

    def _configure_launcher(self) -> None:
        if start_method := self._prepare_launch():
            self._launcher = _extend(self._lightning_class(_SPAWN_LAUNCHER))(self, start_method=start_method)
        else:
            launcher_class = _extend(self._lightning_class(_SCRIPT_LAUNCHER))
            self._launcher = launcher_class(self.cluster_environment, self.num_processes, self.num_nodes)
            self._launcher.time_for_children = self._group_timeout
            self._launcher.spares_survivors = self._options.marks_steps


class FabricBase(StrategyBase):
    _private_names: tuple[str, ...] = FABRIC_NAMES
    _connector = _FABRIC_CONNECTOR
    _works_after_launch = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _watch_fabric(self._lightning_class("Fabric"))

    def _set_world_ranks(self) -> None:
        self._settle_ranks()

    def _setup_distributed(self) -> None:
        self._make_group()
        super()._setup_distributed()


class TrainerBase(StrategyBase):
    _private_names: tuple[str, ...] = TRAINER_NAMES
    _connector = _TRAINER_CONNECTOR

    def set_world_ranks(self) -> None:
        self._settle_ranks()

    def _replace_endless_barrier(self, barrier: Callable[[], Any]) -> None:
        patches = roll_call.job.run.enter_context(Patches())
        patches.wrap(self._lightning_class(_DATA_CONNECTOR), "_InfiniteBarrier", lambda _theirs: barrier())


class _ShardedBase(StrategyBase):
    """Gives a ModelParallelStrategy what `Launch` expects of a DDPStrategy, and a mesh of our own making."""

    _node_count = 1

    def __init__(self, start_method: str, **kwargs: Any) -> None:
        self._ddp_kwargs = {}
        super().__init__(**kwargs)

    @property
    def num_nodes(self) -> int:
        return self._node_count

    @num_nodes.setter
    def num_nodes(self, num_nodes: int) -> None:
        self._node_count = num_nodes

    def setup_environment(self) -> None:
        self.accelerator.setup_device(self.root_device)
        self._make_group()
        self._setup_distributed()
        self._device_mesh = self._make_mesh()


class ShardedFabricBase(_ShardedBase, FabricBase):
    _private_names = SHARDED_FABRIC_NAMES

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(parallelize_fn=self._parallelize, **kwargs)


class ShardedTrainerBase(_ShardedBase, TrainerBase):
    _private_names = SHARDED_TRAINER_NAMES

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.lightning_module is not None:
            self.lightning_module._device_mesh = self._device_mesh


@functools.cache
def _watch_plugins(connector: Any, environment_class: type) -> None:
    """Tells a CgxStrategy of an environment among the plugins, which Lightning never shows to a strategy."""
    check = connector._check_config_and_set_final_flags

    @functools.wraps(check)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        strategy, plugins = kwargs.get("strategy"), kwargs.get("plugins")
        if isinstance(strategy, StrategyBase):
            kwargs["plugins"] = list(plugins) if isinstance(plugins, Iterable) else [plugins] * bool(plugins)
            if any(isinstance(each, environment_class) for each in kwargs["plugins"]):
                strategy._make_way_for_plugin()
        check(*args, **kwargs)

    connector._check_config_and_set_final_flags = wrapper


@functools.cache
def _watch_fabric(fabric_class: Any) -> None:
    """Tells a strategy what Lightning never shows to one: the loggers, and whether batches are moved."""
    construct, set_up = fabric_class.__init__, fabric_class.setup_dataloaders

    @functools.wraps(construct)
    def show_loggers(fabric: Any, *args: Any, **kwargs: Any) -> None:
        construct(fabric, *args, **kwargs)
        if isinstance(fabric.strategy, FabricBase):
            fabric.strategy._loggers = fabric.loggers

    @functools.wraps(set_up)
    def show_moving(fabric: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(fabric.strategy, FabricBase):
            fabric.strategy._moves_batches = kwargs.get("move_to_device", True)
        return set_up(fabric, *args, **kwargs)

    fabric_class.__init__, fabric_class.setup_dataloaders = show_loggers, show_moving


class _LauncherExtension(_Base):
    """For both of Lightning's launchers: the one that runs the script again, and the one that spawns."""

    procs: list[Any]
    unwatched: Sequence[Any] = ()

    def _call_children_scripts(self) -> None:
        if isinstance(self.cluster_environment, Environment):
            self.cluster_environment._begin_self_launch()
        super()._call_children_scripts()
        atexit.register(await_children, self.procs, self.time_for_children)
        if self.spares_survivors:  # Lightning kills all within seconds of the death of one of its `procs`
            self.unwatched, self.procs = self.procs, []

    def kill(self, signum: Any) -> None:
        super().kill(signum)
        for child in self.unwatched:
            child.send_signal(signum)

    @property
    def is_interactive_compatible(self) -> bool:
        # Lightning turns down the launcher that runs the script again, even where it has nobody to start.
        environment = getattr(self, "cluster_environment", None)
        is_idle = environment and (self.num_processes == 1 or environment.creates_processes_externally)
        return bool(is_idle) or super().is_interactive_compatible

    def launch(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes back the run's variables at its end."""
        # Lightning's launchers set these. Fabric's work may follow `launch`, and its loader workers need the
        # number of threads.
        names = [] if hasattr(self, "cluster_environment") else ["MASTER_PORT"]
        names += ["WORLD_SIZE", "OMP_NUM_THREADS"] if kwargs.get("trainer") else []
        with variables.restored(names), roll_call.job.run:
            return super().launch(function, *args, **kwargs)

    def get_extra_results(self, trainer: Any) -> dict[str, Any]:
        return {**super().get_extra_results(trainer), "cgx_stats": trainer.strategy.stats()}

    def update_main_process_results(self, trainer: Any, extra: dict[str, Any]) -> None:
        trainer.strategy._spawned_stats = extra["cgx_stats"]
        super().update_main_process_results(trainer, extra)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle cannot find a class that was made at run time.
        return _blank_launcher, type(self).__bases__[1:], super().__reduce_ex__(2)[2]


@functools.cache
def _extend(launcher_class: type) -> Any:
    return type(launcher_class.__name__, (_LauncherExtension, launcher_class), {})


def _blank_launcher(launcher_class: type) -> Any:
    return object.__new__(_extend(launcher_class))


class Fetcher:
    """What a loop of training expects of the object that it draws its batches from."""

    fetched, done = 0, False

    def __init__(self) -> None:
        self._start_profiler = self._stop_profiler = lambda: None

    def profiled(self, batches: Iterator[Any], end: object) -> Any:
        self._start_profiler()
        try:
            return next(batches, end)
        finally:
            self._stop_profiler()


def has_stepped(trainer: Any) -> bool:
    """Whether the latest batch left no accumulated gradients."""
    return not (trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate())


def is_epoch_done(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop._is_training_done


def validates_in_this_epoch(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop._should_check_val_epoch()


def end_restart(trainer: Any) -> None:
    """Has the loops go on as in any fit. What they would do on resuming differs from release to release."""
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop):
        loop._restarting = False
        getattr(loop, "on_iteration_done", bool)()


def call_hooks(trainer: Any, name: str, *args: object, with_callbacks: bool = True) -> None:
    call = trainer.strategy._lightning_class("trainer.call")
    if with_callbacks:
        call._call_callback_hooks(trainer, name, *args)
    call._call_lightning_module_hook(trainer, name, *args)


def is_trial(trainer: Any) -> bool:
    """Whether the fit is a fast_dev_run, or only serves the Tuner."""
    return bool(trainer.fast_dev_run) or any(
        getattr(each, "_early_exit", False) for each in trainer.callbacks
    )


def keep_version(logger: Any, version: int | None, *, by_force: bool = False) -> bool:
    """Gives a logger its folder. One that has found its own takes it only by force."""
    if (
        takes_it := version is not None
        and hasattr(logger, "_version")
        and (by_force or logger._version is None)
    ):
        logger._version = version
    return takes_it


def open_anew(logger: Any) -> Any:
    logger._experiment = None
    return logger.experiment


def close_bar(trainer: Any, bar: Any) -> None:
    if drawn := getattr(bar, "_train_progress_bar", None):
        drawn.close()
    bar.teardown(trainer, trainer.lightning_module, "fit")


def unwrap_model(strategy: Any) -> None:
    strategy.model._remove_autograd_hooks()
    strategy.model = strategy.lightning_module


def forget_loops(trainer: Any) -> None:
    """Drops the loaders, which were made for other ranks, and all that belongs to a step under way."""
    validation = trainer.fit_loop.epoch_loop.val_loop
    if validation._data_fetcher is not None:
        validation._data_fetcher.teardown()
    trainer.fit_loop._combined_loader = validation._combined_loader = validation._data_fetcher = None
    for results in metric_collections(trainer):
        results.clear()
    trainer._logger_connector.reset_metrics()
    getattr(getattr(trainer.precision_plugin, "scaler", None), "_per_optimizer_states", {}).clear()


def restore_in_place(trainer: Any, checkpoint: dict[str, Any], wrap_model: Callable[[], None]) -> None:
    """In the order in which a fit resumes."""
    connector = trainer._checkpoint_connector
    with Patches() as patches:
        patches.set(connector, "_loaded_checkpoint", checkpoint)
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        wrap_model()
        connector.restore_training_state()


def broadcasts_sigterm(trainer: Any) -> bool:
    return hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def validation_interval(trainer: Any) -> float | None:
    """Returns `val_check_interval` in seconds, if it is a time."""
    return getattr(trainer, "_val_check_time_interval", None)


def last_validation(trainer: Any) -> float:
    return trainer._last_val_time


def set_last_validation(trainer: Any, time: float) -> None:
    trainer._last_val_time = time


def evaluation_loops(trainer: Any) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


def metric_collections(trainer: Any) -> list[Any]:
    """That of training is first."""
    return [loop._results for loop in (trainer.fit_loop.epoch_loop, *evaluation_loops(trainer))]


def is_computed(metric: Any) -> bool:
    return metric._computed is not None


def epoch_names(results: Any, metric: Any) -> tuple[str, str]:
    """Returns the name of its value of an epoch for callbacks, and for loggers."""
    return results._forked_name(metric, False)


def set_synced(metric: Any, value: object, *, of_epoch: bool) -> None:
    if of_epoch:
        metric._computed = value
    else:
        metric._forward_cache = value


def evaluation_limits(loop: Any) -> list[float]:
    """Returns the batches of each loader, in a list that is new whenever they are."""
    return loop._max_batches


def combined_loader(loop: Any) -> Any:
    return loop._combined_loader


def mode_of(combined: Any) -> str:
    return combined._mode
