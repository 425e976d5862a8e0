"""The fits whose checkpoints are in stored/, and the script that wrote those with release 0.2.0.

Those in stored/0.3.0/ are the two whose formats that release has changed.

    PYTHONPATH=tests python tests/compatibility/stored_fits.py NEW_FOLDER

The stored files stand for what users have on their disks, so neither they nor these fits may change.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader

import lightning_cgx
import lightning_cgx.fabric
from support.small_fit import QUIET, launch

ROWS = (torch.arange(24 * 8.0).square() % 17 / 8 - 1).view(24, 8)
BATCHES = 6  # of each of two ranks, in an epoch

APART = {"bits": 32, "sync_every": 3, "sync_warmup": 2, "outer_lr": 0.8, "outer_momentum": 0.5}
# The strategy's arguments, and the step of the checkpoint.
FITS = {
    "trainer": ({"bits": 32}, BATCHES),
    "trainer-mid-epoch": ({"bits": 32}, BATCHES + 2),
    "trainer-auto": ({"bits": "auto", "layer_min_size": 64}, 6 * BATCHES + 4),
    "trainer-sync-every": (APART, BATCHES + 2),
    "rescue": ({"bits": 32, "global_batch_size": 4, "rescue_dir": "rescue"}, BATCHES + 2),
    "fabric": ({"bits": 2, "layer_min_size": 64}, 4),
    "fabric-sync-every": (APART, 8),
    "sharded": ({"bits": 32}, BATCHES + 2),
    "sharded-whole": ({"bits": 32, "save_distributed_checkpoint": False}, BATCHES + 2),
    "fabric-sharded": ({"bits": 32}, 4),
}


class Lost(Exception):
    pass


class Stored(pl.LightningModule):
    def __init__(self, name, is_writing):
        super().__init__()
        self.name, self.is_writing, self.steps = name, is_writing, 0
        self.layer = nn.Linear(8, 8, bias=False)
        with torch.no_grad():  # a fit that ignores its checkpoint must not find the way by itself
            self.layer.weight.copy_(ROWS[:8] / 4 * is_writing)

    def forward(self, rows):
        self.steps += 1
        return (self.layer(rows).tanh() - rows.flip(1)).square().mean()

    def training_step(self, rows):
        if self.is_due() and self.name == "rescue":
            raise Lost
        return self(rows)

    def is_due(self):
        return self.is_writing and self.steps == FITS[self.name][1]

    def on_train_batch_end(self, *_):
        if self.is_due() and self.steps % BATCHES and self.name != "rescue":
            self.trainer.save_checkpoint(f"{self.name}.ckpt")

    def on_train_epoch_end(self):
        if self.is_due():
            self.trainer.save_checkpoint(f"{self.name}.ckpt")

    def configure_optimizers(self):
        # Hosts that train apart all resume from rank 0's momentum, unlike those of an unbroken fit.
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0 if "sync" in self.name else 0.5)


def with_trainer(model, strategy, path, **options):
    epochs = FITS[model.name][1] // BATCHES + 1
    trainer = pl.Trainer(strategy=strategy, devices=2, max_epochs=epochs, **{**QUIET, **options})
    trainer.fit(model, DataLoader(ROWS, batch_size=2, shuffle=True), ckpt_path=path)


def with_fabric(module, strategy, path):
    fabric = Fabric(strategy=strategy, accelerator="cpu", devices=2)
    fabric.launch()
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    state, saved_step = {"model": model, "optimizer": optimizer}, FITS[module.name][1]
    assert not path or fabric.load(path, state) == {}
    for step in range(saved_step if path else 0, saved_step + 6):
        optimizer.zero_grad()
        fabric.backward(model(ROWS.view(BATCHES, 2, 2, 8)[step % BATCHES, fabric.global_rank]))
        optimizer.step()
        if module.is_due():
            fabric.save(f"{module.name}.ckpt", state)
    if "sync" in module.name:
        strategy.synchronize()


def run(name, is_writing, **options):
    """Trains in the current directory, from the start or from the checkpoint, and returns the model."""
    sys.argv[0] = sys.modules["__main__"].__file__ = "train.py"  # a rescue knows its script
    package = lightning_cgx.fabric if "fabric" in name else lightning_cgx
    strategy = (package.CgxShardedStrategy if "sharded" in name else package.CgxStrategy)(**FITS[name][0])
    model, path = Stored(name, is_writing), None if is_writing or name == "rescue" else f"{name}.ckpt"
    if "fabric" in name:
        with_fabric(model, strategy, path)
    else:
        with_trainer(model, strategy, path, **options)
    return model


def weights(model):
    weight = model.layer.weight.detach()
    return weight.full_tensor() if hasattr(weight, "full_tensor") else weight


def write(_rank, name, folder):
    os.chdir(folder)  # so that no file holds the folder's path
    with contextlib.suppress(Lost):
        return weights(run(name, is_writing=True))


def keep_the_choice(_rank, folder):
    """The unbroken fit may have tried other bits again, as the checkpoint held it up."""
    os.chdir(folder)
    FITS["trainer-auto"][0]["bits"] = torch.load("trainer-auto.ckpt")["lightning_cgx"]["bits"]
    return weights(run("trainer-auto", is_writing=False))


def main(folder):
    folder.mkdir()
    unbroken = {name: launch(write, 2, name, folder)[0] for name in FITS}
    unbroken["rescue"] = unbroken["trainer"]  # whose two batches of 2 are the same global batch of 4
    unbroken["trainer-auto"] = launch(keep_the_choice, 2, folder)[0]
    torch.save(unbroken, folder / "unbroken.pt")
    shutil.move(folder / "rescue" / "rescue.ckpt", folder)
    shutil.rmtree(folder / "rescue")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
