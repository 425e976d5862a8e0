"""The strategies' arguments. strategy/options.cpp has their ranges, and the combinations that are refused."""

import dataclasses
import numbers
import os
from collections.abc import Mapping
from typing import Literal

import torch

_TYPES = {"None": type(None), "bool": bool, "int": numbers.Integral, "float": numbers.Real}
_TYPES |= {"str": str, "Mapping": Mapping}


@dataclasses.dataclass
class Options:
    """The defaults are those of an argument that a strategy does not take."""

    bits: int | Literal["auto"] | None
    codec: str
    block_size: int | None
    layer_min_size: int
    layers: Mapping[str, int] | None
    transport: str
    global_batch_size: int | None = None
    balance: bool = False
    exact_evaluation: bool = False
    min_ranks: int | None = None
    rescue_dir: str | os.PathLike[str] | None = None
    rescue_every: float | None = None
    sync_every: int = 1
    sync_warmup: int = 0
    outer_lr: float | None = None
    outer_momentum: float | None = None
    outer_on_cpu: bool = False
    shard_size: int | Literal["auto"] | None = None
    tensor_parallel_size: int = 1
    save_distributed_checkpoint: bool = False

    @classmethod
    def among(cls, names: Mapping[str, object]) -> "Options":
        """Takes a constructor's `locals()`."""
        fields = (each.name for each in dataclasses.fields(cls))
        return cls(**{name: names[name] for name in fields if name in names})  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        self.chooses_bits = _is_auto(self.bits)
        self.bits = None if self.chooses_bits else self.bits
        self.shard_size = None if _is_auto(self.shard_size) else self.shard_size
        if isinstance(self.rescue_dir, os.PathLike):
            self.rescue_dir = os.fspath(self.rescue_dir)
        self.check()
        self.rescue_dir = self.rescue_dir and os.path.abspath(os.path.expanduser(self.rescue_dir))

    @property
    def marks_steps(self) -> bool:
        """Whether a fit must be able to go back to its last whole step."""
        return bool(self.rescue_dir or self.min_ranks)

    def check(self, *facts: str) -> None:
        """`facts` are what else is in use, by the names that the table of refusals has."""
        given = [(each.name, getattr(self, each.name)) for each in dataclasses.fields(self)]
        for pattern, bits in self.layers.items() if isinstance(self.layers, Mapping) else ():
            given += [("a key of layers", pattern), (f"layers[{pattern!r}]", bits)]
        arguments = [(name, _type_of(value), repr(value), _number_in(value)) for name, value in given]
        torch.ops.cgx._check_options(arguments, [*facts, 'bits="auto"'] if self.chooses_bits else [*facts])


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _type_of(value: object) -> str:
    return next((name for name, kind in _TYPES.items() if isinstance(value, kind)), "")


def _number_in(value: object) -> float:
    return float(value) if isinstance(value, numbers.Real) else 0.0
