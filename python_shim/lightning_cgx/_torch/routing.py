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
    """Carries out the answers of a C++ Usage. See strategy/replicas/usage.h."""

    def __init__(self, groups: dict[fsdp.Group, str], ranks: Subteam) -> None:
        self._groups, self._ranks = groups, ranks
        self._host: Subteam | None = None  # while the replicas train apart
        self._members = [member for group in groups for member in group.fsdp_params]
        self._numbers = {each: number for kind in (groups, self._members) for number, each in enumerate(kind)}
        self._usage = torch.classes.cgx._Usage()

    def keep_within(self, host: Subteam | None) -> None:
        self._host = host

    def see_forward(self, group: fsdp.Group) -> None:
        if torch.is_grad_enabled():
            self._usage.see_forward(self._numbers[group])

    def check_replicas(self, replicas: Subteam) -> None:
        """Replicas gather nothing from each other. This call comes first, and names how they differ."""
        names = [name for group, name in self._groups.items() if self._has_skipped(group)]
        if names and not self._host:
            with purpose(f"a step without {', '.join(map(repr, names[:4]))} ({_FIX})", str(names)):
                dist.all_reduce(torch.zeros(1, device="cpu"), group=replicas.group, async_op=True)

    def fill(self, group: fsdp.Group) -> None:
        """Before the group's gradients are reduced."""
        trained = list(_trained(group))
        bare = (each for each in trained if each.sharded_param.grad is None) if ddp.is_in_backward() else ()
        reached = filter(fsdp.has_gradient, group.fsdp_params)
        for number in self._usage.fill(
            self._numbers[group], *map(self._numbers_of, (trained, reached, bare))
        ):
            fsdp.give_zero_gradient(self._members[number])

    @contextlib.contextmanager
    def using_nothing(self) -> Iterator[None]:
        """For the backward pass of a batch that does not count."""
        self._usage.begin_void(self._numbers_of(filter(fsdp.has_gradient, self._members)))
        try:
            yield
        finally:
            self._usage.end_void()

    def end_backward(self) -> None:
        """Once the gradients have arrived."""
        if not any(group.reduce_grads for group in self._groups):
            return
        self._usage.end_pass()
        if not any(group.all_reduce_grads for group in self._groups):
            return
        users = torch.zeros(len(self._members), dtype=torch.uint8, device="cpu")
        users.numpy()[self._usage.used()] = 1
        with purpose("the parameters that each rank has used", "used parameters"):
            work = dist.all_reduce(users, dist.ReduceOp.MAX, (self._host or self._ranks).group, async_op=True)
        used = []
        if self._usage.has_doubts():
            work.wait()
            used = users.nonzero().flatten().tolist()
        for number in self._usage.end_step(used):
            self._members[number].sharded_param.grad = None

    def _numbers_of(self, members: Iterable[fsdp.Member]) -> list[int]:
        return [self._numbers[each] for each in members]

    def _has_skipped(self, group: fsdp.Group) -> bool:
        return not self._usage.has_run(self._numbers[group]) and any(_trained(group))


def _trained(group: fsdp.Group) -> Iterable[fsdp.Member]:
    return (each for each in group.fsdp_params if each.sharded_param.requires_grad)
