"""The part of the Trainer's CgxStrategy that makes one step of whatever batches the ranks have."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_cgx._apart import host_group
from lightning_cgx._lightning import private
from lightning_cgx._lightning.feeding import Feeding
from lightning_cgx._lightning.rescue import Rescue
from lightning_cgx._lightning.resuming import Resuming
from lightning_cgx._lightning.running import Running
from lightning_cgx._lightning.uneven import Uneven
from lightning_cgx._torch import ddp, stand_in
from lightning_cgx._weighing import Weighing


class _Run:
    def __init__(self, strategy: Any, trainer: Any) -> None:
        voting = strategy._voting
        self.feeding = Feeding(trainer, voting, strategy._global_batch_size, strategy._evaluates_exactly)
        self.weighing = self.world_weighing = Weighing(voting.vote, voting.group)
        self.host_weighing: Any = None  # under sync_every
        if strategy._trains_apart:
            host = host_group(strategy._group_timeout)
            self.host_weighing = Weighing(torch.classes.cgx._Vote(host.boxed()), host)
        self.clock = torch.classes.cgx._PaceClock(strategy.root_device) if strategy._balances else None
        self.share: int | None = None  # see Uneven._weight
        self.outputs: Any = None  # of the rank's last true batch, for the hooks of a stand-in
        self.has_weights = False
        self.has_lacked_batch = False  # some rank, in this epoch
        self.rescue: Rescue | None = None
        if trainer.state.fn == "fit":
            resuming = Resuming(trainer, voting.patches, self.feeding)
            if strategy._rescue_dir:
                self.rescue = Rescue(trainer, voting.patches, resuming, strategy._rescue_dir)


class Stepping(Uneven, Running):
    _run: Any = None

    def _begin_run(self, trainer: Any) -> None:
        super()._begin_run(trainer)
        patches = self._voting.patches
        self._run = _Run(self, trainer)
        patches.callback(delattr, self, "_run")
        patches.wrap(self.precision_plugin, "backward", self._backward)
        patches.wrap(trainer, private.BEGIN_BATCH_OF_METRICS, self._begin_batch)
        patches.wrap(trainer, private.END_EPOCH, self._end_epoch)
        patches.wrap(trainer, private.END_FIT, self._end_fit)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if self._balances and self._hooks():
            self._voting.patches.wrap(trainer, private.RUN_BATCH, self._time_batch)
            self._voting.patches.wrap(self._hooks()[0].model(), ddp.SYNC_BUFFERS, self._leave_untimed)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_run": None, "_voting": None}

    def process_dataloader(self, dataloader: Any) -> Any:
        dataloader = super().process_dataloader(dataloader)
        return self._run.feeding.prepare(dataloader) if self._run else dataloader

    def on_validation_start(self) -> None:
        super().on_validation_start()
        for hook in self._hooks() if self._run.feeding.may_evaluate_nothing else ():
            ddp.sync_buffers_now(hook.model())

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        run, model = self._run, self._hooks()[0].model()
        is_automatic = self.lightning_module.automatic_optimization
        if run.share == 0 and is_automatic and not stand_in.needs_replay(model):
            stand_in.skip_forward(model)
            outputs = run.outputs
        else:
            with stand_in.replaying(model) if run.share == 0 else contextlib.nullcontext():
                outputs = super().training_step(*args, **kwargs)
            if run.share != 0 and run.feeding.may_lack_batches:
                run.outputs = apply_to_collection(outputs, torch.Tensor, torch.Tensor.detach)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        has_no_graph = outputs is None or (isinstance(loss, torch.Tensor) and not loss.requires_grad)
        if not (is_automatic and has_no_graph):
            return outputs
        self._given_weight = 0
        loss = stand_in.empty_loss(model, loss)
        return {**outputs, "loss": loss} if isinstance(outputs, Mapping) else loss

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        step, run = super().optimizer_step, self._run
        watch = run.rescue.watching if run.rescue else lambda closure: closure
        return run.weighing.step(lambda checked: step(optimizer, watch(checked), *args, **kwargs), closure)

    def _end_fit(self, end: Callable[[], None]) -> None:
        self.synchronize()
        end()

    def _begin_batch(self, begin: Callable[..., None], *args: Any) -> None:
        run = self._run
        if not self.lightning_module.trainer.training:
            begin(*args)
            return
        run.weighing = run.host_weighing if self._is_apart() else run.world_weighing
        if run.weighing is run.host_weighing:
            self._voting.stay_within_host(run.weighing.vote, run.weighing.group)
        begin(*args)
        self._given_weight = None
        self._voting.metrics.share = run.share = run.feeding.share()

    def _backward(self, backward: Callable[..., None], loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        run, trainer = self._run, self.lightning_module.trainer
        is_automatic = self.lightning_module.automatic_optimization
        run.has_weights |= self._given_weight is not None
        weight = self._weight(run.share)
        if self._balances:
            ddp.after_own_backward(loss, lambda: run.clock.stop(run.share or 0))
        self._voting.note_should_stop()  # the weights' ballot carries it, so it needs no further step
        has_averaged = run.weighing.backward(
            lambda scaled: backward(scaled, *args, **kwargs),
            loss,
            self._hooks(),
            weight,
            is_uneven=is_automatic or run.has_weights or run.feeding.may_lack_batches,
            accumulation=trainer.accumulate_grad_batches if is_automatic else None,
            pace=run.clock.take_pace() if self._balances else 0,
        )
        if has_averaged and not run.weighing.is_whole and not run.has_lacked_batch:
            run.has_lacked_batch = True
            self._voting.metrics.adopt()
        if weight == 0:
            self._voting.metrics.follow_batch()
        if has_averaged and self._balances:
            run.feeding.balance(run.weighing.native.paces())

    def _end_epoch(self, end: Callable[[], None]) -> None:
        has_lacked_batch, self._run.has_lacked_batch = self._run.has_lacked_batch, False
        # A host that trains apart does not know what the others have lacked.
        if self._run.feeding.may_lack_batches if self._trains_apart else has_lacked_batch:
            self._voting.metrics.adopt()
        end()

    def _time_batch(self, run_batch: Callable[[Any], None], fetcher: Any) -> None:
        self._run.clock.start()
        run_batch(fetcher)

    def _leave_untimed(self, wait: Callable[[], None]) -> None:
        is_training = self.lightning_module.trainer.training
        self._run.clock.stop(0)
        wait()
        if is_training:
            self._run.clock.start()
