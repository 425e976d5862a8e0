"""The methods that are compared, and one rank's part in a run of one of them."""

import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from tasks import TASKS
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from lightning_cgx import CgxStrategy


class Stock(DDPStrategy):
    """DDP over Gloo. Lightning itself registers a hook only on GPUs."""

    def _register_ddp_hooks(self) -> None:
        if self._ddp_comm_hook:
            self.model.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)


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


def train(task: str, method: str, seed: int, steps: int, callback: lightning.Callback) -> None:
    """Needs RANK, WORLD_SIZE and their kin."""
    warnings.filterwarnings("ignore", module="lightning|torch")
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = TASKS[task]()
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        strategy=METHODS[method](),
        max_steps=steps,
        gradient_clip_val=model.clip,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, model.batches(seed, trainer.global_rank, trainer.world_size, steps))
