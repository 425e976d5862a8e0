"""Fabric's strategies: their public hooks, each of which hands over to the run."""

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_cgx._backend.purpose import purpose, users_call
from lightning_cgx._formats import ENTRY
from lightning_cgx._lightning.fabric.run import FabricRun
from lightning_cgx._lightning.hints import Checkpoint
from lightning_cgx._lightning.strategy import Strategy
from lightning_cgx._torch import torchmetrics
from lightning_cgx._torch.hook import DdpModel
from lightning_cgx._torch.loaders import Loader

if TYPE_CHECKING:  # the class of the flavour follows ours in the list of bases
    from lightning.fabric.strategies import DDPStrategy as _Ddp
    from lightning.fabric.strategies import ParallelStrategy as _Parallel
else:
    _Parallel = _Ddp = object

_T = TypeVar("_T")

_STEPS_BETWEEN_LOGS = 10


class FabricStrategy(Strategy, _Parallel):
    _is_fabrics, _of_run = True, ("_run", "_loop", "backward")
    _loop: FabricRun | None = None

    def setup_environment(self) -> None:
        super().setup_environment()
        self._run = self._make_run()
        self._loop = FabricRun(self._run)
        torchmetrics.sync_any_lengths_from_now_on()
        # Not an override, on seeing which Fabric would forbid loss.backward() even where nothing is weighed.
        self.backward = functools.wraps(super().backward)(functools.partial(self._backward))  # type: ignore[method-assign]

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._running().run.add_optimizer(optimizer := super().setup_optimizer(optimizer))
        return optimizer

    def process_dataloader(self, dataloader: Loader) -> Loader:
        loader, loaders = super().process_dataloader(dataloader), self._running().loaders
        return cast(Loader, loaders.wrap(loader, self.distributed_sampler_kwargs, moves=self._moves_batches))

    def _backward(
        self, tensor: torch.Tensor, module: nn.Module | None, *args: object, **kwargs: object
    ) -> None:
        backward = super().backward
        self._running().backward(lambda loss: backward(loss, module, *args, **kwargs), tensor)

    def optimizer_step(self, optimizer: Optimizer, **kwargs: Any) -> object:  # type: ignore[override]
        closure = kwargs.pop("closure", None)
        loop, step = self._running(), functools.partial(super().optimizer_step, optimizer, **kwargs)
        result = loop.commit(lambda checked: step(closure=checked) if checked else step(), closure)
        if self.is_global_zero:
            loop.run.report(self._loggers, loop.run.native.step(), _STEPS_BETWEEN_LOGS)
        loop.end_turn(optimizer)
        return result

    def save_checkpoint(self, path: str | Path, state: Checkpoint, *args: Any, **kwargs: Any) -> None:
        if run := self._run:
            run.synchronize()
            modules = [each for each in state.values() if isinstance(each, nn.Module)]
            run.compare_replicas(f"in fabric.save at {users_call()[0]}", modules)
            state = {**state, ENTRY: run.entry(run.native.step())}
        with self._saving(path) as target:
            super().save_checkpoint(target, state, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Checkpoint:
        remainder = super().load_checkpoint(*args, **kwargs)
        entry = remainder.pop(ENTRY, None) if isinstance(remainder, dict) else None
        if self._run and (entry or self._options.sync_every > 1):  # whose anchors must follow the new weights
            self._run.resume(entry, self._run.native.step())
        return remainder

    def all_reduce(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with _at_users_line():
            return super().all_reduce(*args, **kwargs)  # type: ignore[safe-super]

    def all_gather(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with _at_users_line():
            return super().all_gather(*args, **kwargs)

    def broadcast(self, obj: _T, src: int = 0) -> _T:
        with _at_users_line():
            return super().broadcast(obj, src)

    def barrier(self, name: str | None = None) -> None:
        with _at_users_line():
            super().barrier(name)

    def _running(self) -> FabricRun:
        if self._loop is None:
            raise RuntimeError("Call fabric.launch() first")
        return self._loop

    def _latest_module(self) -> nn.Module:
        if not (models := self._running().run.living_models()):
            raise RuntimeError("There is no model. Call fabric.setup(model) first")
        return models[-1].module()


class ReplicatedFabric(FabricStrategy, _Ddp):
    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        self._check_model(module)
        wrapper, loop = super().setup_module(module), self._running()
        model = DdpModel(wrapper, self._compression, loop.run.team)
        model.attach(loop.on_forward)
        rank_zero_info(loop.run.add(model))
        return wrapper


def _at_users_line() -> contextlib.AbstractContextManager[None]:
    """Fabric has no hook for exceptions, so its calls say beforehand where they come from."""
    return purpose("{1}() at {0}".format(*users_call()))
