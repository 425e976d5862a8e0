"""Takes a Trainer's batch through its forward and backward passes, whether it is a true one or a stand-in."""

from collections.abc import Callable, Mapping

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from lightning_utilities.core.overrides import is_overridden
from torch import nn

from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Trainer
from lightning_cgx._lightning.trainer.metrics import SyncedMetrics
from lightning_cgx._lightning.trainer.places import Places
from lightning_cgx._run import Run, Wish
from lightning_cgx._torch import ddp, stand_in
from lightning_cgx._torch.hook import DdpModel
from lightning_cgx._torch.patches import Patches, lookup

_NEEDS_A_LOSS = (
    "training_step cannot return None when the model is sharded: the other ranks need this rank's shards in "
    "both passes, and only the loss leads the backward pass through them. To skip a batch, return its loss "
    "all the same, even a NaN, and call strategy.set_batch_weight(0), with 1 for every other batch"
)


class Training:
    def __init__(self, trainer: Trainer, run: Run, metrics: SyncedMetrics, places: Places) -> None:
        self._trainer, self.run, self._metrics, self._places = trainer, run, metrics, places
        self._module = trainer.lightning_module
        # A model's own backward() may make gradients from any loss.
        self._trusts_loss = is_overridden(
            "backward", self._module, trainer.strategy._lightning_class("LightningModule")
        )
        self._outputs: object = None  # of its last step, for the hooks of a stand-in
        self.has_left_out_step = self.needs_preparing = False

    def step(
        self, step: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        run, model = self.run, self.run.models[0]
        self.needs_preparing = isinstance(model, DdpModel) and (
            bool(model.frozen) or not self._module.automatic_optimization
        )
        self.has_left_out_step = (
            run.share == 0 and isinstance(model, DdpModel) and not self._must_replay(model)
        )
        if self.has_left_out_step and isinstance(model, DdpModel):
            stand_in.skip_forward(model.wrapper())
            outputs = self._outputs
        elif run.may_lack_batches:
            with Patches() as patches:
                patches.wrap(self._module, "training_step", self._observe)
                outputs = step(*args, **kwargs)
            self._outputs = apply_to_collection(outputs, torch.Tensor, torch.Tensor.detach)
        else:
            outputs = step(*args, **kwargs)
        self._places.outputs = outputs if self._places.needs_outputs else None
        if not self._module.automatic_optimization:
            return outputs
        if not isinstance(model, DdpModel):
            if outputs is None and self._trainer.world_size > 1:
                raise RuntimeError(_NEEDS_A_LOSS)
            return outputs
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        judged = loss if isinstance(loss, torch.Tensor) and not self._trusts_loss else None
        if outputs is not None and (judged is None or stand_in.reaches_parameters(judged)):
            return outputs
        loss = run.loss_for(judged, [model.wrapper()])
        return {**outputs, "loss": loss} if isinstance(outputs, Mapping) else loss

    def prepare_backward(self, loss: torch.Tensor) -> torch.Tensor:
        if isinstance(model := self.run.models[0], DdpModel):
            is_automatic = self._module.automatic_optimization
            model.follow_unfreezing(loss if is_automatic else None)
            if not (is_automatic or self._trusts_loss or stand_in.reaches_parameters(loss)):
                return self.run.loss_for(loss, [model.wrapper()])
        return loss

    def backward(self, backward: Callable[[torch.Tensor], object], loss: torch.Tensor) -> None:
        run, trainer = self.run, self._trainer
        if trainer.should_stop:  # the step's record carries it, so it needs no further step
            run.step.wish(Wish.STOP)
        if self._places.are_shared:
            self._places.share(is_stepping=True)
        divisor = trainer.accumulate_grad_batches if self._module.automatic_optimization else None
        if run.backward(backward, loss, run.models, divisor) and run.step.take_metrics_differ():
            self._metrics.align(of_epoch=False)
        if run.team.is_first:
            step = lookup(trainer, private.LOGGER_STEP)
            run.report(trainer.loggers, step, trainer.log_every_n_steps, bool(trainer.should_stop))

    def _must_replay(self, model: DdpModel) -> bool:
        """Whether only the program's own step keeps a stand-in's rank in step with the others.

        A step may also update frozen parameters, as those of a teacher.
        """
        if (
            self._places.makes_collectives is not False
            or model.frozen
            or not self._module.automatic_optimization
        ):
            return True
        is_synced = any(isinstance(each, nn.SyncBatchNorm) for each in self._module.modules())
        return is_synced or ddp.follows_the_graph(model.wrapper())

    def _observe(self, step: Callable[..., object], *args: object, **kwargs: object) -> object:
        before = ddp.calls_so_far()
        outputs = step(*args, **kwargs)
        self._places.makes_collectives = self._places.makes_collectives or ddp.calls_so_far() != before
        return outputs
