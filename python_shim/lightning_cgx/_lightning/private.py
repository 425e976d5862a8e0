"""Every private name of Lightning that CgxStrategy relies on, and the check that each is there.

What is here has no public counterpart in Lightning 2.6. The other files use only its public names.
"""

import functools
import importlib
import inspect
import os
import pkgutil
import subprocess
from typing import TYPE_CHECKING, Any

from lightning_cgx._lightning.environment import Environment

if TYPE_CHECKING:
    _Base = Any  # the flavour's class, which follows the mixin in the list of bases
else:
    _Base = object

# Paths within a flavour's package. Methods end in (), and the rest are attributes of instances.
_SCRIPT_LAUNCHER = "strategies.launchers.subprocess_script._SubprocessScriptLauncher"
_SPAWN_LAUNCHER = "strategies.launchers.multiprocessing._MultiProcessingLauncher"
_SHARED_NAMES = (
    "strategies.DDPStrategy._configure_launcher()",
    "strategies.DDPStrategy._launcher",
    f"{_SCRIPT_LAUNCHER}._call_children_scripts()",
    f"{_SPAWN_LAUNCHER}.launch()",
)
FABRIC_NAMES = (
    *_SHARED_NAMES,
    "strategies.DDPStrategy._set_world_ranks()",
    "strategies.DDPStrategy._setup_distributed()",
)
TRAINER_NAMES = (
    *_SHARED_NAMES,
    f"{_SCRIPT_LAUNCHER}.procs",
    f"{_SPAWN_LAUNCHER}.get_extra_results()",
    f"{_SPAWN_LAUNCHER}.update_main_process_results()",
    "trainer.trainer.Trainer._signal_connector",
    "trainer.connectors.signal_connector._SignalConnector._sigterm_notifier_fn()",
    "trainer.connectors.signal_connector._SignalConnector.received_sigterm",
    "loops._FitLoop.on_advance_end()",
    "loops._TrainingEpochLoop._broadcast_sigterm_tensor()",
    "loops._TrainingEpochLoop._batches_that_stepped",
)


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


class StrategyBase(_Base):
    """The base of CgxStrategy's parts. Turns Lightning's private calls into calls of `Launch`."""

    _package: str  # the flavour, such as "lightning.pytorch"
    _private_names: tuple[str, ...]
    _launcher: Any

    def __init__(self, **kwargs: Any) -> None:
        paths = [f"{self._package}.{name}" for name in self._private_names]
        if missing := [path for path in paths if not _exists(path)]:
            root = importlib.import_module(self._package.partition(".")[0])
            raise RuntimeError(
                f"CgxStrategy needs {', '.join(missing)}, which {root.__name__} {root.__version__} does not "
                f"have. Upgrade lightning-cgx, or run: pip install '{root.__name__}==2.6.*'"
            )
        super().__init__(**kwargs)

    def _lightning_class(self, path: str) -> Any:
        return pkgutil.resolve_name(f"{self._package}.{path}")

    def _configure_launcher(self) -> None:
        if start_method := self._prepare_launch():
            self._launcher = _extend(self._lightning_class(_SPAWN_LAUNCHER))(self, start_method=start_method)
        else:
            launcher_class = _extend(self._lightning_class(_SCRIPT_LAUNCHER))
            self._launcher = launcher_class(self.cluster_environment, self.num_processes, self.num_nodes)


class FabricBase(StrategyBase):
    _private_names = FABRIC_NAMES

    def _set_world_ranks(self) -> None:
        self._settle_ranks()

    def _setup_distributed(self) -> None:
        self._make_group()
        super()._setup_distributed()


class TrainerBase(StrategyBase):
    _private_names = TRAINER_NAMES
    _saved_for_requeue = False

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(checkpoint, filepath, storage_options)
        self._saved_for_requeue = os.path.basename(filepath).startswith("hpc_ckpt_")

    def barrier(self, name: str | None = None) -> None:
        # Lightning saves for a requeue inside a signal handler, which interrupts each rank somewhere else. A
        # barrier there would meet another rank's all-reduce. Only rank 0 writes, and it needs none.
        skip, self._saved_for_requeue = self._saved_for_requeue and name == "Trainer.save_checkpoint", False
        if not skip:
            super().barrier(name)


class _LauncherExtension(_Base):
    """For both of Lightning's launchers: the one that runs the script again, and the one that spawns."""

    def _call_children_scripts(self) -> None:
        if isinstance(self.cluster_environment, Environment):
            self.cluster_environment._begin_self_launch()
        super()._call_children_scripts()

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


def child_scripts(launcher: Any) -> list[subprocess.Popen[bytes]]:
    """Returns the processes that this one has started by running the script again."""
    return [child for child in getattr(launcher, "procs", []) if isinstance(child, subprocess.Popen)]


def logger_step(trainer: Any) -> int:
    """Unlike `global_step`, this counts a batch once, however many optimizers step in it."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class SigtermPatch:
    """Calls a subclass's `_on_signal` for SIGTERM, and its `_agree` where a fit looks for that signal."""

    _on_signal: Any
    _agree: Any

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._replacements = [
            (trainer._signal_connector, "_sigterm_notifier_fn", self._on_signal),
            (trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", self._before_batch),
            (trainer.fit_loop, "on_advance_end", self._end_epoch),
        ]
        for owner, name, replacement in self._replacements:
            setattr(owner, name, replacement)

    def remove(self) -> None:
        for owner, name, _ in self._replacements:
            delattr(owner, name)

    def _stop_trainer(self) -> None:
        self._trainer._signal_connector.received_sigterm = True

    def _before_batch(self) -> None:
        self._agree()
        if self._trainer.received_sigterm:
            loop = self._trainer.fit_loop.epoch_loop
            type(loop)._broadcast_sigterm_tensor(loop)  # raises the flavour's SIGTERMException

    def _end_epoch(self) -> None:
        self._agree()
        type(self._trainer.fit_loop).on_advance_end(self._trainer.fit_loop)
