"""Keeps FSDP right where the ranks route their samples through different parameters, as among experts.

FSDP matches the ranks' calls only by their order, so it would join shards and gradients of unlike parameters.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist

from lightning_cgx._backend.purpose import purpose
from lightning_cgx._team import Subteam
from lightning_cgx._torch import ddp, fsdp

_FIX = "every rank must run the same sharded modules, so give fully_shard only what holds all the choices"


def name_gathers(model: torch.nn.Module) -> None:
    """Makes it a fault, which names the modules, if ranks gather the weights of different ones."""

    def gather(name: str, unshard: Callable[..., None], *args: object) -> None:
        with purpose(f"the weights of {name or 'the root'!r} ({_FIX})", f"weights of {name}"):
            unshard(*args)

    for group, name in fsdp.groups_in(model).items():
        fsdp.wrap(group, "unshard", functools.partial(gather, name))


class Routing:
    """Within a sharded module, a parameter that a rank has not used gets a gradient of zero from it.

    One that no rank has used ends without a gradient, as in one process, so the optimizer leaves it alone.
    """

    def __init__(self, groups: dict[fsdp.Group, str], ranks: Subteam) -> None:
        self._groups, self._ranks = groups, ranks
        self._host: Subteam | None = None  # while the replicas train apart
        self._members = [member for group in groups for member in group.fsdp_params]
        self._has_run: set[fsdp.Group] = set()  # since the last backward pass
        self._used: set[fsdp.Member] = set()  # since the replicas last averaged
        self._zeroed: set[fsdp.Member] = set()  # likewise, if they had no gradient before
        self._is_void = False

    def keep_within(self, host: Subteam | None) -> None:
        self._host = host

    def see_forward(self, group: fsdp.Group) -> None:
        if torch.is_grad_enabled():
            self._has_run.add(group)

    def check_replicas(self, replicas: Subteam) -> None:
        """Replicas gather nothing from each other. This call comes first, and names how they differ."""
        names = [name for group, name in self._groups.items() if self._has_skipped(group)]
        if names and not self._host:
            with purpose(f"a step without {', '.join(map(repr, names[:4]))} ({_FIX})", str(names)):
                dist.all_reduce(torch.zeros(1, device="cpu"), group=replicas.group, async_op=True)

    def fill(self, group: fsdp.Group) -> None:
        """Before the group's gradients are reduced."""
        reached = [each for each in group.fsdp_params if fsdp.has_gradient(each)]
        self._used.update(() if self._is_void else reached)
        for member in _trained(group) if reached or group in self._has_run else ():
            if member not in self._used and member.sharded_param.grad is None and ddp.is_in_backward():
                self._zeroed.add(member)
            if not fsdp.has_gradient(member):
                fsdp.give_zero_gradient(member)

    @contextlib.contextmanager
    def using_nothing(self) -> Iterator[None]:
        """For the backward pass of a batch that does not count."""
        self._used.update(filter(fsdp.has_gradient, self._members))  # from passes that were not reduced
        self._is_void = True
        try:
            yield
        finally:
            self._is_void = False

    def end_backward(self) -> None:
        """Once the gradients have arrived. Only a rank with unused parameters waits for the others' word."""
        if not any(group.reduce_grads for group in self._groups):
            return
        self._has_run.clear()
        if not any(group.all_reduce_grads for group in self._groups):
            return
        users = torch.tensor([each in self._used for each in self._members], dtype=torch.uint8, device="cpu")
        with purpose("the parameters that each rank has used", "used parameters"):
            work = dist.all_reduce(users, dist.ReduceOp.MAX, (self._host or self._ranks).group, async_op=True)
        if unused := self._zeroed - self._used:
            work.wait()
            for member, is_used in zip(self._members, users.tolist(), strict=True):
                if member in unused and not is_used:
                    member.sharded_param.grad = None
        self._used.clear()
        self._zeroed.clear()

    def _has_skipped(self, group: fsdp.Group) -> bool:
        return group not in self._has_run and any(_trained(group))


def _trained(group: fsdp.Group) -> Iterable[fsdp.Member]:
    return (each for each in group.fsdp_params if each.sharded_param.requires_grad)
