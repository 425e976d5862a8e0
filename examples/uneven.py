"""Trains on ranks of unequal speed, loses one, and goes on from where it was.

    python uneven.py --devices 2 --lose-a-rank
    python uneven.py --devices 3

The held-out loss at the end is the same for any number of ranks, with or without the loss of one.
"""

import argparse
import os
import signal
import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cgx import CgxStrategy


class Regression(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.log("held_out", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


class BadHost(pl.Callback):
    """Makes rank 1 slow, and has it die at `last_step`."""

    def __init__(self, last_step: int | None) -> None:
        self.last_step = last_step

    def on_train_batch_start(self, trainer: pl.Trainer, _model: Regression, batch: list, _index: int) -> None:
        if trainer.global_rank != 1:
            return
        time.sleep(0.001 * len(batch[0]))
        if trainer.global_step % 10 == 0:
            print(f"step {trainer.global_step}: the slow rank has {len(batch[0])} samples", flush=True)
        if trainer.global_step == self.last_step:
            os.kill(os.getpid(), signal.SIGKILL)


def loader(samples: int, **options: bool) -> DataLoader:
    inputs = torch.randn(samples, 8)
    return DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=16, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--lose-a-rank", action="store_true", help="kill rank 1 at step 25")
    options = parser.parse_args()

    pl.seed_everything(0)
    model, training, held_out = Regression(), loader(1000, shuffle=True), loader(101)
    trainer = pl.Trainer(
        strategy=CgxStrategy(global_batch_size=64, balance=True, exact_evaluation=True, rescue_dir="rescue"),
        accelerator="cpu",
        devices=options.devices,
        max_epochs=3,
        callbacks=[BadHost(25 if options.lose_a_rank else None)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, training)
    [metrics] = trainer.test(model, held_out, verbose=False)
    trainer.print(f"held-out loss: {metrics['held_out']:.4f}")


if __name__ == "__main__":
    main()
