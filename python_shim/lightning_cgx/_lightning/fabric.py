"""Fabric's strategies: turn what a program does in its own loop into the events of a step."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import nn
from torch.optim import Optimizer

from lightning_cgx._backend.purpose import purpose, users_call
from lightning_cgx._lightning import checkpoints
from lightning_cgx._lightning.fabric_loader import Loaders
from lightning_cgx._lightning.private import strategies
from lightning_cgx._lightning.strategy import Strategy
from lightning_cgx._run import ENTRY, Run
from lightning_cgx._torch import stand_in, torchmetrics
from lightning_cgx._torch.hook import DdpModel
from lightning_cgx._torch.model import Model

_STEPS_BETWEEN_LOGS = 10


class FabricStrategy(Strategy, strategies.FabricBase):
    _loggers: Sequence[object] = ()
    _moves_batches = True

    def setup_environment(self) -> None:
        super().setup_environment()
        self._run = self._make_run()
        torchmetrics.sync_any_lengths_from_now_on()
        self._loaders = Loaders(self._run)
        self._reached: list[Model] = []  # by the forward passes since the last backward pass
        self._has_gone_backward = True
        self._stepped: dict[Model, set[int]] = {}  # the ids of its optimizers that have stepped in this step
        self._work = 0.0
        # Not an override, on seeing which Fabric would forbid loss.backward() even where nothing is weighed.
        self.backward = functools.wraps(super().backward)(functools.partial(self._backward))

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._running().add_optimizer(optimizer := super().setup_optimizer(optimizer))
        return optimizer

    def process_dataloader(self, dataloader: Any) -> Any:
        loader = super().process_dataloader(dataloader)
        return self._loaders.wrap(loader, self.distributed_sampler_kwargs, moves=self._moves_batches)

    def _backward(self, tensor: torch.Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        run, backward = self._running(), super().backward
        models = [each for each in self._reached if each.reference() is not None]
        wrappers = [each.wrapper() for each in models if isinstance(each, DdpModel)]
        if wrappers and not stand_in.reaches_parameters(tensor):
            tensor = run.loss_for(tensor, wrappers)
        self._loaders.before_backward()
        self._has_gone_backward, self._work = True, 0.0
        run.backward(lambda loss: backward(loss, module, *args, **kwargs), tensor, models, None)
        for model in models:
            model.has_reduced = False

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        run, step = self._running(), super().optimizer_step
        closure = kwargs.pop("closure", None)
        self._has_gone_backward = True
        if any(each.has_reduced for each in self._reached) and (run.may_lack_batches or run.is_weighed()):
            raise RuntimeError(
                "The ranks' batches are uneven, and loss.backward() cannot weigh them. "
                "Call fabric.backward(loss)"
            )
        result = run.commit(
            lambda checked: step(optimizer, **kwargs, **({"closure": checked} if checked else {})), closure
        )
        if self.is_global_zero:
            run.report(self._loggers, run.native.step(), _STEPS_BETWEEN_LOGS, False)
        run.native.end_step()
        self._loaders.after_step()
        for model in run.living_models():
            self._count_step(model, optimizer)
        return result

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if run := self._run:
            run.synchronize()
            modules = [each for each in state.values() if isinstance(each, nn.Module)]
            run.compare_replicas(f"in fabric.save at {users_call()[0]}", modules)
            state = {**state, ENTRY: run.entry(run.native.step())}
        with checkpoints.saving(self, path, self._way_to_save) as target:
            super().save_checkpoint(target, state, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        remainder = super().load_checkpoint(*args, **kwargs)
        entry = remainder.pop(ENTRY, None) if isinstance(remainder, dict) else None
        if self._run and (entry or self._options.sync_every > 1):  # whose anchors must follow the new weights
            self._run.resume(entry, self._run.native.step())
        return remainder

    def all_reduce(self, *args: Any, **kwargs: Any) -> Any:
        with _at_users_line():
            return super().all_reduce(*args, **kwargs)

    def all_gather(self, *args: Any, **kwargs: Any) -> Any:
        with _at_users_line():
            return super().all_gather(*args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        with _at_users_line():
            return super().broadcast(*args, **kwargs)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with _at_users_line():
            super().barrier(*args, **kwargs)

    def _running(self) -> Run:
        if self._run is None:
            raise RuntimeError("Call fabric.launch() first")
        return self._run

    def _latest_module(self) -> nn.Module:
        if not (models := self._running().living_models()):
            raise RuntimeError("There is no model. Call fabric.setup(model) first")
        return models[-1].module()

    def _on_forward(self, model: Model, arguments: object) -> None:
        """The first forward pass after a backward pass shows which batch is being trained on."""
        if self._has_gone_backward:
            self._reached, self._has_gone_backward = [], False
            self._loaders.begin_batch(arguments)
        elif model in self._reached:
            self._loaders.begin_batch(arguments, only_if_seen=True)
        if model not in self._reached:
            self._reached.append(model)

    def _count_step(self, model: Model, optimizer: Optimizer) -> None:
        """A model's step ends when all its optimizers have stepped, or one does so for the second time."""
        run = self._running()
        own = {id(each) for each in run.compression._find_optimizers() if model.is_updated_by(each)}
        stepped = self._stepped.pop(model, set())
        if id(optimizer) in stepped or (id(optimizer) in own and stepped | {id(optimizer)} >= own):
            self._work += run.step.take_work()
            run.end_step([model], self._work)
        elif stepped or id(optimizer) in own:
            self._stepped[model] = stepped | ({id(optimizer)} & own)


class ReplicatedFabric(FabricStrategy):
    def setup_module(self, module: nn.Module) -> Any:
        self._check_model(module)
        wrapper = super().setup_module(module)
        model = DdpModel(wrapper, self._compression)
        model.attach(self._on_forward)
        rank_zero_info(self._running().add(model))
        return wrapper


def _at_users_line() -> contextlib.AbstractContextManager[None]:
    """Fabric has no hook for exceptions, so its calls say beforehand where they come from."""
    return purpose("{1}() at {0}".format(*users_call()))
