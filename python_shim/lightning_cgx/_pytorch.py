"""The strategies and CgxEnvironment for ``lightning.pytorch``."""

from lightning_cgx._lightning.private.names import require_release

require_release("lightning")  # before any name that an older one lacks

from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from lightning_cgx._launch.environment import Environment
from lightning_cgx._lightning.sharded import ShardedTrainer
from lightning_cgx._lightning.trainer.strategy import ReplicatedTrainer

__all__ = ["CgxEnvironment", "CgxShardedStrategy", "CgxStrategy"]


# Lightning requeues a job only for a SLURMEnvironment.
class CgxEnvironment(Environment, SLURMEnvironment):
    __doc__ = Environment.__doc__


class CgxStrategy(ReplicatedTrainer, DDPStrategy):
    """Data-parallel training that compresses gradients and starts correctly under any launcher."""

    _package, _environment_class = "lightning.pytorch", CgxEnvironment


class CgxShardedStrategy(ShardedTrainer, ModelParallelStrategy):
    """Shards a model within each host, and compresses its gradients between the hosts."""

    _package, _environment_class = "lightning.pytorch", CgxEnvironment
