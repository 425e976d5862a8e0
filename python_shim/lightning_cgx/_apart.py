"""Drives the C++ OuterOptimizer of one model, for sync_every."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from lightning_cgx._backend import groups
from lightning_cgx._backend.purpose import purpose
from lightning_cgx._own_group import cgx_group
from lightning_cgx._torch import ddp

_host_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def host_group(timeout: Any = None) -> Any:
    """Returns the ranks that average every step. On a single host each rank is alone. All must call."""
    world = cgx_group()
    if world not in _host_groups:
        hosts, rank = torch.ops.cgx._hosts(world.boxed()), dist.get_rank()
        ranks = next(each for each in hosts if rank in each) if len(hosts) > 1 else [rank]
        _host_groups[world] = dist.new_group(ranks, timeout, groups.NAME, use_local_synchronization=True)
    return _host_groups[world]


class Apart:
    """All ranks must call all methods but `entry` alike."""

    def __init__(self, hook: Any, arguments: tuple[Any, ...]) -> None:
        self._hook, self._arguments = weakref.proxy(hook), arguments
        self._world = hook.model().process_group
        self._begin(0)

    @property
    def has_begun(self) -> bool:
        return self._native.is_apart()

    def end_step(self, work: float) -> bool:
        """Returns whether the hosts have been in touch."""
        if self._replica is not self._hook.replica:  # layers have been unfrozen
            self._native.end_step(work)
            self._native.average()
            self._broadcast(parameters=True)
            self._begin(self._native.steps())
            return True
        are_in_touch = self._native.end_step(work)
        self._move()
        return are_in_touch

    def synchronize(self) -> None:
        if self._native.average():
            self._broadcast(parameters=False)

    def entry(self) -> dict[str, Any]:
        anchors, momenta = self._native.state()
        return {"steps": self._native.steps(), "anchors": dict(anchors), "momenta": dict(momenta)}

    def resume(self, step: int, entry: dict[str, Any] | None) -> None:
        self._begin(entry["steps"] if entry else step)
        if entry:
            self._native.resume(entry["anchors"], entry["momenta"])

    def _begin(self, steps: int) -> None:
        self._native: Any = None  # frees its copies of the weights first
        self._replica = self._hook.replica
        host = host_group().boxed()
        self._native = torch.classes.cgx._OuterOptimizer(self._replica, host, self._arguments, steps)
        self._move()

    def _move(self) -> None:
        self._hook.move_to(host_group() if self.has_begun else self._world)

    def _broadcast(self, *, parameters: bool) -> None:
        with purpose("the synchronisation of the hosts", "state"):
            ddp.broadcast_state(self._hook.model(), cgx_group(), parameters=parameters)
