"""The part of CgxStrategy that takes sync_every, and adds to checkpoints, for the Trainer and Fabric."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from lightning_cgx._apart import Apart, host_group
from lightning_cgx._backend.arguments import check_type
from lightning_cgx._lightning import private
from lightning_cgx._torch import fsdp
from lightning_cgx._torch.hook import hooks
from lightning_cgx._torch.parameters import has_sharded_state

ENTRY = "lightning_cgx"


class Syncing(private.StrategyBase):
    _trains_apart: bool
    _outer: tuple[int, int, float | None, float | None, bool]

    def __init__(
        self,
        *,
        sync_every: int = 1,
        sync_warmup: int = 100,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        outer_on_cpu: bool = False,
        **kwargs: Any,
    ) -> None:
        """Takes these arguments.

        Args:
            sync_every: Above 1, hosts train apart and synchronise once in so many optimizer steps.
            sync_warmup: The steps before that, in which all ranks average their gradients.
            outer_lr: The learning rate with which the hosts' mean change is applied. By default 0.6 for two
                hosts, 0.7 for three and 0.8 for more.
            outer_momentum: Its Nesterov momentum. By default 0.7.
            outer_on_cpu: Keeps the two copies of the weights that this needs in the host's memory.
        """
        for name, count, least in (("sync_every", sync_every, 1), ("sync_warmup", sync_warmup, 0)):
            check_type(name, count, int)
            if count < least:
                raise ValueError(f"{name} must be at least {least}, got {count}")
        if outer_lr is not None and not (isinstance(outer_lr, numbers.Real) and 0 < outer_lr < math.inf):
            raise ValueError(f"outer_lr must be a number above 0, got {outer_lr!r}")
        if outer_momentum is not None and not (
            isinstance(outer_momentum, numbers.Real) and 0 <= outer_momentum < 1
        ):
            raise ValueError(f"outer_momentum must be a number from 0 to below 1, got {outer_momentum!r}")
        check_type("outer_on_cpu", outer_on_cpu, bool)
        self._trains_apart = sync_every > 1
        rate, momentum = (None if each is None else float(each) for each in (outer_lr, outer_momentum))
        self._outer = int(sync_every), int(sync_warmup), rate, momentum, outer_on_cpu
        for name in ("balance", "rescue_dir", "process_group", "device_mesh"):
            self._refuse_if_apart(name, kwargs.get(name))
        self._refuse_if_apart('bits="auto"', self._chooses_bits)
        super().__init__(**kwargs)

    def synchronize(self) -> None:
        """With sync_every, gives all hosts the mean of their weights. Call it on every rank.

        The Trainer does so by itself. Under Fabric, call it when training ends.
        """
        for apart in self._aparts():
            apart.synchronize()

    def _refuse_if_apart(self, what: str, is_used: object) -> None:
        if self._trains_apart and is_used:
            raise ValueError(
                f"sync_every={self._outer[0]} cannot be used with {what}, which needs all ranks in every "
                "step. Remove one of them"
            )

    def _check_optimizer(self, optimizer: Any) -> None:
        self._refuse_if_apart("ZeroRedundancyOptimizer", has_sharded_state(optimizer))

    def _check_model(self, module: torch.nn.Module) -> None:
        if fsdp.sharded_modules(module):
            raise TypeError(
                "CgxStrategy cannot take a model that fully_shard has sharded. Use CgxShardedStrategy"
            )
        is_synced = any(isinstance(each, torch.nn.SyncBatchNorm) for each in module.modules())
        self._refuse_if_apart("SyncBatchNorm", is_synced)

    def _begin_syncing(self, model: Any) -> str:
        """Returns a line for the summary."""
        if not self._trains_apart or self.world_size == 1:
            return ""
        host_group(self._group_timeout)
        hooks[model].apart = Apart(hooks[model], self._outer)
        who = "hosts" if self.num_nodes > 1 else "the ranks of this one host"
        return f"\n  after step {self._outer[1]}, {who} send that once in {self._outer[0]} steps"

    def _aparts(self) -> list[Apart]:
        return [hook.apart for hook in self._hooks() if hook.apart]

    def _is_apart(self) -> bool:
        return self._trains_apart and any(apart.has_begun for apart in self._aparts())

    def _entry(self, step: int) -> dict[str, Any]:
        """What a checkpoint holds of ours. It is of the oldest version that has room for it."""
        extras: dict[str, Any] = {}
        if choice := self._native.choice():
            extras["bits"], extras["link_seconds"] = choice
        if aparts := self._aparts():
            extras["outer"] = [apart.entry() for apart in aparts]
        return {"version": 2 if extras else 1, "step": step, **extras}

    def _resume(self, entry: Mapping[str, Any]) -> None:
        self._native.resume(entry["version"], entry.get("step"))
        if "bits" in entry:
            self._native.resume_choice(entry["bits"], entry["link_seconds"])
        outer = iter(entry.get("outer", ()))
        for apart in self._aparts():
            apart.resume(entry["step"], next(outer, None))
