"""Fits regressions whose gradients have unlike rows, columns or channels with Adam, and prints a table.

torchrun --standalone --nproc-per-node 2 benchmarks/accuracy/unlike.py
"""

import argparse
import dataclasses
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_cgx

STEPS = 400
DEAD = 1  # the input that is always zero


@dataclasses.dataclass(frozen=True)
class Regression:
    """A layer learns another's outputs, plus noise. Dimension 1 holds the features or channels."""

    layer: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    input_gain: float = 1  # of input 0, which nobody has normalised
    output_gain: float = 1  # of the weight in the loss of every other output

    def errors(self, model: nn.Module, teacher: nn.Module, repeats: int = 1) -> torch.Tensor:
        inputs = torch.randn(repeats * self.input_shape[0], *self.input_shape[1:])
        inputs[:, DEAD] = 0
        targets = teacher(inputs)
        targets += 0.1 * torch.randn_like(targets)
        inputs[:, 0] *= self.input_gain
        return (model(inputs) - targets).square()

    def loss(self, errors: torch.Tensor) -> torch.Tensor:
        return self.output_gain * errors[:, 0::2].mean() + errors[:, 1::2].mean()


def linear() -> nn.Module:
    return nn.Linear(64, 32)


def convolution() -> nn.Module:
    return nn.Conv2d(16, 16, 3)


REGRESSIONS = {
    "Nothing": Regression(linear, (64, 64)),
    "One input, 100x": Regression(linear, (64, 64), input_gain=100),
    "One input, 1000x": Regression(linear, (64, 64), input_gain=1000),
    "Every other output, 1000x": Regression(linear, (64, 64), output_gain=1000),
    "One input channel, 100x": Regression(convolution, (8, 16, 6, 6), input_gain=100),
    "Every other output channel, 1000x": Regression(convolution, (8, 16, 6, 6), output_gain=1000),
}


def codec_alone(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Shows what the scales are worth: a plain all-reduce knows of no rows and columns."""
    for gradient in bucket.gradients():
        lightning_cgx.all_reduce(gradient, dist.ReduceOp.AVG, bits=4 if gradient.dim() > 1 else 32)
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


METHODS: dict[str, Callable[[DistributedDataParallel], object]] = {
    "cgx, default": lightning_cgx.register_hook,
    "4 bits without scales": lambda model: model.register_comm_hook(None, codec_alone),
}


def fit(
    regression: Regression, attach: Callable[[DistributedDataParallel], object], seed: int
) -> tuple[float, float]:
    """Returns the held-out squared error of all outputs alike, and how far the dead input's weights moved."""
    torch.manual_seed(seed)
    layer, teacher = regression.layer(), regression.layer().requires_grad_(False)
    dead_weights = layer.get_parameter("weight").detach()[:, DEAD]
    start = dead_weights.clone()
    attach(model := DistributedDataParallel(layer))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    torch.manual_seed((seed + 1) * 1000 + dist.get_rank())
    for _ in range(STEPS):
        optimizer.zero_grad()
        regression.loss(regression.errors(model, teacher)).backward()
        optimizer.step()
        schedule.step()
    return regression.errors(layer, teacher, repeats=64).mean().item(), (
        dead_weights - start
    ).abs().max().item()


def row(regression: Regression, seeds: int) -> list[str]:
    exact = [fit(regression, lambda _: None, seed)[0] for seed in range(seeds)]
    cells = [f"{statistics.mean(exact):.4f}"]
    for attach in METHODS.values():
        losses, moves = zip(*(fit(regression, attach, seed) for seed in range(seeds)), strict=True)
        ratios = [ours / theirs for ours, theirs in zip(losses, exact, strict=True)]
        cells += [f"{statistics.mean(ratios):.3f}x ({max(ratios):.3f}x)", f"{max(moves):.2g}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    dist.init_process_group("cgx")

    def show(cells: list[str]) -> None:
        if dist.get_rank() == 0:
            print("|", " | ".join(cells), "|", flush=True)

    show(
        [
            "What is unlike",
            "Exact loss",
            *(title for name in METHODS for title in (name, "Dead weights move")),
        ]
    )
    show(["---", *["--:"] * (1 + 2 * len(METHODS))])
    for name, regression in REGRESSIONS.items():
        show([name, *row(regression, seeds)])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
