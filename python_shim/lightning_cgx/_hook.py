"""Puts the C++ Strategy between DDP's backward pass and the process group."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_cgx._arguments import check_type
from lightning_cgx._collectives import boxed_group


class GradientCompression:
    """The compression of one model's gradients, and its statistics."""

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
        """Returns the steps taken, the gradient bytes before and after packing, and bits per parameter."""
        steps, raw_bytes, sent_bytes, names, bits = self._strategy.stats()
        parameters = {name: {"bits": each} for name, each in zip(names, bits, strict=True)}
        return {"steps": steps, "raw_bytes": raw_bytes, "sent_bytes": sent_bytes, "parameters": parameters}

    def _attach(self, model: DistributedDataParallel, parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        named = dict(parameters)
        self._strategy.bind(boxed_group(model.process_group), [*named], [*named.values()])
        model.register_comm_hook(self._strategy, reduce_bucket)


def reduce_bucket(strategy: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    work = strategy.reduce(bucket.buffer(), bucket.parameters(), bucket.index(), bucket.is_last())
    # DDP takes only a future that holds a Python object.
    return dist.Work.unbox(work).get_future().then(lambda future: future.value()[0])


def register_hook(ddp_model: DistributedDataParallel, **compression_arguments: Any) -> GradientCompression:
    """Compresses the gradients of a plain PyTorch DDP model, whose process group has the ``cgx`` backend.

    Takes CgxStrategy's ``bits``, ``codec``, ``block_size``, ``layer_min_size``, ``layers`` and ``transport``.
    Returns an object whose ``stats()`` is as CgxStrategy's.
    """
    check_type("ddp_model", ddp_model, DistributedDataParallel)
    compression = GradientCompression(**compression_arguments)
    compression._attach(ddp_model, ddp_model.module.named_parameters())
    return compression
