"""A model of repeated blocks, and the plain arithmetic of one process that a sharded fit must match."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from support.small_fit import QUIET

WORDS, WIDTH, STEPS = 101, 64, 6
TEXT = torch.randint(WORDS, (8 * STEPS, 5), generator=torch.Generator().manual_seed(1))

needs_custom_collectives = pytest.mark.skipif(torch.__version__ < "2.11.dev0", reason="needs torch 2.11")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, values):
        return values + self.down(self.up(values).tanh())


class Net(nn.Module):
    """Has tied, frozen and unused parameters, rows that do not divide, and a checkpointed block."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.table.weight = self.head.weight
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks[1].up.requires_grad_(False)
        self.unused = nn.Linear(WIDTH, WIDTH)

    def forward(self, words):
        values = checkpoint(self.blocks[0], self.table(words), use_reentrant=False)
        logits = self.head(self.blocks[2](self.blocks[1](values)))
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), words.flatten() * 3 % WORDS)

    def configure_optimizers(self):
        trained = [
            each for name, each in self.named_parameters() if each.requires_grad and "unused" not in name
        ]
        return torch.optim.SGD(trained, lr=0.3, momentum=0.5)


class Steps:
    def training_step(self, words):
        return self(words)

    def validation_step(self, words):
        self.log("held_out", self(words), sync_dist=True)


class Model(Net, Steps, pl.LightningModule):
    pass


def whole(module):
    """All of its weights, in one vector. This is a collective."""
    state = module.state_dict().values()
    return torch.cat([getattr(each, "full_tensor", each.detach)().flatten().double().cpu() for each in state])


def plain(accumulation=1, clip=None):
    net = Net()
    optimizer = net.configure_optimizers()
    for words in TEXT.split(8 * accumulation):
        optimizer.zero_grad()
        net(words).backward()
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        optimizer.step()
    return whole(net)


def distance(weights, expected):
    """As a share of how far training has moved them."""
    return ((weights - expected).norm() / (expected - whole(Net())).norm()).item()


def fit(strategy, model, *, ranks=4, package=pl, ckpt_path=None, **options):
    """`ranks` are those that share a batch of 8."""
    trainer = package.Trainer(strategy=strategy, **{**QUIET, "max_epochs": 1, **options})
    unshuffled = TEXT[torch.randperm(len(TEXT), generator=torch.Generator().manual_seed(0)).argsort()]
    loaders = (DataLoader(rows, batch_size=8 // ranks) for rows in (unshuffled, TEXT[:8]))
    trainer.fit(model, *loaders, ckpt_path=ckpt_path)
    return trainer
