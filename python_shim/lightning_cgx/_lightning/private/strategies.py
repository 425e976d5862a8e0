"""The strategies' base class, which stands between Lightning's private methods and a `Launch`."""

import functools
import operator
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from lightning_cgx._launch import roll_call
from lightning_cgx._launch.environment import Environment
from lightning_cgx._lightning import ddp_arguments
from lightning_cgx._lightning.launch import Launch
from lightning_cgx._lightning.private import names
from lightning_cgx._lightning.private.launchers import extended
from lightning_cgx._options import Options
from lightning_cgx._run import Logger
from lightning_cgx._team import endless_barrier
from lightning_cgx._torch.patches import Patches, assign, lookup

_T = TypeVar("_T")

if TYPE_CHECKING:
    from lightning.fabric import Fabric

    class _Base:
        """What all flavours' classes have, one of which follows ours in the list of bases."""

        _launcher: Any
        accelerator: Any
        checkpoint_io: Any
        local_rank: int

        def __init__(self, **kwargs: object) -> None: ...
        def __getstate__(self) -> dict[str, object]: ...
        def setup_environment(self) -> None: ...
        def _setup_distributed(self) -> None: ...
        def barrier(self, name: str | None = None) -> None: ...
        def broadcast(self, obj: _T, src: int = 0) -> _T: ...

else:
    _Base = object


def _of_launch(name: str) -> Any:  # noqa: ANN401
    path = f"_launch.{name}"
    return property(operator.attrgetter(path), lambda self, value: assign(self, path, value))


class StrategyBase(_Base):
    _package: str  # the flavour, such as "lightning.pytorch"
    _environment_class: type[Environment]  # its CgxEnvironment
    _is_fabrics = _is_sharded = False
    _device_mesh: DeviceMesh | None
    _loggers: Sequence[Logger] = ()  # these two are a Fabric's
    _moves_batches = True

    cluster_environment = _of_launch("cluster_environment")
    parallel_devices = _of_launch("parallel_devices")
    root_device: torch.device = _of_launch("root_device")
    global_rank: int = _of_launch("global_rank")
    is_global_zero: bool = _of_launch("is_global_zero")
    world_size: int = _of_launch("world_size")
    num_processes: int = _of_launch("num_processes")
    num_nodes: int = _of_launch("num_nodes")
    _num_nodes: int = _of_launch("requested_nodes")  # Fabric assigns this one

    def __init__(self, options: Options, launch: Launch, **kwargs: object) -> None:
        self._options, self._launch = options, launch
        self._ddp_kwargs: dict[str, object] = {}
        names.require_names(self._package, names.needed_by(options, self._is_fabrics, self._is_sharded))
        connector = names.FABRIC_CONNECTOR if self._is_fabrics else names.TRAINER_CONNECTOR
        environment_class = self._lightning_class("plugins.environments.ClusterEnvironment")
        _watch_plugins(self._lightning_class(connector), environment_class)
        if self._is_fabrics:
            _watch_fabric(self._lightning_class("Fabric"))
        super().__init__(process_group_backend=launch.backend, timeout=launch.timeout, **kwargs)
        ddp_arguments.check_wrapper(self._ddp_kwargs, for_trainer=not self._is_fabrics)

    def _lightning_class(self, path: str) -> Any:  # noqa: ANN401
        return pkgutil.resolve_name(f"{self._package}.{path}")

    def _configure_launcher(self) -> None:
        if start_method := self._launch.choose_start_method():
            launcher_class = extended(self._lightning_class(names.SPAWN_LAUNCHER))
            self._launcher = launcher_class(self, start_method=start_method)
        else:
            launcher_class = extended(self._lightning_class(names.SCRIPT_LAUNCHER))
            self._launcher = launcher_class(self.cluster_environment, self.num_processes, self.num_nodes)
            self._launcher.time_for_children = self._launch.timeout
            self._launcher.spares_survivors = self._options.marks_steps

    def _set_world_ranks(self) -> None:
        self._launch.settle_ranks()

    def _setup_distributed(self) -> None:
        self._launch.make_group(self.root_device)
        super()._setup_distributed()

    def _set_up_with_mesh(self, make_mesh: Callable[[], DeviceMesh]) -> None:
        """Does what a ModelParallelStrategy's setup_environment does, with a mesh of our own."""
        self.accelerator.setup_device(self.root_device)
        self._setup_distributed()
        self._device_mesh = make_mesh()
        if (module := getattr(self, "lightning_module", None)) is not None:  # a Fabric has none
            module._device_mesh = self._device_mesh

    def _replace_endless_barrier(self) -> None:
        """Until the run ends, a Trainer calls prepare_data within ours."""
        patches = roll_call.job.run.enter_context(Patches())
        connector = self._lightning_class(names.DATA_CONNECTOR)
        patches.wrap(connector, "_InfiniteBarrier", lambda _theirs: endless_barrier())


@functools.cache
def _watch_plugins(connector: type, environment_class: type) -> None:
    """Tells a CgxStrategy of an environment among the plugins, which Lightning never shows to a strategy."""
    check = lookup(connector, "_check_config_and_set_final_flags")

    @functools.wraps(check)
    def wrapper(*args: object, **kwargs: object) -> None:
        strategy, plugins = kwargs.get("strategy"), kwargs.get("plugins")
        if isinstance(strategy, StrategyBase):
            kwargs["plugins"] = listed = (
                [*plugins] if isinstance(plugins, Iterable) else [plugins] * bool(plugins)
            )
            if any(isinstance(each, environment_class) for each in listed):
                strategy._launch.make_way_for_plugin()
        check(*args, **kwargs)

    assign(connector, "_check_config_and_set_final_flags", wrapper)


@functools.cache
def _watch_fabric(fabric_class: "type[Fabric]") -> None:
    """Tells a strategy what Lightning never shows to one: the loggers, and whether batches are moved."""
    construct, set_up = lookup(fabric_class, "__init__"), lookup(fabric_class, "setup_dataloaders")

    @functools.wraps(construct)
    def show_loggers(fabric: "Fabric", *args: object, **kwargs: object) -> None:
        construct(fabric, *args, **kwargs)
        if isinstance(fabric.strategy, StrategyBase):
            fabric.strategy._loggers = fabric.loggers

    @functools.wraps(set_up)
    def show_moving(fabric: "Fabric", *args: object, **kwargs: object) -> object:
        if isinstance(fabric.strategy, StrategyBase):
            fabric.strategy._moves_batches = bool(kwargs.get("move_to_device", True))
        return set_up(fabric, *args, **kwargs)

    assign(fabric_class, "__init__", show_loggers)
    assign(fabric_class, "setup_dataloaders", show_moving)
