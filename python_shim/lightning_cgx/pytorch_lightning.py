"""CgxStrategy and CgxEnvironment for ``pytorch_lightning``."""

from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies.launchers.subprocess_script import _SubprocessScriptLauncher

from lightning_cgx._lightning.compression import TrainerCompression
from lightning_cgx._lightning.environment import Environment
from lightning_cgx._lightning.launch import SelfLaunch, TrainerLaunch
from lightning_cgx._lightning.stopping import TrainerStopping

__all__ = ["CgxEnvironment", "CgxStrategy"]


# Lightning requeues a job only for a SLURMEnvironment.
class CgxEnvironment(Environment, SLURMEnvironment):
    __doc__ = Environment.__doc__


class _ScriptLauncher(SelfLaunch, _SubprocessScriptLauncher):
    pass


class CgxStrategy(TrainerCompression, TrainerLaunch, TrainerStopping, DDPStrategy):
    """Data-parallel training that compresses gradients and starts correctly under any launcher."""

    _environment_class = CgxEnvironment
    _script_launcher_class = _ScriptLauncher
