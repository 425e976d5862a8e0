"""Compression for a program without Lightning."""

from collections.abc import Mapping
from typing import Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_cgx._backend.arguments import check_type
from lightning_cgx._compression import Compression, log
from lightning_cgx._options import Options
from lightning_cgx._torch import fsdp
from lightning_cgx._torch.hook import DdpModel
from lightning_cgx._torch.sharded_hook import ShardedHook


def register_hook(
    ddp_model: torch.nn.Module,
    *,
    bits: int | Literal["auto"] | None = None,
    codec: str = "hadamard",
    block_size: int | None = None,
    layer_min_size: int = 1024,
    layers: Mapping[str, int] | None = None,
    transport: str = "auto",
) -> Compression:
    """Compresses the gradients of a DDP model, or one that fully_shard has sharded. All ranks must call.

    The arguments are CgxStrategy's. Returns an object whose ``stats()`` is as CgxStrategy's.
    """
    options = Options.among(locals())
    compression = Compression(options)
    if isinstance(ddp_model, torch.nn.Module) and fsdp.sharded_modules(ddp_model):
        hook = ShardedHook(ddp_model, compression, lambda: _give_notices(compression, dist.get_rank()))
        compression._native.check_patterns()
        if not hook.is_in_use and bits != 32 and dist.get_rank() == 0:
            log.warning(hook.summary())
    else:
        check_type("ddp_model", ddp_model, DistributedDataParallel)
        assert isinstance(ddp_model, DistributedDataParallel)
        model = DdpModel(ddp_model, compression)
        compression._native.check_patterns()
        model.attach(_begin_batch)
    torch.ops.cgx._keep_plain_calls_exact()  # metrics are never compressed, whatever the variables say
    return compression


def _begin_batch(model: DdpModel, _batch: object) -> None:
    """The optimizer's steps go unseen, so a step ends with the first forward pass after an average."""
    if model.has_reduced:
        model.has_reduced = False
        model.end_step(1)
        _give_notices(model.compression, model.group.rank())


def _give_notices(compression: Compression, rank: int) -> None:
    for notice in compression._native.take_notices() if rank == 0 else ():
        log.warning(notice)
