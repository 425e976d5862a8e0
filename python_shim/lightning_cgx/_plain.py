"""Compression for a program without Lightning."""

import functools
from collections.abc import Mapping
from typing import Literal

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_cgx._backend.arguments import check_type
from lightning_cgx._compression import Compression, log
from lightning_cgx._options import Options
from lightning_cgx._run import Run
from lightning_cgx._team import Team
from lightning_cgx._torch import fsdp
from lightning_cgx._torch.hook import DdpModel
from lightning_cgx._torch.model import Model
from lightning_cgx._torch.sharded_model import ShardedModel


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
    compression = Compression(Options.among(locals()))
    is_sharded = isinstance(ddp_model, torch.nn.Module) and fsdp.sharded_modules(ddp_model)
    if not is_sharded:
        check_type("ddp_model", ddp_model, DistributedDataParallel)
    wrapper = ddp_model if isinstance(ddp_model, DistributedDataParallel) else None
    team = Team(wrapper.process_group if wrapper else None)
    run = Run(compression, team, torch.device("cpu"))  # only batch weights would use a device
    if wrapper and not is_sharded:
        model = DdpModel(wrapper, compression, team)
        run.native.check_patterns()
        model.attach(functools.partial(_begin_batch, run))
    else:
        sharded = ShardedModel(ddp_model, compression, team)
        run.native.check_patterns()
        hook = sharded.hook
        hook.on_forward = functools.partial(_begin_batch, run, sharded)
        if not hook.is_in_use and bits != 32 and team.is_first:
            log.warning(hook.summary())
    torch.ops.cgx._keep_plain_calls_exact()  # metrics are never compressed, whatever the variables say
    return compression


def _begin_batch(run: Run, model: Model, _batch: object = None) -> None:
    """The loss and the optimizer go unseen, so a step ends with the first forward pass after an average."""
    if model.has_reduced:
        model.has_reduced = False
        run.end_turn(model, None, [None])
        if run.team.is_first:
            run.report()
    run.begin_batch(None)
