"""The models and their data. A seed fixes the initial weights and the order of the data."""

import functools
import gzip
import math
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import nn

Batch = tuple[torch.Tensor, torch.Tensor]

WARM_UP_STEPS = 20


class Task(lightning.LightningModule):
    """A classifier whose learning rate warms up and then falls to zero along a cosine."""

    batch_size: int  # of one rank
    clip: float | None = None
    rate_factor = 1.0  # on the optimizer's learning rate
    evaluated_fifths: tuple[int, ...] = (2, 3, 4, 5)  # of a run

    @staticmethod
    def data() -> tuple[Batch, Batch]:
        """Returns the inputs and labels for training, and those held out."""
        raise NotImplementedError

    def optimizer(self) -> torch.optim.Optimizer:
        raise NotImplementedError

    def batches(self, seed: int, rank: int, world_size: int, steps: int) -> Iterator[Batch]:
        inputs, labels = self.data()[0]
        order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(seed))
        for chosen in order[rank::world_size].split(self.batch_size)[:steps]:
            yield inputs[chosen], labels[chosen]

    def training_step(self, batch: Batch) -> torch.Tensor:
        return F.cross_entropy(self(batch[0]).flatten(0, -2), batch[1].flatten().long())

    @torch.no_grad()
    def held_out(self) -> tuple[float, float]:
        """Returns the loss and the share of right answers."""
        inputs, labels = self.data()[1]
        self.eval()
        logits = torch.cat([self(part) for part in inputs.split(4 * self.batch_size)]).flatten(0, -2)
        self.train()
        labels = labels.flatten().long()
        return F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()

    def configure_optimizers(self) -> Any:
        steps, warm_up = self.trainer.max_steps, WARM_UP_STEPS / self.trainer.accumulate_grad_batches

        def rate(step: int) -> float:
            return self.rate_factor * min((step + 1) / warm_up, (1 + math.cos(math.pi * step / steps)) / 2)

        optimizer = self.optimizer()
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(Task):
    """Predicts the next character of Python's standard library, with AdamW."""

    batch_size, clip = 8, 1.0
    context, characters, width = 32, 128, 80
    held_out_windows = 512
    simulated_batch_size = 16  # of all ranks together, so that one exact run serves for any number of them

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(self.characters, self.width)
        self.positions = nn.Embedding(self.context, self.width)
        self.blocks = nn.Sequential(Block(self.width, 4), Block(self.width, 4), nn.LayerNorm(self.width))
        self.head = nn.Linear(self.width, self.characters, bias=False)
        for table in self.tokens, self.positions:
            nn.init.normal_(table.weight, std=0.2)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        places = torch.arange(self.context).expand_as(text)
        return self.head(self.blocks(self.tokens(text.long()) + self.positions(places)))

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=4e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    @classmethod
    @functools.cache
    def data(cls) -> tuple[Batch, Batch]:
        def windows(files: list[Path]) -> torch.Tensor:
            text = bytearray(b"".join(file.read_bytes() for file in files))
            values = torch.frombuffer(text, dtype=torch.uint8).clamp(max=cls.characters - 1)
            return values.unfold(0, cls.context + 1, cls.context)

        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        training = windows([file for number, file in enumerate(files) if number % 10])
        held_out = windows(files[::10])
        held_out = held_out[:: len(held_out) // cls.held_out_windows][: cls.held_out_windows]
        return (training[:, :-1], training[:, 1:]), (held_out[:, :-1], held_out[:, 1:])


class SmallGpt(Gpt):
    """The one that settings are tuned on."""

    width, held_out_windows = 64, 1024


class WideGpt(Gpt):
    """No setting is tuned on this one."""

    width, held_out_windows = 128, 1024


class LongGpt(Gpt):
    """The one of the longer runs on four ranks. More held-out data makes its loss less noisy."""

    simulated_batch_size, held_out_windows = 32, 4096


class ConvNet(Task):
    """Classifies Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), with SGD and momentum."""

    batch_size = 32

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs in (1, 16), (16, 32), (32, 64), (64, 128):
            convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
            self.layers.extend([convolution, nn.BatchNorm2d(outputs), nn.SiLU()])
        self.layers.extend([nn.Flatten(), nn.Linear(128 * 2 * 2, 10)])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images / 127.5 - 1)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4, fused=True)

    @staticmethod
    @functools.cache
    def data() -> tuple[Batch, Batch]:
        # Where Debian's dataset-fashion-mnist puts it.
        folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

        def read(name: str, header_bytes: int) -> torch.Tensor:
            content = bytearray(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()))
            return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)

        def part(name: str, count: int) -> Batch:
            images = read(f"{name}-images-idx3", 16).view(-1, 1, 28, 28)
            return images[:count], read(f"{name}-labels-idx1", 8)[:count]

        return part("train", 60000), part("t10k", 4096)


class Pretrained(Task):
    """Fine-tunes distilgpt2 on Python's language reference, with AdamW."""

    batch_size, clip = 1, 1.0
    evaluated_fifths = (0, 5)
    name, context = "distilbert/distilgpt2", 64

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(self.name).train()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).logits

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)

    @classmethod
    @functools.cache
    def data(cls) -> tuple[Batch, Batch]:
        from transformers import AutoTokenizer

        # Topics repeat each other's paragraphs, and none may be both trained on and held out.
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        text = "\n".join(" ".join(each.split()) for each in paragraphs)
        tokens = torch.tensor(AutoTokenizer.from_pretrained(cls.name)(text, verbose=False).input_ids)
        windows = tokens.unfold(0, cls.context + 1, cls.context)
        is_held_out = torch.arange(len(windows)) % (len(windows) // 32) == 0
        training, held_out = windows[~is_held_out], windows[is_held_out][:32]
        return (training[:, :-1], training[:, 1:]), (held_out[:, :-1], held_out[:, 1:])


TASKS: dict[str, type[Task]] = {"gpt": Gpt, "convnet": ConvNet, "distilgpt2": Pretrained}
SMALL_TASKS = ["gpt", "convnet"]
