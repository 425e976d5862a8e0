"""Puts the C++ Strategy between DDP's backward pass and the process group."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_cgx import _parameters
from lightning_cgx._arguments import check_type
from lightning_cgx._collectives import boxed_group


class Totals(NamedTuple):
    steps: int = 0
    raw_bytes: int = 0
    sent_bytes: int = 0
    waits: int = 0
    wait_seconds: float = 0.0
    error: float | None = None


class GradientCompression:
    """The compression of one run's gradients, and its statistics."""

    def __init__(
        self,
        *,
        bits: int | None = None,
        codec: str = "hadamard",
        block_size: int | None = None,
        layer_min_size: int = 1024,
        layers: Mapping[str, int] | None = None,
        transport: str = "auto",
    ) -> None:
        check_type("bits", bits, int, optional=True)
        check_type("codec", codec, str)
        check_type("block_size", block_size, int, optional=True)
        check_type("layer_min_size", layer_min_size, int)
        check_type("layers", layers, Mapping, optional=True)
        check_type("transport", transport, str)
        rules = dict(layers or {})
        for pattern, rule_bits in rules.items():
            check_type("a key of layers", pattern, str)
            check_type(f"layers[{pattern!r}]", rule_bits, int)
        self._arguments = (bits, codec, block_size, layer_min_size, [*rules], [*rules.values()], transport)
        self._strategy = torch.classes.cgx.Strategy(*self._arguments)

    # The spawn start method pickles the strategy, before anything is attached.
    def __getstate__(self) -> tuple[Any, ...]:
        return self._arguments

    def __setstate__(self, arguments: tuple[Any, ...]) -> None:
        self._arguments = arguments
        self._strategy = torch.classes.cgx.Strategy(*arguments)

    def stats(self) -> dict[str, Any]:
        """Returns the steps, the bytes before and after packing, and each parameter's bits and error."""
        totals = self._totals()
        return {
            "steps": totals.steps,
            "raw_bytes": totals.raw_bytes,
            "sent_bytes": totals.sent_bytes,
            "parameters": {
                name: {"bits": bits, "error": error} for name, bits, error in self._strategy.parameters()
            },
        }

    def _totals(self) -> Totals:
        return Totals(*self._strategy.totals())

    def _attach(
        self,
        model: DistributedDataParallel,
        find_optimizers: Callable[[], Iterable[Optimizer]] = tuple,
        *,
        more_may_follow: bool = False,
    ) -> str:
        """Returns a summary of what will be sent."""
        replica = self._strategy.bind(boxed_group(model.process_group), *_parameters.describe(model))
        if not more_may_follow:
            self._strategy.check_patterns()
        state = _HookState(replica, replica.preconditioned_parameters(), find_optimizers)
        model.register_comm_hook(state, reduce_bucket)
        return replica.summary()


@dataclass
class _HookState:
    replica: Any
    preconditioned: list[torch.Tensor]
    find_optimizers: Callable[[], Iterable[Optimizer]]
    last_bucket: int | None = None


def reduce_bucket(state: _HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    # As in Replica::reduce: buckets come in order, but DDP can be told to skip unused ones.
    begins_round = state.last_bucket is None or bucket.index() <= state.last_bucket
    state.last_bucket = bucket.index()
    if state.preconditioned and begins_round:
        # Looked up each time, because loading a checkpoint replaces them.
        moments = _parameters.second_moments(state.preconditioned, state.find_optimizers())
        state.replica.assign_second_moments(moments)
    work = state.replica.reduce(bucket.buffer(), bucket.parameters(), bucket.index(), bucket.is_last())
    # DDP takes only a future that holds a Python object.
    return dist.Work.unbox(work).get_future().then(lambda future: future.value()[0])


def register_hook(ddp_model: DistributedDataParallel, **compression_arguments: Any) -> GradientCompression:
    """Compresses the gradients of a plain PyTorch DDP model, whose process group has the ``cgx`` backend.

    Takes CgxStrategy's ``bits``, ``codec``, ``block_size``, ``layer_min_size``, ``layers`` and ``transport``.
    Returns an object whose ``stats()`` is as CgxStrategy's.
    """
    check_type("ddp_model", ddp_model, DistributedDataParallel)
    compression = GradientCompression(**compression_arguments)
    compression._attach(ddp_model)
    return compression
