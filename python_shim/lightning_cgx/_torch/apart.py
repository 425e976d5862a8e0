"""Drives the C++ OuterOptimizer of one model, for sync_every."""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from lightning_cgx._backend.purpose import purpose
from lightning_cgx._options import Options
from lightning_cgx._team import Team
from lightning_cgx._torch import ddp

if TYPE_CHECKING:
    from lightning_cgx._torch.hook import DdpModel


class Apart:
    """All ranks must call all methods but `entry` alike."""

    def __init__(self, model: "DdpModel", team: Team, options: Options) -> None:
        self._model: DdpModel = weakref.proxy(model)
        self._team, self._options, self._world = team, options, model.averages_over()
        self._begin(0)

    @property
    def has_begun(self) -> bool:
        return self._native.is_apart()

    def end_step(self, work: float) -> bool:
        """Returns whether the hosts have been in touch."""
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
        if have_differed := self._native.average():
            self._broadcast(parameters=False)
        return have_differed

    def entry(self) -> dict[str, object]:
        anchors, momenta = self._native.state()
        return {"steps": self._native.steps(), "anchors": dict(anchors), "momenta": dict(momenta)}

    def resume(self, step: int, entry: dict[str, Any] | None) -> None:
        self._begin(entry["steps"] if entry else step)
        if entry:
            self._native.resume(entry["anchors"], entry["momenta"])

    def _begin(self, steps: int) -> None:
        vars(self).pop("_native", None)  # frees its copies of the weights first
        self._replica, options = self._model.replica, self._options
        outer = (
            options.sync_every,
            options.sync_warmup,
            options.outer_lr,
            options.outer_momentum,
            options.outer_on_cpu,
        )
        self._native = torch.classes.cgx._OuterOptimizer(self._replica, self._team.host.boxed(), outer, steps)
        self._move()

    def _move(self) -> None:
        self._model.move_to(self._team.host if self.has_begun else self._world)

    def _broadcast(self, *, parameters: bool) -> None:
        with purpose("the synchronisation of the hosts", "state"):
            ddp.broadcast_state(self._model.wrapper(), self._team.world, parameters=parameters)
