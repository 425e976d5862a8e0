"""Tries the features that no argument asks for, in each column of the reference's table."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch.nn.parallel import DistributedDataParallel

import lightning_cgx
from support.regression import Net, shard, streamed
from support.small_fit import QUIET

SAVED = 2  # batches before the checkpoint


class Recorder(Net, pl.LightningModule):
    def __init__(self, drifts):
        super().__init__()
        self.seen, self.drift = [], 0.1 * drifts

    def forward(self, samples):
        self.seen.append(samples.tolist())
        return super().forward(samples)

    def training_step(self, samples):
        return self(samples)

    def on_train_batch_end(self, *_):
        self.layers[0].weight.data.mul_(1 + self.drift)


def _in_trainer(strategy, model, loader, save, load):
    trainer = pl.Trainer(strategy=strategy, devices=2, max_epochs=1, **QUIET)
    if save:
        trainer.callbacks.append(
            pl.callbacks.ModelCheckpoint(save.parent, save.stem, every_n_train_steps=SAVED)
        )
    trainer.fit(model, loader, ckpt_path=load)


def _in_fabric(strategy, model, loader, save, load):
    (runner := Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
    wrapper = runner.setup_module(model)
    optimizer = runner.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1))
    loader = runner.setup_dataloaders(loader)
    if load:
        runner.load(load, {"model": wrapper})
    for samples in loader:
        _step(model, wrapper(samples), runner.backward, optimizer)
        if save and len(model.seen) == SAVED:
            runner.save(save, {"model": wrapper})


def _with_the_hook(_strategy, model, loader, save, load):
    lightning_cgx.register_hook(wrapper := DistributedDataParallel(model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if load:
        wrapper.load_state_dict(torch.load(load))
    for samples in loader:
        _step(model, wrapper(samples), torch.Tensor.backward, optimizer)
        if save and len(model.seen) == SAVED and dist.get_rank() == 0:
            torch.save(wrapper.state_dict(), save)
    dist.barrier()


def _step(model, loss, backward, optimizer):
    backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    model.on_train_batch_end()


def try_all(rank, column, make_strategy, directory):
    """Returns whether each works, by its name in the table."""

    def train(batches, *, drifts=False, save=None, load=None):
        way = {"Trainer": _in_trainer, "Fabric": _in_fabric}.get(column.split()[-1], _with_the_hook)
        strategy = make_strategy and make_strategy(**{"shard_size": 1} if "Sharded" in column else {})
        way(strategy, model := Recorder(drifts), streamed(shard(rank, batches)), save, load)
        return model.seen

    def stops(batches, words, **options):
        try:
            train(batches, **options)
        except RuntimeError as error:
            assert words in str(error), error
            return True
        return False

    batches = train(SAVED + 1, save=directory / "saved.ckpt")
    return {
        "Resuming at each rank's place": train(SAVED + 1, load=directory / "saved.ckpt") == batches[SAVED:],
        "The comparison of replicas": stops(8, "layers.0.weight", drifts=rank == 1),
        "Unequal numbers of batches": not stops(1 + rank, "different calls"),
    }
