"""What a Run needs of a model, whether DDP or FSDP has wrapped it."""

import abc
import contextlib
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_cgx._backend.native import Native
from lightning_cgx._team import Subteam
from lightning_cgx._torch.apart import Apart
from lightning_cgx._torch.drift import Drift


class Model(abc.ABC):
    """Holds its module weakly, as a Fabric program may drop one and set up another."""

    reference: Callable[[], nn.Module | None]
    replica: Native
    twins: Subteam  # the ranks that hold the same values as this one
    drift: Drift
    apart: Apart | None = None  # under sync_every
    trained: list[torch.Tensor]  # the parameters whose gradients are averaged
    has_reduced = False  # in the latest backward pass

    @abc.abstractmethod
    def module(self) -> nn.Module: ...

    @abc.abstractmethod
    def ranks_in_average(self) -> int: ...

    @abc.abstractmethod
    def begin_backward(self) -> bool:
        """Returns whether the pass will mix this rank's gradients with those of others."""

    @abc.abstractmethod
    def discarding_gradients(
        self, is_void: torch.Tensor | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Within this a backward pass adds nothing, or only does so if `is_void` is false."""

    @abc.abstractmethod
    def take_buffers_from(self, rank: int) -> None: ...

    # These four are for sync_every.
    @abc.abstractmethod
    def keep_within(self, host: Subteam | None) -> None:
        """Has its own calls stay within the host, or no longer."""

    def twins_within(self, host: Subteam) -> Subteam:
        """Returns those of `twins` that are there."""
        return host

    @abc.abstractmethod
    def share_state(self, *, parameters: bool) -> None:
        """Gives all replicas the first one's buffers if they share those, and its parameters if asked."""

    def shards(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """See OuterOptimizer::Shards."""
        return []

    def is_updated_by(self, optimizer: Optimizer) -> bool:
        firsts = {id(group["params"][0]) for group in optimizer.param_groups if group["params"]}
        return any(id(each) in firsts for each in self.module().parameters())

    def end_step(self, work: float) -> bool:
        """After each step of the optimizer. Returns whether all hosts have been in touch in it."""
        self.drift.end_step()
        return self.apart.end_step(work) if self.apart else True
