"""The strategies' base classes, which override Lightning's private methods."""

import functools
import pkgutil
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from lightning_cgx._launch import roll_call
from lightning_cgx._lightning.private import names
from lightning_cgx._lightning.private.launchers import extended
from lightning_cgx._options import Options
from lightning_cgx._torch.patches import Patches

if TYPE_CHECKING:
    _Base = Any  # the flavour's class, which follows the mixin in the list of bases
else:
    _Base = object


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
        needed = [*self._private_names, *(names.RESCUE_NAMES if self._options.marks_steps else ())]
        names.require_names(
            self._package, [*needed, *(names.REGROUPING_NAMES if self._options.min_ranks else ())]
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
            self._launcher = extended(self._lightning_class(names.SPAWN_LAUNCHER))(
                self, start_method=start_method
            )
        else:
            launcher_class = extended(self._lightning_class(names.SCRIPT_LAUNCHER))
            self._launcher = launcher_class(self.cluster_environment, self.num_processes, self.num_nodes)
            self._launcher.time_for_children = self._group_timeout
            self._launcher.spares_survivors = self._options.marks_steps


class FabricBase(StrategyBase):
    _private_names: tuple[str, ...] = names.FABRIC_NAMES
    _connector = names.FABRIC_CONNECTOR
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
    _private_names: tuple[str, ...] = names.TRAINER_NAMES
    _connector = names.TRAINER_CONNECTOR

    def set_world_ranks(self) -> None:
        self._settle_ranks()

    def _replace_endless_barrier(self, barrier: Callable[[], Any]) -> None:
        patches = roll_call.job.run.enter_context(Patches())
        patches.wrap(
            self._lightning_class(names.DATA_CONNECTOR), "_InfiniteBarrier", lambda _theirs: barrier()
        )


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
    _private_names = names.SHARDED_FABRIC_NAMES

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(parallelize_fn=self._parallelize, **kwargs)


class ShardedTrainerBase(_ShardedBase, TrainerBase):
    _private_names = names.SHARDED_TRAINER_NAMES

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
