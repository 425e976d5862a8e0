"""The ordinary ways to use the Trainer, each with its model."""

import dataclasses
import functools

import torch
from torch import nn

from support.small_fit import BATCHES, WIDTH, Model, sgd


class TwoOptimizers(Model):
    def __init__(self, optimizer=sgd):
        super().__init__(optimizer)
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        rest = [*self.embedding.parameters(), *self.head.parameters()]
        return self.make_optimizer(self.body.parameters()), self.make_optimizer(rest)


class PartlyUnused(Model):
    def __init__(self):
        super().__init__()
        self.never = nn.Linear(WIDTH, WIDTH)
        self.on_one_rank = nn.Linear(WIDTH, WIDTH)

    def forward(self, words):
        x = self.body(self.embedding(words))
        return self.head(self.on_one_rank(x) if self.global_rank == self.global_step % 2 else x)


class Convolving(Model):
    def __init__(self, optimizer=sgd):
        super().__init__(optimizer)
        self.convolution = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.to(memory_format=torch.channels_last)

    def forward(self, words):
        image = self.embedding(words).unflatten(1, (2, 3)).permute(0, 3, 1, 2)
        return self.head(self.body(self.convolution(image).permute(0, 2, 3, 1).flatten(1, 2)))


class Complex(Model):
    def __init__(self):
        super().__init__()
        self.mixer = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=torch.cfloat) / 6)

    def forward(self, words):
        return self.head(self.body((self.embedding(words).cfloat() @ self.mixer).abs()))


def frozen():
    model = Model()
    model.body[0].requires_grad_(False)
    return model


def tied():
    model = Model()
    model.embedding.weight = model.head.weight
    return model


def sparse():
    model = Model(functools.partial(torch.optim.SGD, lr=0.05))
    model.embedding.sparse = True
    return model


def compiled_part():
    model = Model()
    model.body = torch.compile(model.body, backend="aot_eager")
    return model


@dataclasses.dataclass
class Workflow:
    model: object = Model
    trainer: dict = dataclasses.field(default_factory=dict)
    ddp: dict = dataclasses.field(default_factory=dict)
    steps: int = 2 * BATCHES
    least_ratio: float = 5
    rounding: float = 1e-9  # as a squared error of the updates
    bits: dict = dataclasses.field(default_factory=dict)


WORKFLOWS = {
    "accumulation": Workflow(trainer={"accumulate_grad_batches": 3}, steps=4),
    "clipping": Workflow(trainer={"gradient_clip_val": 0.1}),
    "bf16-mixed": Workflow(trainer={"precision": "bf16-mixed"}, rounding=1e-4),
    "bf16-true": Workflow(trainer={"precision": "bf16-true"}, least_ratio=2.8, rounding=1e-3),
    "16-true": Workflow(trainer={"precision": "16-true"}, least_ratio=2.8, rounding=1e-3),
    "two-optimizers": Workflow(TwoOptimizers, ddp={"find_unused_parameters": True}, steps=4 * BATCHES),
    "unused": Workflow(PartlyUnused, ddp={"find_unused_parameters": True}),
    "static-graph": Workflow(ddp={"static_graph": True}),
    "bucket-views": Workflow(ddp={"gradient_as_bucket_view": True, "bucket_cap_mb": 0.03}),
    "frozen": Workflow(frozen, bits={"body.0.weight": None}),
    "tied": Workflow(tied, bits={"embedding.weight": 4, "head.weight": None}),
    "channels-last": Workflow(Convolving, bits={"convolution.weight": 4}),
    "sparse": Workflow(sparse, least_ratio=3, bits={"embedding.weight": 32, "head.weight": 4}),
    "complex": Workflow(Complex, least_ratio=3, bits={"mixer": 32}),
    "compiled-part": Workflow(compiled_part, bits={"body.0.weight": 4}),
    "compiled": Workflow(lambda: torch.compile(Model(), backend="aot_eager"), bits={"head.weight": 4}),
}
