"""Notes what hooks may change in a fit, so that it can be put back."""

import contextlib
import copy
from collections.abc import Iterable, Iterator

import torch
from lightning_utilities.core.overrides import is_overridden
from torch import nn

from lightning_cgx._lightning.hints import Trainer
from lightning_cgx._torch.batches import is_plain
from lightning_cgx._torch.drift import local
from lightning_cgx._torch.parameters import Slot, slots_in


def modules_of_callbacks(trainer: Trainer) -> list[nn.Module]:
    """Such as an average of the weights."""
    found = (each for callback in trainer.callbacks for each in vars(callback).values())
    return [each for each in found if isinstance(each, nn.Module) and not hasattr(each, "training_step")]


def weights_of_callbacks(trainer: Trainer) -> list[torch.Tensor]:
    return [
        each for module in modules_of_callbacks(trainer) for each in (*module.parameters(), *module.buffers())
    ]


def state_of_data_module(trainer: Trainer) -> object:
    """Is None if a checkpoint could not hold it for each rank."""
    state = trainer.datamodule.state_dict() if trainer.datamodule is not None else None
    return copy.deepcopy(state) if state and is_plain(state) else None


class Snapshot:
    def __init__(
        self, trainer: Trainer, slots: Iterable[Slot], *, on_cpu: bool = False, is_deep: bool = False
    ) -> None:
        """Only if it `is_deep` does it outlast a step of the optimizers."""
        self._trainer = trainer
        copy_of = copy.deepcopy if is_deep else copy.copy
        self._tensors = [
            (table, name, each, local(each).to("cpu" if on_cpu else each.device, copy=True))
            for table, name in slots
            if (each := table[name]) is not None
        ]
        self._groups = [
            [(group, _numbers_in(group)) for group in each.param_groups] for each in trainer.optimizers
        ]
        self._moments = [
            {key: copy_of(state) for key, state in each.state.items()} if on_cpu or is_deep else None
            for each in trainer.optimizers
        ]
        self._schedulers = [
            (each.scheduler, copy_of(each.scheduler.state_dict())) for each in trainer.lr_scheduler_configs
        ]
        self._precision = trainer.precision_plugin.state_dict() if is_deep else None
        self.callbacks = {
            each.state_key: copy.deepcopy(state) for each in trainer.callbacks if (state := each.state_dict())
        }
        self.data_module = (
            copy.deepcopy(trainer.datamodule.state_dict()) if trainer.datamodule is not None else None
        )

    @torch.no_grad()
    def restore(self) -> None:
        """All but the states of the callbacks and the data module, whose loading may lose some of them."""
        for table, name, tensor, values in self._tensors:
            table[name] = tensor
            if local(tensor).shape == values.shape:
                local(tensor).copy_(values)
            else:
                tensor.data = values.to(tensor.device)
        for optimizer, groups, moments in zip(
            self._trainer.optimizers, self._groups, self._moments, strict=False
        ):
            optimizer.param_groups[:] = [group for group, _ in groups]
            for group, numbers in groups:
                group.update(numbers)
            if moments is not None:
                optimizer.state.clear()
                optimizer.state.update(moments)
        for scheduler, state in self._schedulers:
            scheduler.load_state_dict(state)
        if self._precision:
            self._trainer.precision_plugin.load_state_dict(self._precision)


def _numbers_in(group: dict[str, object]) -> dict[str, object]:
    return {name: each.clone() if isinstance(each, torch.Tensor) else each for name, each in group.items()}


@contextlib.contextmanager
def undoing_what_checkpoints_hold(trainer: Trainer) -> Iterator[None]:
    """For on_train_epoch_start, which has had its effect on those things already."""
    module, lightning_class = trainer.lightning_module, trainer.strategy._lightning_class
    callbacks = [
        each for each in trainer.callbacks if not isinstance(each, lightning_class("callbacks.ProgressBar"))
    ]
    callbacks = [
        each for each in callbacks if is_overridden("on_train_epoch_start", each, lightning_class("Callback"))
    ]
    if not (callbacks or is_overridden("on_train_epoch_start", module, lightning_class("LightningModule"))):
        yield
        return
    snapshot = Snapshot(
        trainer, slots_in(module, buffers=True) + slots_in(module, buffers=False), on_cpu=True
    )
    yield
    snapshot.restore()
    for callback in callbacks:
        if state := snapshot.callbacks.get(callback.state_key):
            callback.load_state_dict(state)
    if trainer.datamodule is not None and snapshot.data_module:
        trainer.datamodule.load_state_dict(snapshot.data_module)
