"""The methods that are compared, and one rank's part in a run of one of them."""

import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from tasks import TASKS
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.distributed.fsdp import fully_shard

from lightning_cgx import CgxShardedStrategy, CgxStrategy

ROUND, WARM_UP = 32, 100  # steps, of the methods that exchange rarely


class Stock(DDPStrategy):
    """DDP over Gloo. Lightning itself registers a hook only on GPUs."""

    def _register_ddp_hooks(self) -> None:
        if self._ddp_comm_hook:
            self.model.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)


class PostLocalSgd(Stock):
    def __init__(self) -> None:
        state = post_localSGD_hook.PostLocalSGDState(None, None, WARM_UP, post_local_gradient_allreduce=False)
        hook = post_localSGD_hook.post_localSGD_hook
        super().__init__(ddp_comm_hook=hook, ddp_comm_state=state, model_averaging_period=ROUND)

    def synchronize(self) -> None:
        average_parameters(self.model.parameters(), dist.group.WORLD)


class StockHsdp(ModelParallelStrategy):
    """Two replicas over Gloo, with each block sharded, and then the root's child or the root."""

    def __init__(self) -> None:
        super().__init__(data_parallel_size=int(os.environ["WORLD_SIZE"]), tensor_parallel_size=1)

    def setup(self, trainer: lightning.Trainer) -> None:
        module = self.lightning_module
        mesh = dist.init_device_mesh("cpu", (2, self.world_size // 2), mesh_dim_names=("replicate", "shard"))
        blocks = [each for each in module.modules() if type(each).__name__.endswith("Block")]
        for each in (*blocks, getattr(module, "model", module)):
            fully_shard(each, mesh=mesh)
        module.configure_model = lambda: None
        super().setup(trainer)


def bf16_hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Under its own name DDP takes this hook only with NCCL."""
    return default_hooks.bf16_compress_hook(group, bucket)


def power_sgd() -> Stock:
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=10)
    return Stock(ddp_comm_hook=powerSGD_hook.powerSGD_hook, ddp_comm_state=state)


METHODS: dict[str, Callable[[], DDPStrategy]] = {
    "ddp": Stock,
    "cgx-4": CgxStrategy,
    "cgx-2": lambda: CgxStrategy(bits=2),
    "minmax-4": lambda: CgxStrategy(bits=4, codec="minmax", block_size=1024),
    "bf16": lambda: Stock(ddp_comm_hook=bf16_hook),
    "powersgd": power_sgd,
}
RARE_METHODS: dict[str, Callable[[], DDPStrategy]] = {
    "sync": lambda: CgxStrategy(sync_every=ROUND, sync_warmup=WARM_UP),
    "sync-warm": lambda: CgxStrategy(sync_every=ROUND, sync_warmup=0),  # to measure a step after the warm-up
    "post-local": PostLocalSgd,
    "accumulate": Stock,
}
SHARDED_METHODS = {"hsdp": StockHsdp, "cgx-sharded": lambda: CgxShardedStrategy(shard_size=2)}
ALL_METHODS = METHODS | RARE_METHODS | SHARDED_METHODS


def train(
    task: str, method: str, seed: int, steps: int, callback: lightning.Callback, rate_factor: float = 1
) -> None:
    """Trains on `steps` batches a rank. Needs RANK, WORLD_SIZE and their kin."""
    warnings.filterwarnings("ignore", module="lightning|torch")
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model, accumulation = TASKS[task](), ROUND if method == "accumulate" else 1
    model.rate_factor = rate_factor
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        strategy=ALL_METHODS[method](),
        max_steps=steps // accumulation,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=model.clip,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, model.batches(seed, trainer.global_rank, trainer.world_size, steps))
