"""What a checkpoint holds of ours. docs/architecture.md has the versions, and what older ones lack."""

import enum
from typing import Any, TypedDict

import torch

ENTRY, RESCUE_ENTRY = "lightning_cgx", "lightning_cgx_rescue"


class Debt(enum.IntEnum):
    """As in strategy/data/progress.h."""

    NOTHING = 0
    END_OF_BATCH = 1
    SCHEDULERS_OF_EPOCH = 2
    HOOKS_OF_BATCH = 3
    MODULES_HOOK_OF_BATCH = 4
    VALIDATION = 5
    END_OF_VALIDATION = 6


GeneratorStates = dict[str, Any]  # each in the form of its library
TorchmetricsStates = dict[str, dict[str, object]]  # by the metric's name
Call = tuple[str, str, dict[str, object]]  # of the `log` that has made a metric: its hook, name and options

# What one rank has added to the metrics of its epoch.
Metrics = TypedDict(
    "Metrics",
    {
        "logged": dict[str, tuple[Call, list[object]]],
        "for callbacks": dict[str, object],
        "torchmetrics": TorchmetricsStates,
    },
)

# How far one rank has got.
Place = TypedDict(
    "Place",
    {
        "epoch": int,
        "dealt": int,  # the fit's batches in it
        "drawn": int,  # those that this rank's loader has given
        "missed": int,  # those that the fit has had while this rank was away
        "has ended": bool,
        "length": float,
        "first batch": int | None,  # its digest
        "workers have drawn": bool,  # random numbers; only for a loader that has workers
        "has seeded workers": bool,  # before this epoch; only for persistent ones
        "started as": list[int],  # the rank and the number of ranks
        "states": list[object],  # of the loader, or of its parts
        "data module": object,
        "generators": GeneratorStates,
        "generators before hooks": GeneratorStates | None,
        "generators at start": GeneratorStates,
        "generators at first batch": GeneratorStates,
        "generators before draw": GeneratorStates | None,
        "makes collectives": bool | None,
        "metrics": Metrics,
        "outputs": object,  # of training_step, for the hooks that are owed
        "absent": bool,
    },
    total=False,
)


class Outer(TypedDict):
    """One model's state under sync_every."""

    steps: int
    anchors: dict[str, torch.Tensor]
    momenta: dict[str, torch.Tensor]


Entry = TypedDict(
    "Entry",
    {
        "version": int,
        "step": int,
        "bits": int,
        "link_seconds": float,
        "outer": list[Outer],
        "places": list[Place],  # by seat
        "debt": int,
        "batches": float,
        "accumulation": int,
        "loaded in": list[int],
        "stops": bool,
    },
    total=False,
)

RescueEntry = TypedDict(
    "RescueEntry",
    {
        "version": int,
        "ranks": int,
        "first ranks": int,
        "global batch": int | None,
        "order": list[int],  # the number of the start, and of the mark
        "loggers": list[int | None],
        "traits": dict[str, dict[str, str]],
        "batches": int,  # only in version 1
    },
    total=False,
)
