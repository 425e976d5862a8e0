"""Runs the recipes of docs/sharding.md."""

import re
from pathlib import Path

import lightning.pytorch as pl
import torch

from sharded.blocks import Block, Net

PAGE = Path(__file__).parents[2] / "docs" / "sharding.md"


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, words):
        return self.net(words)

    def validation_step(self, words):
        self.log("held_out", self.net(words), sync_dist=True)

    def configure_optimizers(self):
        return self.net.configure_optimizers()


def follow(heading, **names):
    """Gives the recipe `names`, and returns them with all that it has defined."""
    recipe = re.search(rf"\n### {re.escape(heading)}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    names |= {"torch": torch, "Model": Model, "Block": Block, "__name__": "recipe"}
    exec(recipe[1], names)
    return names
