"""Follows a Fabric program through its forward passes, its backward passes and its optimizers' steps."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.optim import Optimizer

from lightning_cgx._lightning.fabric.loaders import Loaders
from lightning_cgx._run import Closure, Run
from lightning_cgx._torch import stand_in
from lightning_cgx._torch.hook import DdpModel
from lightning_cgx._torch.model import Model

_T = TypeVar("_T")


class FabricRun:
    def __init__(self, run: Run) -> None:
        self.run, self.loaders = run, Loaders(run)
        self._reached: list[Model] = []  # by the forward passes since the last backward pass
        self._has_gone_backward = True

    def on_forward(self, model: Model, arguments: object) -> None:
        """The first forward pass after a backward pass shows which batch is being trained on."""
        if self._has_gone_backward:
            self._reached, self._has_gone_backward = [], False
            self.loaders.begin_batch(arguments)
        elif model in self._reached:
            self.loaders.begin_batch(arguments, only_if_seen=True)
        if model not in self._reached:
            self._reached.append(model)

    def backward(self, backward: Callable[[torch.Tensor], object], loss: torch.Tensor) -> None:
        models = [each for each in self._reached if each.reference() is not None]
        wrappers = [each.wrapper() for each in models if isinstance(each, DdpModel)]
        if wrappers and not stand_in.reaches_parameters(loss):
            loss = self.run.loss_for(loss, wrappers)
        self.loaders.before_backward()
        self._has_gone_backward = True
        self.run.backward(backward, loss, models, None)
        for model in models:
            model.has_reduced = False

    def commit(self, step: Callable[[Closure | None], _T], closure: Closure | None) -> _T | None:
        run, self._has_gone_backward = self.run, True
        if any(each.has_reduced for each in self._reached) and (run.may_lack_batches or run.is_weighed()):
            raise RuntimeError(
                "The ranks' batches are uneven, and loss.backward() cannot weigh them. "
                "Call fabric.backward(loss)"
            )
        return run.commit(step, closure)

    def end_turn(self, optimizer: Optimizer) -> None:
        """After each step of an optimizer."""
        run = self.run
        run.native.end_step()
        self.loaders.after_step()
        for model in run.living_models():
            own = [each for each in run.compression._find_optimizers() if model.is_updated_by(each)]
            run.end_turn(model, optimizer, own)
