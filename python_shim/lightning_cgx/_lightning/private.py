"""Every private name of Lightning that CgxStrategy relies on, and the check that each is there.

What is here has no public counterpart in Lightning 2.4 to 2.6. The other files use only its public names.
"""

import atexit
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch.torch_version import TorchVersion

from lightning_cgx._backend import variables
from lightning_cgx._launch import roll_call
from lightning_cgx._launch.children import await_children
from lightning_cgx._launch.environment import Environment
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
_CHECKPOINTS = "trainer.connectors.checkpoint_connector._CheckpointConnector"
OLDEST_RELEASE = "2.4"
# An older release has nothing in the place of these.
_ADDED_IN = {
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
    f"{_METRICS}.logger_connector._LoggerConnector.on_batch_start()",
    f"{_METRICS}.logger_connector._LoggerConnector.on_epoch_end()",
    f"{_METRICS}.result._ResultCollection.update_metrics()",
    f"{_METRICS}.result._ResultCollection.valid_items()",
    f"{_METRICS}.result._ResultCollection._forked_name()",
    f"{_METRICS}.result._ResultCollection._computed",
    f"{_METRICS}.result._ResultCollection._forward_cache",
    "loops._FitLoop.on_advance_end()",
    "loops._FitLoop.on_run_end()",
    "loops._FitLoop._should_accumulate()",
    "loops._TrainingEpochLoop.on_run_start()",
    "loops._TrainingEpochLoop.on_advance_end()",
    "loops._TrainingEpochLoop._batches_that_stepped",
    "loops._TrainingEpochLoop._is_training_done",
    "loops._TrainingEpochLoop._results",
    "loops._TrainingEpochLoop.advance()",
    "loops._TrainingEpochLoop.reset()",
    "loops._FitLoop.setup_data()",
    "loops._FitLoop._load_combined_loader_states()",
    "loops._FitLoop._combined_loader",
    "loops._FitLoop._data_fetcher",
    "loops._FitLoop._restarting",
    "loops._EvaluationLoop.setup_data()",
    "loops._EvaluationLoop._store_dataloader_outputs()",
    "loops._EvaluationLoop._max_batches",
    "loops.fetchers._PrefetchDataFetcher.batches",
    "loops.fetchers._DataFetcher.fetched",
    "utilities.CombinedLoader._mode",
    "plugins.Precision._after_closure()",
    "trainer.trainer.Trainer._run_stage()",
    "trainer.trainer.Trainer._checkpoint_connector",
    f"{_CHECKPOINTS}._restore_modules_and_callbacks()",
    f"{_CHECKPOINTS}.restore_training_state()",
    f"{_CHECKPOINTS}.dump_checkpoint()",
    f"{_CHECKPOINTS}._loaded_checkpoint",
)
_SHARDED_NAMES = (
    "strategies.ModelParallelStrategy._configure_launcher()",
    "strategies.ModelParallelStrategy._setup_distributed()",
    "strategies.ModelParallelStrategy._device_mesh",
)
SHARDED_FABRIC_NAMES = (*FABRIC_NAMES, *_SHARDED_NAMES, "strategies.ModelParallelStrategy._set_world_ranks()")
SHARDED_TRAINER_NAMES = (*TRAINER_NAMES, *_SHARDED_NAMES, "core.LightningModule._device_mesh")

# Methods that a run wraps, as paths from the Trainer. Lightning has no hooks at these places.
ON_SIGTERM = "_signal_connector._sigterm_notifier_fn"
ON_REQUEUE_SIGNAL = "_signal_connector._slurm_sigusr_handler_fn"
BROADCAST_SIGTERM = "fit_loop.epoch_loop._broadcast_sigterm_tensor"
BEGIN_EPOCH = "fit_loop.epoch_loop.on_run_start"
END_BATCH = "fit_loop.epoch_loop.on_advance_end"
VALIDATE = "fit_loop.epoch_loop.val_loop.run"
END_EPOCH = "fit_loop.on_advance_end"
END_FIT = "fit_loop.on_run_end"
BEGIN_BATCH_OF_METRICS = "_logger_connector.on_batch_start"
END_EPOCH_OF_METRICS = "_logger_connector.on_epoch_end"
RUN_STAGE = "_run_stage"
RUN_BATCH = "fit_loop.epoch_loop.advance"
BEFORE_FIRST_FETCH = "fit_loop._load_combined_loader_states"
BEFORE_OPTIMIZER_MOVES = "precision_plugin._after_closure"
RESTORE_MODEL = "_checkpoint_connector._restore_modules_and_callbacks"
RESTORE_TRAINING = "_checkpoint_connector.restore_training_state"
END_LOADER = "_store_dataloader_outputs"  # from a loop of evaluation


def _exists(path: str) -> bool:
    owner_path, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_path)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, name.removesuffix("()")):
        return True
    # There is no instance to ask yet, but an attribute shows in the code of the methods that use it.
    methods = (inspect.unwrap(method) for _, method in inspect.getmembers(owner, inspect.isfunction))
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


class StrategyBase(_Base):
    """The base of CgxStrategy's parts. Turns Lightning's private calls into calls of `Launch`."""

    _package: str  # the flavour, such as "lightning.pytorch"
    _private_names: tuple[str, ...]
    _connector: str  # the class that reads the arguments of a Trainer or a Fabric
    _launcher: Any
    _ddp_kwargs: dict[str, Any]
    _works_after_launch = False  # as Fabric does, whose launch() may return at once
    _is_sharded = False

    def __init__(self, **kwargs: Any) -> None:
        root = importlib.import_module(self._package.partition(".")[0])
        paths = [f"{self._package}.{name}" for name in names_in(root.__version__, self._private_names)]
        if missing := [path for path in paths if not _exists(path)]:
            raise RuntimeError(
                f"CgxStrategy needs {', '.join(missing)}, which {root.__name__} {root.__version__} does not "
                f"have. Upgrade lightning-cgx, or run: pip install '{root.__name__}==2.6.*'"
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
            self._launcher.spares_survivors = not self._is_sharded and bool(self._rescue_dir)


class FabricBase(StrategyBase):
    _private_names: tuple[str, ...] = FABRIC_NAMES
    _connector = _FABRIC_CONNECTOR
    _works_after_launch = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _watch_loggers(self._lightning_class("Fabric"))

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
def _watch_loggers(fabric_class: Any) -> None:
    """Tells a CgxStrategy of its Fabric's loggers, which Lightning never shows to a strategy either."""
    construct = fabric_class.__init__

    @functools.wraps(construct)
    def wrapper(fabric: Any, *args: Any, **kwargs: Any) -> None:
        construct(fabric, *args, **kwargs)
        if isinstance(fabric.strategy, FabricBase):
            fabric.strategy._fabric_loggers = fabric.loggers

    fabric_class.__init__ = wrapper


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


def logger_step(trainer: Any) -> int:
    """Unlike `global_step`, this counts a batch once, however many optimizers step in it."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def has_stepped(trainer: Any) -> bool:
    """Whether the latest batch left no accumulated gradients."""
    return not (trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate())


def end_restart(trainer: Any) -> None:
    trainer.fit_loop._restarting = False  # the public setter stays true under max_steps


def is_epoch_done(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop._is_training_done


def broadcasts_sigterm(trainer: Any) -> bool:
    return hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def set_received_sigterm(trainer: Any) -> None:
    trainer._signal_connector.received_sigterm = True


def sigterm_exception(trainer: Any) -> BaseException:
    return trainer.strategy._lightning_class("utilities.exceptions.SIGTERMException")()


def validation_clock(trainer: Any) -> tuple[float | None, float]:
    """Returns `val_check_interval` in seconds, if it is a time, and when validation last ended."""
    return getattr(trainer, "_val_check_time_interval", None), getattr(trainer, "_last_val_time", 0.0)


def set_last_validation(trainer: Any, time: float) -> None:
    trainer._last_val_time = time


def metric_collections(trainer: Any) -> list[Any]:
    return [loop._results for loop in (trainer.fit_loop.epoch_loop, *evaluation_loops(trainer))]


def active_metrics(trainer: Any) -> Any:
    return trainer._results


def is_computed(metric: Any) -> bool:
    return metric._computed is not None


def set_synced(metric: Any, value: Any, *, of_epoch: bool) -> None:
    if of_epoch:
        metric._computed = value
    else:
        metric._forward_cache = value


def epoch_names(results: Any, metric: Any) -> tuple[str, str]:
    """Returns the names that callbacks and loggers know a metric by."""
    return results._forked_name(metric, False)


def evaluation_loops(trainer: Any) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


def evaluation_limits(loop: Any) -> Any:
    """Returns the batches of each loader, in a list that is new whenever they are. A fit's loop has none."""
    return getattr(loop, "_max_batches", None)


def combined_loader(loop: Any) -> Any:
    return loop._combined_loader


def limited_length(combined: Any) -> Any:
    return (min if combined._mode == "min_size" else max)(combined.limits)


def batches_ahead(trainer: Any) -> int:
    """Lightning fetches ahead from a loader without a length, to know its last batch."""
    return len(trainer.fit_loop._data_fetcher.batches)


def takes_iterator(trainer: Any) -> bool:
    """Whether training_step draws its batches itself."""
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters


@functools.cache
def _redealt(combined_class: Any) -> type:
    class Redealt(combined_class):
        """A CombinedLoader whose batches pass through `deal`. Lightning finds its length by its class."""

        def __iter__(self) -> Any:
            super().__iter__()
            self.dealt = self.deal(iter(super().__next__, None))
            return self

        def __next__(self) -> Any:
            return next(self.dealt)

        def __len__(self) -> int:
            return self.length  # infinity is a TypeError, which says that there is no length

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return combined_class, (self.iterables, self._mode)

    return Redealt


def redeal(combined: Any, deal: Callable[[Any], Any], length: float) -> None:
    combined.__class__ = _redealt(combined.__class__)
    combined.deal, combined.length = deal, length


def stop_redealing(combined: Any) -> None:
    if getattr(combined, "deal", None):
        combined.__class__ = type(combined).__base__
        combined.deal = combined.dealt = None


def loaded_checkpoint(trainer: Any) -> dict[str, Any]:
    return trainer._checkpoint_connector._loaded_checkpoint


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(False)
