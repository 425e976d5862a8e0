"""A resumed fit sees the batches that an unbroken one would."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from support.regression import Model, Stream, fit, listed, shard, streamed
from support.small_fit import launch, weights


class SaveEverywhere(pl.Callback):
    """Notes with each checkpoint how many batches the rank had trained on."""

    def __init__(self, directory, epoch):
        self.directory, self.epoch, self.saved = directory, epoch, {}

    def save(self, trainer, module, place):
        if trainer.current_epoch == self.epoch:
            path = self.directory / f"{place}.ckpt"
            trainer.save_checkpoint(path)
            self.saved[path] = len(module.seen)

    def on_train_epoch_start(self, trainer, module):
        self.save(trainer, module, "start")

    def on_train_batch_end(self, trainer, module, _outputs, _batch, index):
        if index == 2 or trainer.is_last_batch:
            self.save(trainer, module, f"batch-{index}")

    def on_validation_end(self, trainer, module):
        self.save(trainer, module, f"validation-{trainer.global_step}")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, module, "end")


class Validated(Model):
    def validation_step(self, samples):
        self.log("held_out", self(samples), sync_dist=True)


def _resume_from_everywhere(directory, make_loader, **options):
    options = {"max_epochs": 3, "val_check_interval": 2, **options}
    saver, unbroken = SaveEverywhere(directory, 1), Validated()
    steps = fit(unbroken, make_loader(), listed([[0]]), callbacks=[saver], **options).global_step
    assert len(saver.saved) >= 5
    for path, done in saver.saved.items():
        model = Validated()
        trainer = fit(model, make_loader(), listed([[0]]), ckpt_path=path, **options)
        repeated = len(model.seen) - len(unbroken.seen[done:])
        assert 0 <= repeated < trainer.accumulate_grad_batches, path
        assert model.seen == unbroken.seen[done - repeated :], path
        assert (trainer.global_step, torch.equal(weights(model), weights(unbroken))) == (steps, True), path


def _resume_samplers(_rank, directory):
    _resume_from_everywhere(
        directory, lambda: DataLoader(range(20), batch_size=2, shuffle=True, num_workers=1)
    )
    options = {"strategy": {"global_batch_size": 5}, "accumulate_grad_batches": 2}
    _resume_from_everywhere(directory, lambda: DataLoader(range(21)), max_steps=8, **options)


@pytest.mark.slow
def test_from_any_checkpoint_with_workers_accumulation_and_max_steps(tmp_path):
    launch(_resume_samplers, 2, tmp_path, deadline=240)


def _resume_shards(rank, directory):
    _resume_from_everywhere(directory, lambda: streamed(shard(rank, (2, 5)[rank])))
    _resume_from_everywhere(
        directory, lambda: listed(shard(rank, (4, 0)[rank])), use_distributed_sampler=False
    )


def test_from_any_checkpoint_of_unequal_shards(tmp_path):
    launch(_resume_shards, 2, tmp_path, deadline=240)


class Positioned(Stream):
    """Goes back to its place by itself."""

    def load_state_dict(self, state):
        self.batches = self.batches[state:]


class Plateau(Validated):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
        return [optimizer], [{"scheduler": scheduler, "monitor": "held_out"}]


def _resume_after_max_steps(rank, path):
    loaders = DataLoader(range(20), batch_size=2, shuffle=True), listed([[0]])
    unbroken, model = Plateau(), Plateau()
    fit(unbroken, *loaders, max_epochs=3)
    fit(Plateau(), *loaders, max_steps=7).save_checkpoint(path)
    fit(model, *loaders, max_epochs=3, ckpt_path=path)
    assert model.seen == unbroken.seen[7:]
    assert torch.equal(weights(model), weights(unbroken))

    fit(Model(), streamed(shard(rank, 5)), max_steps=2).save_checkpoint(path)
    model, dataset = Model(), Positioned(shard(rank, 5))
    dataset.load_state_dict(2)
    fit(model, DataLoader(dataset, batch_size=None), max_epochs=1, ckpt_path=path)
    assert model.seen == shard(rank, 5)[2:]


@pytest.mark.smoke
def test_a_fit_that_max_steps_cut_short_goes_on_within_its_epoch(tmp_path):
    launch(_resume_after_max_steps, 2, tmp_path / "last.ckpt")
