"""CgxStrategy and CgxEnvironment for ``lightning.fabric``."""

from lightning.fabric.plugins.environments import ClusterEnvironment
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.launchers.subprocess_script import _SubprocessScriptLauncher

from lightning_cgx._lightning.compression import FabricCompression
from lightning_cgx._lightning.environment import Environment
from lightning_cgx._lightning.launch import FabricLaunch, SelfLaunch
from lightning_cgx._lightning.stopping import Stopping

__all__ = ["CgxEnvironment", "CgxStrategy"]


class CgxEnvironment(Environment, ClusterEnvironment):
    __doc__ = Environment.__doc__


class _ScriptLauncher(SelfLaunch, _SubprocessScriptLauncher):
    pass


class CgxStrategy(FabricCompression, FabricLaunch, Stopping, DDPStrategy):
    """Data-parallel training that compresses gradients and starts correctly under any launcher."""

    _environment_class = CgxEnvironment
    _script_launcher_class = _ScriptLauncher
