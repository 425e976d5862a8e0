"""The strategies and CgxEnvironment for ``pytorch_lightning``."""

from lightning_cgx._lightning.private.names import require_release

require_release("pytorch_lightning")  # before any name that an older one lacks

from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy

from lightning_cgx._launch.environment import Environment
from lightning_cgx._lightning.sharded import ShardedTrainer
from lightning_cgx._lightning.trainer.strategy import ReplicatedTrainer

__all__ = ["CgxEnvironment", "CgxShardedStrategy", "CgxStrategy"]


# Lightning requeues a job only for a SLURMEnvironment.
class CgxEnvironment(Environment, SLURMEnvironment):
    __doc__ = Environment.__doc__


# Our classes are checked against the bases of lightning.pytorch, of which these are copies.
class CgxStrategy(ReplicatedTrainer, DDPStrategy):  # type: ignore[misc]
    """Data-parallel training that compresses gradients and starts correctly under any launcher."""

    _package, _environment_class = "pytorch_lightning", CgxEnvironment


class CgxShardedStrategy(ShardedTrainer, ModelParallelStrategy):  # type: ignore[misc]
    """Shards a model within each host, and compresses its gradients between the hosts."""

    _package, _environment_class = "pytorch_lightning", CgxEnvironment
