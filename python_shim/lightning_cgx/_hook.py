"""Puts the C++ Strategy between DDP's backward pass and the process group."""

import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_cgx import _parameters
from lightning_cgx._arguments import check_type
from lightning_cgx._collectives import future_of
from lightning_cgx._own_group import cgx_group

hooked_models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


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
        **kwargs: Any,
    ) -> None:
        """Takes these arguments. CgxStrategy also takes DDPStrategy's.

        Args:
            bits: 1 to 8 for each value, or 32 for exact gradients. None takes
                CGX_COMPRESSION_QUANTIZATION_BITS, or else 4.
            codec: "hadamard" or "minmax".
            block_size: How many values share a scale. By default 256 for hadamard and 512 for minmax.
            layer_min_size: Parameters with fewer values stay exact, as 1-D ones do.
            layers: Bits by a glob on the parameter's name. The first match wins.
            transport: "auto" for Gloo on CPUs and NCCL on GPUs, or "mpi".
        """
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
        arguments = (bits, codec, block_size, layer_min_size, [*rules], [*rules.values()], transport)
        self._native = torch.classes.cgx.Strategy(arguments)
        super().__init__(**kwargs)

    def stats(self) -> dict[str, Any]:
        """Returns the steps, the bytes before and after packing, and each parameter's bits and error."""
        steps, raw_bytes, sent_bytes, rows = self._native.stats()
        parameters = {name: {"bits": bits, "error": error} for name, bits, error in rows}
        return {"steps": steps, "raw_bytes": raw_bytes, "sent_bytes": sent_bytes, "parameters": parameters}

    def _attach(self, model: DistributedDataParallel, *, more_may_follow: bool = False) -> str:
        """Returns a summary of what will be sent."""
        replica = self._native.bind(cgx_group(model.process_group).boxed(), _parameters.uses(model))
        if not more_may_follow:
            self._native.check_patterns()
        # Compiled autograd would try to trace the hook.
        model.register_comm_hook(_Hook(replica, self), torch.compiler.disable(_Hook.reduce))
        hooked_models.add(model)
        return replica.summary()

    def _find_optimizers(self) -> Iterable[Optimizer]:
        return ()


class _Hook:
    def __init__(self, replica: Any, owner: GradientCompression) -> None:
        self._replica = replica
        self._preconditioned = replica.preconditioned_parameters()
        # DDP hides a hook's state from the garbage collector, so a cycle through it would leak.
        self._owner = weakref.ref(owner)
        self._last_index = sys.maxsize
        self._backward_pass: int | None = None

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if isinstance(bucket, tuple):
            return self._reduce_gradient(*bucket)
        index = bucket.index()
        self._reach(index)
        return future_of(self._replica.reduce(bucket.buffer(), bucket.parameters(), index, bucket.is_last()))

    def _reduce_gradient(self, gradient: torch.Tensor, parameter: torch.Tensor) -> Any:
        """With optimize_ddp="python_reducer", DDP hands over each gradient alone and waits for no future."""
        previous, self._backward_pass = self._backward_pass, torch._C._current_graph_task_id()
        index = self._last_index + 1 if self._backward_pass == previous else 0
        self._reach(index)
        self._replica.reduce_gradient(gradient, parameter, index)

    def _reach(self, index: int) -> None:
        """Looks the moments up at a backward pass's first bucket, as loading a checkpoint replaces them."""
        if index <= self._last_index and self._preconditioned and (owner := self._owner()):
            moments = _parameters.second_moments(self._preconditioned, owner._find_optimizers())
            self._replica.assign_second_moments(moments)
        self._last_index = index


def register_hook(ddp_model: DistributedDataParallel, **compression_arguments: Any) -> GradientCompression:
    """Compresses the gradients of a plain PyTorch DDP model. All of its ranks must call this.

    Takes CgxStrategy's ``bits``, ``codec``, ``block_size``, ``layer_min_size``, ``layers`` and ``transport``.
    Returns an object whose ``stats()`` is as CgxStrategy's.
    """
    check_type("ddp_model", ddp_model, DistributedDataParallel)
    if unknown := compression_arguments.keys() - (GradientCompression.__init__.__kwdefaults__ or {}).keys():
        raise TypeError(f"register_hook() got an unexpected keyword argument {min(unknown)!r}")
    compression = GradientCompression(**compression_arguments)
    compression._attach(ddp_model)
    torch.ops.cgx._keep_plain_calls_exact()  # metrics are never compressed, whatever the variables say
    return compression
