"""The strategies and CgxEnvironment for ``lightning.fabric``."""

from lightning_cgx._lightning.private.names import require_release

require_release("lightning")  # before any name that an older one lacks

from lightning.fabric.plugins.environments import ClusterEnvironment
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy

from lightning_cgx._launch.environment import Environment
from lightning_cgx._lightning.fabric.strategy import ReplicatedFabric
from lightning_cgx._lightning.sharded import ShardedFabric

__all__ = ["CgxEnvironment", "CgxShardedStrategy", "CgxStrategy"]


class CgxEnvironment(Environment, ClusterEnvironment):
    __doc__ = Environment.__doc__


class CgxStrategy(ReplicatedFabric, DDPStrategy):
    """Data-parallel training that compresses gradients and starts correctly under any launcher."""

    _package, _environment_class = "lightning.fabric", CgxEnvironment


class CgxShardedStrategy(ShardedFabric, ModelParallelStrategy):
    """Shards a model within each host, and compresses its gradients between the hosts."""

    _package, _environment_class = "lightning.fabric", CgxEnvironment
