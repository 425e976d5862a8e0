"""The optimizers that are compared, each from its own package."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from tasks import Gpt
from torch.optim import Optimizer

ADAMW_RATE = 0.008  # for the parameters that Muon leaves to AdamW


def adamw(parameters: Any, rate: float) -> Optimizer:
    return torch.optim.AdamW(parameters, rate, betas=(0.9, 0.95), weight_decay=0.1, fused=True)


def muon(model: Gpt, rate: float) -> list[Optimizer]:
    hidden = {each: None for each in model.blocks.parameters() if each.dim() == 2}
    rest = [each for each in model.parameters() if each not in hidden]
    return [torch.optim.Muon([*hidden], rate), adamw(rest, ADAMW_RATE)]


def alone(path: str, **options: Any) -> Callable[[Gpt, float], list[Optimizer]]:
    package, name = path.rsplit(".", 1)
    return lambda model, rate: [
        getattr(importlib.import_module(package), name)(model.parameters(), lr=rate, **options)
    ]


OPTIMIZERS: dict[str, Callable[[Gpt, float], list[Optimizer]]] = {
    "AdamW": lambda model, rate: [adamw(model.parameters(), rate)],
    "SGD": alone("torch.optim.SGD", momentum=0.9, fused=True),
    "Adafactor": alone("torch.optim.Adafactor"),
    "Lion": alone("lion_pytorch.Lion", weight_decay=0.5),
    "Schedule-free AdamW": alone("schedulefree.AdamWScheduleFree", weight_decay=0.1, warmup_steps=20),
    "Muon": muon,
    "SOAP": alone("pytorch_optimizer.SOAP"),
}
