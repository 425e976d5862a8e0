"""After a fault in any hook, the restarted fit is the unbroken one."""

import copy
import os
import random

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from support.regression import ROWS, Net, listed, make_trainer
from support.small_fit import launch

BULKY = 5  # a variant whose stream has a state that is too large to be shared in every step
HOOKS = [
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_epoch_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_save_checkpoint",
    "on_train_epoch_end",
    "on_train_end",
]


class Fault(pl.Callback):
    """Counts the calls of each hook, and raises in one of them."""

    def __init__(self, hook=None, number=0):
        self.counts, self.due = dict.fromkeys(HOOKS, 0), (hook, number)

    def call(self, hook):
        self.counts[hook] += 1
        if (hook, self.counts[hook]) == self.due:
            raise ZeroDivisionError


for _hook in HOOKS:
    setattr(Fault, _hook, lambda self, *_, hook=_hook, **__: self.call(hook))


class Student(Net, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers.insert(2, nn.Dropout(0.3))
        self.teacher = copy.deepcopy(self.layers).requires_grad_(False)
        self.register_buffer("epochs", torch.zeros(()))

    def on_train_epoch_start(self):
        self.epochs += 1
        self.strength = 0.1 * (self.current_epoch + 1)

    def training_step(self, samples):
        for mean, own in zip(self.teacher.parameters(), self.layers.parameters(), strict=True):
            mean.lerp_(own.detach(), 0.2)
        rows = ROWS[samples, 1:]
        return self(samples) + self.strength * (self.layers(rows) - self.teacher(rows)).square().mean()

    def validation_step(self, samples):
        self.log("held_out", self(samples), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.layers.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=0.5
        )
        return [optimizer], [{"scheduler": scheduler, "monitor": "held_out"}]


class Tape(IterableDataset):
    """Goes on from epoch to epoch, and knows its place."""

    def __init__(self, ballast):
        self.place, self.ballast = 100 * dist.get_rank(), ballast

    def __iter__(self):
        while True:
            self.place += 2
            yield torch.tensor([self.place, self.place + 1])

    def state_dict(self):
        return {"place": self.place, "buffer": random.Random(self.place).randbytes(self.ballast)}

    def load_state_dict(self, state):
        self.place = state["place"]


class Data(pl.LightningDataModule):
    def __init__(self, is_stream, ballast):
        super().__init__()
        self.is_stream, self.ballast = is_stream, ballast

    def train_dataloader(self):
        if self.is_stream:
            return DataLoader(Tape(self.ballast), batch_size=None)
        return DataLoader(range(16), batch_size=2, shuffle=True)

    def val_dataloader(self):
        return listed([[300], [301], [302], [303]])


def _fit(directory, fault, variant):
    """Returns all that a user would have at the end."""
    pl.seed_everything(1, verbose=False)
    model, best = Student(), callbacks.ModelCheckpoint(monitor="held_out")
    torch.manual_seed(int(os.environ["RANK"]))
    last = callbacks.ModelCheckpoint(filename="last")
    own = [fault, best, last, callbacks.EarlyStopping("held_out", min_delta=9, patience=3)]
    if hasattr(callbacks, "WeightAveraging"):
        own.insert(variant % 2, callbacks.WeightAveraging())
    trainer = make_trainer(
        {"bits": 4, "layer_min_size": 1, "rescue_dir": directory / "rescue"},
        callbacks=own,
        logger=CSVLogger(directory),
        enable_checkpointing=True,
        max_epochs=9,
        limit_train_batches=4,
        accumulate_grad_batches=1 + variant // 2 % 2,
    )
    trainer.fit(model, Data(is_stream=variant % 2, ballast=1 << 20 if variant == BULKY else 0))
    assert not list((directory / "rescue").glob("*.ckpt"))
    return {
        "weights": {name: each.tolist() for name, each in model.state_dict().items()},
        "step": trainer.global_step,
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "best": (os.path.relpath(best.best_model_path, directory), best.best_model_score.item()),
        "last": torch.load(last.best_model_path, weights_only=False)["global_step"],
    }


def _sweep(rank, directory, variant, hooks):
    draw, unbroken = random.Random(variant), Fault()
    expected = _fit(directory / "unbroken", unbroken, variant)
    wrong = []
    for number, hook in enumerate(hooks):
        # A fit that has not taken a step has nothing to rescue.
        first = 1 if "validation" in hook or hook in ("on_save_checkpoint", "on_train_end") else 3
        victim, call = draw.randrange(2), draw.randint(first, unbroken.counts[hook])
        with pytest.raises((ZeroDivisionError, RuntimeError), match=r"^$|ZeroDivisionError"):
            _fit(directory / str(number), Fault(hook, call * (rank == victim)), variant)
        dist.destroy_process_group()
        found = _fit(directory / str(number), Fault(), variant)
        if differences := [name for name in expected if found[name] != expected[name]]:
            wrong.append((hook, call, victim, differences))
    assert not wrong, wrong


@pytest.mark.slow
@pytest.mark.parametrize("variant", range(4))
def test_a_fault_in_any_hook(tmp_path, variant):
    launch(_sweep, 2, tmp_path, variant, HOOKS, deadline=240)


@pytest.mark.smoke
def test_a_fault_after_a_batch_and_in_the_last_checkpoint(tmp_path):
    launch(_sweep, 2, tmp_path, 1, ["on_train_batch_end", "on_save_checkpoint"])


@pytest.mark.slow
def test_a_stream_whose_state_is_shared_only_now_and_then(tmp_path):
    launch(_sweep, 2, tmp_path, BULKY, ["on_before_backward", "on_train_batch_end"])
