"""Adapts the C++ hook to DDP."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from lightning_cgx._backend.arguments import check_type
from lightning_cgx._backend.collectives import boxed_group, future_of

_PARAMETERS = ("bits", "bucket_size")


class CGXState:
    """The first argument of ``cgx_hook``.

    Args:
        process_group: A ``cgx`` group, or None for the default one.
        layer_min_size: Parameters with fewer values stay exact, as do 1-D ones.
        compression_params: ``"bits"`` and ``"bucket_size"``. What is missing comes from the
            ``CGX_COMPRESSION_`` variables, and then is 32 (exact) and 1024.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        layer_min_size: int = 1024,
        compression_params: Mapping[str, int] | None = None,
    ) -> None:
        check_type("process_group", process_group, dist.ProcessGroup, optional=True)
        check_type("layer_min_size", layer_min_size, int)
        check_type("compression_params", compression_params, Mapping, optional=True)
        given = dict(compression_params or {})
        for name, value in given.items():
            if name not in _PARAMETERS:
                raise ValueError(f"compression_params takes 'bits' and 'bucket_size', got {name!r}")
            check_type(name, value, int, optional=True)
        self.process_group = process_group
        self._arguments = (layer_min_size, given)
        self._hook = torch.classes.cgx._TorchCgxHook(layer_min_size, *map(given.get, _PARAMETERS))

    # The spawn start method pickles the state.
    def __reduce__(self) -> tuple[object, ...]:
        return CGXState, (self.process_group, *self._arguments)


def cgx_hook(state: CGXState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket's gradients, compressing each layer by itself with the ``minmax`` codec."""
    if isinstance(bucket, tuple):
        raise ValueError('optimize_ddp="python_reducer" has no buckets. Use lightning_cgx.register_hook')
    group = boxed_group(state.process_group)
    work = state._hook.reduce(group, bucket.buffer(), bucket.parameters(), bucket.index(), bucket.is_last())
    return future_of(work)
