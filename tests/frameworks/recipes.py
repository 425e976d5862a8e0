"""Runs the code of docs/frameworks.md, and observes from outside what becomes of the gradients."""

import os
import re
import sys
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"
# Off the import path, since Lightning imports several of them where it can, which takes seconds.
PACKAGES = Path(sysconfig.get_path("purelib", vars={"base": os.path.join(sys.prefix, "frameworks")}))


def recipes(heading):
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def run(recipe, **names):
    """Gives the recipe `names`, and returns them with all that it has defined."""
    names["__name__"] = "__main__"
    exec(recipe, names)
    return names


def samples():
    generator = torch.Generator().manual_seed(0)
    return [{"inputs": torch.randn(64, generator=generator)} for _ in range(128)]


def loader():
    return DataLoader(samples(), batch_size=16)


class Model(nn.Module):
    """Measures, before each optimizer step, how far its gradient points away from the exact mean."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.initial = self.layer.weight.detach().clone()
        self.errors = []
        self.layer.weight.register_hook(self._keep_own_gradient)
        self.watching = register_optimizer_step_post_hook(self._measure)

    def forward(self, inputs):
        noise = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(dist.get_rank()))
        return {"loss": (self.layer(inputs) - noise).square().mean()}

    def _keep_own_gradient(self, gradient):
        self.own_gradient = gradient.clone()

    def _measure(self, *_):
        dist.all_reduce(exact := self.own_gradient)
        cosine = torch.cosine_similarity(exact.flatten(), self.layer.weight.grad.flatten(), dim=0)
        self.errors.append(1 - cosine.item() ** 2)

    def check(self):
        """All ranks must call this after training."""
        self.watching.remove()
        assert dist.get_backend() == "gloo" and dist.get_world_size() == 2
        assert len(self.errors) >= 4 and 0.002 < self.errors[-1] < 0.05, self.errors
        dist.all_gather_object(replicas := [None] * 2, self.state_dict())
        torch.testing.assert_close(*replicas, rtol=0, atol=0)
        assert not torch.equal(self.layer.weight, self.initial)


def train(model, optimizer, batches, backward=torch.Tensor.backward):
    for batch in batches:
        optimizer.zero_grad()
        backward(model(**batch)["loss"])
        optimizer.step()
