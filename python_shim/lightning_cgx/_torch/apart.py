"""Drives the C++ OuterOptimizer of one model, for sync_every."""

import weakref
from typing import TYPE_CHECKING

import torch

from lightning_cgx._backend.purpose import purpose
from lightning_cgx._formats import Outer
from lightning_cgx._options import Options
from lightning_cgx._team import Team

if TYPE_CHECKING:
    from lightning_cgx._torch.model import Model


class Apart:
    """All ranks must call all methods but `entry` alike."""

    def __init__(self, model: "Model", team: Team, options: Options) -> None:
        self._model: Model = weakref.proxy(model)
        self._host, self._options = team.subteam(team.host), options
        self._begin(0)

    @property
    def has_begun(self) -> bool:
        return self._native.is_apart()

    def end_step(self, work: float) -> bool:
        """Returns whether the hosts have been in touch."""
        self.follow_shards()
        are_in_touch = self._native.end_step(work)
        if self._replica is self._model.replica:
            self._move()
            return are_in_touch
        self._native.average()  # layers have been unfrozen
        self._broadcast(parameters=True)
        self._begin(self._native.steps())
        return True

    def synchronize(self) -> bool:
        """Returns whether the hosts differed."""
        self.follow_shards()
        if have_differed := self._native.average():
            self._broadcast(parameters=False)
        return have_differed

    def follow_shards(self) -> None:
        if self._is_sharded:
            self._native.follow(self._model.shards())

    def entry(self) -> Outer:
        """Only rank 0's is saved. So under sharding, a resumed round starts anew and without momentum."""
        anchors, momenta = ({}, {}) if self._is_sharded else self._native.state()
        return {"steps": self._native.steps(), "anchors": dict(anchors), "momenta": dict(momenta)}

    def resume(self, step: int, entry: Outer | None) -> None:
        self._begin(entry["steps"] if entry else step)
        if self._is_sharded:
            self._broadcast(parameters=True)  # each host may have read a rescue of its own
        elif entry:
            self._native.resume(entry["anchors"], entry["momenta"])

    def _begin(self, steps: int) -> None:
        vars(self).pop("_native", None)  # frees its copies of the weights first
        model, options, shards = self._model, self._options, self._model.shards()
        self._replica, self._is_sharded = model.replica, bool(shards)
        outer = (
            options.sync_every,
            options.sync_warmup,
            options.outer_lr,
            options.outer_momentum,
            options.outer_on_cpu,
        )
        within = model.twins_within(self._host).native
        self._native = torch.classes.cgx._OuterOptimizer(self._replica, within, outer, steps, shards)
        self._move()

    def _move(self) -> None:
        self._model.keep_within(self._host if self.has_begun else None)

    def _broadcast(self, *, parameters: bool) -> None:
        with purpose("the synchronisation of the hosts", "state"):
            self._model.share_state(parameters=parameters)
