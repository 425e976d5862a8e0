"""One rank of a Trainer with a small model. Rank 0 prints the median seconds from one step to the next.

Unlike time_training.py, this counts all that the Trainer and the strategy send besides the gradients.
"""

import argparse
import itertools
import json
import statistics
import time

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_cgx import CgxStrategy

WIDTH = 256
WARM_UP_STEPS = 8  # DDP rebuilds its buckets, and TCP opens its window


class Model(pl.LightningModule):
    """An embedding and a perceptron, of a quarter of a MiB a layer."""

    def __init__(self, mebibytes: int, logs: bool) -> None:
        super().__init__()
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4 * mebibytes - 1)]
        self.layers = nn.Sequential(nn.Embedding(WIDTH, WIDTH), *layers)
        if logs:
            self.layers.insert(1, nn.BatchNorm1d(WIDTH))
        self.logs = logs
        self.starts: list[float] = []

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        self.starts.append(time.perf_counter())
        loss = nn.functional.cross_entropy(self.layers(tokens), tokens)
        if self.logs:
            self.log("loss", loss, sync_dist=True, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contender", required=True, help="ddp or cgx<bits>")
    parser.add_argument("--mebibytes", type=int, default=1, help="of gradients")
    parser.add_argument("--logs", action="store_true", help="add BatchNorm's buffers and a synced metric")
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    is_ours = options.contender != "ddp"
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=2,
        strategy=CgxStrategy(bits=int(options.contender.removeprefix("cgx"))) if is_ours else DDPStrategy(),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model(options.mebibytes, options.logs)
    tokens = torch.arange(2 * 32 * (WARM_UP_STEPS + options.steps + 1)) % WIDTH
    trainer.fit(model, DataLoader(tokens, batch_size=32, shuffle=True))
    if trainer.is_global_zero:
        steps = [end - start for start, end in itertools.pairwise(model.starts[WARM_UP_STEPS:])]
        print(json.dumps(statistics.median(steps)))


if __name__ == "__main__":
    main()
