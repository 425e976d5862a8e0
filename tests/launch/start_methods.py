"""A user's script: fits on processes that Lightning starts, from a YAML file, and prints the statistics."""

import json

from lightning.pytorch.cli import LightningCLI

from support.small_fit import Model, loader, weights


class Configured(Model):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader(world_size=2)


if __name__ == "__main__":
    cli = LightningCLI(Configured)
    if cli.trainer.is_global_zero:
        print(json.dumps({"weights": weights(cli.model).sum().item(), **cli.trainer.strategy.stats()}))
