"""A small fit, into which tests put faults."""

import lightning.pytorch as pl
import torch

from lightning_cgx import CgxStrategy

BATCHES = 6
EPOCHS = 2


class Model(pl.LightningModule):
    """Calls `strike(moment, global_step)` at the moments where a test may want a fault."""

    def __init__(self, strike):
        super().__init__()
        torch.manual_seed(0)
        self.strike = strike
        self.layer = torch.nn.Linear(64, 64)
        self.layer.weight.register_hook(lambda _: self.strike("backward", self.global_step))

    def training_step(self, batch):
        self.strike("forward", self.global_step)
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.strike("validation", self.global_step)
        self.log("held_out", self.layer(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        rows = torch.randn(BATCHES * self.trainer.world_size, 64, generator=torch.Generator().manual_seed(1))
        return torch.utils.data.DataLoader(rows)

    val_dataloader = train_dataloader


def make_trainer(*callbacks, strategy=None, devices=2, **options):
    return pl.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy=strategy or CgxStrategy(),
        max_epochs=EPOCHS,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )
