"""A small model and a short fit of it, for use on the ranks of `run_ranks`."""

import os

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from support.ranks import run_ranks

WORDS, WIDTH = 200, 40
BATCHES, BATCH_SIZE = 4, 8
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def launch(function, world_size, *args, **options):
    """Leaves it to the strategy to make the process group."""
    return run_ranks(function, world_size, *args, backend=None, **options)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.003)


class Layers(nn.Module):
    def __init__(self, optimizer=sgd):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, 300), nn.Tanh(), nn.Linear(300, WIDTH))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.make_optimizer = optimizer

    def forward(self, words):
        return self.head(self.body(self.embedding(words)))

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer([each for each in self.parameters() if each.requires_grad])


class Model(Layers, pl.LightningModule):
    pass


def loader(world_size=None):
    """Each word is followed by its triple. The upper half of the words never occurs as an input."""
    count = BATCHES * BATCH_SIZE * (world_size or int(os.environ["WORLD_SIZE"]))
    words = torch.randint(WORDS // 2, (count, 6), generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(words, words * 3 % WORDS), batch_size=BATCH_SIZE)


def own_batches(rank):
    return list(loader())[rank :: int(os.environ["WORLD_SIZE"])]


def stock(**arguments):
    """Lightning's own strategy over Gloo, beside the cgx group that an earlier fit has made."""
    return DDPStrategy(process_group=dist.new_group(backend="gloo"), **arguments)


def fit(strategy, model=None, *, ckpt_path=None, package=pl, **options):
    options = {**QUIET, "devices": int(os.environ["WORLD_SIZE"]), "max_epochs": 2, **options}
    trainer = package.Trainer(strategy=strategy, **options)
    trainer.fit(model or Model(), loader(), ckpt_path=ckpt_path)
    return trainer


def fabric_run(strategy, steps, *, load=None, save=None):
    runner = Fabric(accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), strategy=strategy)
    runner.launch()
    module = Layers()
    model, optimizer = runner.setup(module, adam(module.parameters()))
    state = {"model": model, "optimizer": optimizer}
    remainder = runner.load(load, state) if load else {}
    for step in steps:
        words, targets = own_batches(runner.global_rank)[step % BATCHES]
        optimizer.zero_grad()
        runner.backward(torch.nn.functional.cross_entropy(model(words).flatten(0, 1), targets.flatten()))
        optimizer.step()
    if save:
        runner.save(save, state)
    return weights(module), remainder


def backward(model, batch):
    model.zero_grad()
    nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()).backward()


def weights(source):
    """Of a trainer or a module, in one vector."""
    module = getattr(source, "lightning_module", source)
    parameters = [each.detach() for each in module.parameters()]
    return torch.cat(
        [(torch.view_as_real(each) if each.is_complex() else each).flatten().double() for each in parameters]
    )


def squared_error(values, exact):
    return ((values - exact).double().square().sum() / exact.double().square().sum()).item()


def ratio(stats):
    return stats["raw_bytes"] / stats["sent_bytes"]


def assert_identical(tensors):
    assert all(tensor.isfinite().all() and torch.equal(tensor, tensors[0]) for tensor in tensors)
