"""One rank of two, of which the second does all its work three times. Rank 0 prints each step's seconds."""

import argparse
import itertools
import json
import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_cgx import CgxStrategy

BATCH, TOKENS, WIDTH = 64, 256, 256


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
        self.tokens = torch.randn(TOKENS, WIDTH)
        self.starts: list[float] = []

    def training_step(self, samples: torch.Tensor) -> torch.Tensor:
        self.starts.append(time.perf_counter())
        repeats = len(samples) * (3 if self.global_rank == 1 else 1)
        return sum(self.layers(self.tokens).square().mean() for _ in range(repeats)) / repeats

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), fused=True)


def time_steps(steps: int, *, balance: bool) -> list[float]:
    strategy = CgxStrategy(global_batch_size=BATCH, balance=balance)
    trainer = pl.Trainer(accelerator="cpu", strategy=strategy, max_epochs=1, barebones=True)
    trainer.fit(model := Model(), DataLoader(range(BATCH * (steps + 1))))
    return [end - start for start, end in itertools.pairwise(model.starts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    seconds = [time_steps(steps, balance=balance) for balance in (False, True)]
    if torch.distributed.get_rank() == 0:
        print(json.dumps(seconds))


if __name__ == "__main__":
    main()
