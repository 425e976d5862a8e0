"""Pretrains a GPT on the Python source that is installed here, so that nothing is downloaded.

A seed fixes the first weights and the global batches, whatever the number of ranks. Runs of one seed thus
differ only in how gradients are averaged.
"""

import collections
import dataclasses
import random
import re
import sysconfig
import time
from pathlib import Path

import torch
import torch.distributed as dist
from gpt import Gpt, Shape
from gpu_routes import synchronize
from torch.nn.parallel import DistributedDataParallel

import lightning_cgx

# A word, a part of a name, a short number, a line end with its indentation, or any other sign.
TOKEN = re.compile(r" ?[A-Z]?[a-z]+| ?[A-Z]+| ?\d{1,3}|\n *| ?\S")
MOST_OF_A_FILE = 40_000  # characters, so that generated tables do not make up the text
PEAK_RATE = 1e-3


@dataclasses.dataclass(frozen=True)
class Recipe:
    shape: Shape
    batch: int  # of all ranks together
    steps: int  # at most
    warm_up: int
    held_out: int  # rows


@dataclasses.dataclass(frozen=True)
class Outcome:
    steps: int
    loss: float  # held out
    saving: float  # of bytes


def write_rows(recipe: Recipe, path: Path) -> None:
    """Writes as many as the recipe needs, or as there are. Token 0 stands for all the rare ones."""
    folders = {Path(sysconfig.get_path("stdlib")), Path(torch.__file__).parents[1]}
    files = sorted({file for folder in folders for file in folder.rglob("*.py") if file.is_file()})
    random.Random(0).shuffle(files)
    width = recipe.shape.length + 1
    wanted = (recipe.held_out + recipe.steps * recipe.batch) * width
    numbers: dict[str, int] = collections.defaultdict(lambda: len(numbers))
    text: list[int] = []
    while files and len(text) < wanted:
        source = files.pop().read_text(errors="replace")[:MOST_OF_A_FILE]
        text += map(numbers.__getitem__, TOKEN.findall(source))
    tokens = torch.tensor(text[: min(wanted, len(text) // width * width)])
    places = tokens.bincount().argsort(descending=True, stable=True).argsort() + 1
    torch.save(places.where(places < recipe.shape.vocabulary, 0).short()[tokens].view(-1, width), path)


def steps_within(seconds: float, pace: float, recipe: Recipe) -> int:
    """The same on all ranks. `pace` is the seconds of a step."""
    steps = torch.tensor(min(recipe.steps, recipe.warm_up + max(1, int(min(seconds / pace, recipe.steps)))))
    dist.all_reduce(steps, dist.ReduceOp.MIN)
    return int(steps)


def pretrain(
    rank: int,
    device: torch.device,
    recipe: Recipe,
    path: Path,
    seed: int,
    bits: int,
    steps: int | None,
    end: float,
) -> Outcome:
    """Without `steps`, it takes as many as fit before the time `end`, by the pace of its warm-up."""
    rows = torch.load(path).long()
    held_out, rows = rows[: recipe.held_out], rows[recipe.held_out :]
    torch.manual_seed(seed)
    order = (torch.randperm(recipe.steps * recipe.batch) % len(rows)).view(
        recipe.steps, dist.get_world_size(), -1
    )
    batches = rows[order[:, rank]].to(device)
    network = Gpt(recipe.shape).to(device)
    model = DistributedDataParallel(network, gradient_as_bucket_view=True)
    compression = lightning_cgx.register_hook(model, bits=bits)
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=device.type == "cuda"
    )

    def train(step: int, rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate * PEAK_RATE
        optimizer.zero_grad()
        model(batches[step]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    times = []
    for step in range(recipe.warm_up):
        train(step, (step + 1) / recipe.warm_up)
        synchronize(device)
        times.append(time.time())
    later = times[len(times) // 3 :]  # the first steps set much up
    steps = steps or steps_within(end - later[-1], (later[-1] - later[0]) / (len(later) - 1), recipe)
    for step in range(recipe.warm_up, steps):
        train(step, (steps - step) / (steps - recipe.warm_up))

    with torch.no_grad():
        loss = sum(network(part.to(device)).item() * len(part) for part in held_out.split(16)) / len(held_out)
    stats = compression.stats()
    return Outcome(steps, loss, stats["raw_bytes"] / stats["sent_bytes"])
