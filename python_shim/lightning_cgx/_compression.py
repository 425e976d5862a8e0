"""Holds the C++ Strategy, which has the settings and the statistics that a run's models share."""

import contextlib
import enum
import logging
import weakref
from collections.abc import Iterator
from typing import TypedDict, cast

import torch
from torch.optim import Optimizer

from lightning_cgx._backend.native import Native
from lightning_cgx._options import Options

log = logging.getLogger("lightning_cgx")


class Activity(enum.IntEnum):
    """What only Python can see a rank do. The numbers are those of Account::Activity."""

    COMPUTE = 0
    DATA = 1
    GRADIENT_WAIT = 2
    EVALUATION = 4


@contextlib.contextmanager
def spending(native: Native, activity: Activity) -> Iterator[None]:
    before = native.turn_to(activity)
    try:
        yield
    finally:
        native.turn_to(before)


class ParameterStats(TypedDict):
    bits: int
    error: float | None


class RankStats(TypedDict):
    rank: int
    host: str
    data_seconds: float
    compute_seconds: float
    link_seconds: float
    wait_seconds: float


class Stats(TypedDict):
    steps: int
    raw_bytes: int
    sent_bytes: int
    parameters: dict[str, ParameterStats]
    ranks: list[RankStats]


class Compression:
    """The compression of one run's gradients."""

    def __init__(self, options: Options) -> None:
        self._options, rules = options, dict(options.layers or {})
        packing = options.bits, options.codec, options.block_size, options.layer_min_size
        arguments = *packing, [*rules], [*rules.values()], options.transport, options.chooses_bits
        self._native = torch.classes.cgx.Strategy(arguments)
        self._optimizers: list[weakref.ref[Optimizer]] = []  # that all ranks have given to the strategy

    def stats(self) -> Stats:
        """Returns the steps, the bytes before and after packing, and figures for each parameter and rank."""
        steps, raw_bytes, sent_bytes, rows = self._native.stats()
        parameters = {name: ParameterStats(bits=bits, error=error) for name, bits, error in rows}
        ranks = [
            cast(RankStats, dict(zip(RankStats.__annotations__, row, strict=True)))
            for row in self._native.ranks()
        ]
        return Stats(
            steps=steps, raw_bytes=raw_bytes, sent_bytes=sent_bytes, parameters=parameters, ranks=ranks
        )

    def _restart(self) -> None:
        """Forgets the models, the optimizers, the step and the statistics."""
        self._native.restart()
        self._optimizers = []

    def _find_optimizers(self) -> list[Optimizer]:
        return [each for reference in self._optimizers if (each := reference()) is not None]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_optimizers": []}
