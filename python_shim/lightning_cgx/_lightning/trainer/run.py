"""One run of a Trainer: wraps each seam of its loops once, and says in which order its parts act there."""

import contextlib
import functools
import math
import time
from collections.abc import Callable

from lightning_utilities.core.rank_zero import rank_zero_info

from lightning_cgx._compression import Activity, spending
from lightning_cgx._formats import Debt, Entry
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Checkpoint, Trainer
from lightning_cgx._lightning.regrouping.healing import State
from lightning_cgx._lightning.rescue.rescue import Rescue
from lightning_cgx._lightning.rescue.sharded import ShardedRescue
from lightning_cgx._lightning.trainer.ending import Ending, Regroup
from lightning_cgx._lightning.trainer.evaluation import Evaluation
from lightning_cgx._lightning.trainer.feed import Feed
from lightning_cgx._lightning.trainer.metrics import SyncedMetrics
from lightning_cgx._lightning.trainer.places import Places
from lightning_cgx._lightning.trainer.resume import Resume
from lightning_cgx._lightning.trainer.snapshot import weights_of_callbacks
from lightning_cgx._lightning.trainer.training import Training
from lightning_cgx._run import Moment, Run, Wish
from lightning_cgx._torch import loaders, stand_in, torchmetrics
from lightning_cgx._torch.patches import Patches, lookup


class TrainerRun:
    def __init__(self, trainer: Trainer, run: Run, earlier: "TrainerRun | None" = None) -> None:
        """With min_ranks there is one for each generation, and `earlier` is the one before."""
        self._trainer, self.run, self._patches = trainer, run, Patches()
        self._is_late = False
        self.before_first_batch: Callable[[], None] | None = None
        self._metrics = SyncedMetrics(trainer, run, self._patches)
        self._feed: Feed = Feed(trainer, run, earlier._feed if earlier else None)
        self._places = Places(trainer, run, self._feed, self._metrics)
        self._resume = Resume(trainer, run, self._feed, self._metrics, self._places)
        self.training = Training(trainer, run, self._metrics, self._places)
        self.evaluation = Evaluation(trainer, run)
        self.ending: Ending = (
            earlier.ending.follow(run, self.training) if earlier else Ending(trainer, run, self.training)
        )
        self.rescue: Rescue | None = Rescue(trainer, run, self._feed, self._places) if earlier else None
        if self.rescue and earlier and earlier.rescue:
            self.rescue.take_over(earlier.rescue)
        self._interval = private.validation_interval(trainer)
        self._stand_in = contextlib.ExitStack()
        self._meeting_hosts: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        run.extra_weights = functools.partial(weights_of_callbacks, trainer)
        self._patches.enter_context(torchmetrics.syncing_any_lengths())
        self._patches.enter_context(self._stand_in)
        seams: dict[str, Callable[..., object]] = {
            private.RESTORE_MODEL: self._restore,
            private.RESTORE_LOOPS: self._resume.restore_loops,
            private.SET_UP_LOADER: self._set_up_loader,
            private.START_EPOCH: self._resume.start_epoch,
            private.BEGIN_EPOCH: self._begin_epoch,
            private.BEGIN_BATCH: self._begin_batch,
            private.END_HOOKS_OF_BATCH: self._end_hooks_of_batch,
            private.END_BATCH: self._end_batch,
            private.VALIDATE: self._validate,
            private.END_HOOKS_OF_EPOCH: self._end_hooks_of_epoch,
            private.END_EPOCH: self._end_epoch,
            private.END_FIT: self._end_fit,
            private.ON_SIGTERM: self.ending.on_sigterm,
            private.ON_REQUEUE_SIGNAL: self.ending.on_requeue_signal,
        }
        if private.broadcasts_sigterm(trainer):  # a wish does that, so this is never called
            seams[private.BROADCAST_SIGTERM] = bool
        for path, wrapper in seams.items():
            self._patches.wrap(trainer, path, wrapper)
        for loop in private.evaluation_loops(trainer):
            self._patches.wrap(loop, "setup_data", functools.partial(self._set_up_evaluation, loop))
            self._patches.wrap(loop, private.END_LOADER, functools.partial(self._end_loader, loop))

    def begin(self, *, is_late: bool, regroups: bool) -> None:
        """Apart from the constructor, so that what has been wrapped is unwrapped if this fails."""
        trainer, self._is_late = self._trainer, is_late
        self._feed.regroups, self._feed.reshards = regroups, is_late
        is_fit = trainer.state.fn == "fit" and not private.is_trial(trainer)
        if (regroups or self.run.options.rescue_dir) and is_fit and not is_late:
            kind = ShardedRescue if trainer.strategy._is_sharded else Rescue
            self.rescue = kind(trainer, self.run, self._feed, self._places)
            self._begin_rescue(self.rescue)
            self.rescue.find()

    def go_on_from(self, state: State, checkpoint: Checkpoint, wrap_model: Callable[[], None]) -> None:
        """In a later generation, this takes the place of all that comes before the loops."""
        assert self.rescue
        self.rescue.held = state
        self._begin_rescue(self.rescue)
        self.rescue.go_on_from(checkpoint)
        self._resume.restore_in_place(checkpoint, wrap_model)

    def run_loops(self, run: Callable[[], object]) -> object:
        with self.rescue.armed() if self.rescue else contextlib.nullcontext():
            result = run()
            if self.rescue and self.rescue.goes_on:
                self._resume.end_rescued_fit()
        return result

    def stop(self) -> None:
        self._stand_in.close()
        self.ending.is_alone = True

    def hold(self) -> None:
        """Has the rescue copy the fit. All ranks must call, as the program's hooks may make collectives."""
        if not (self.rescue and self.rescue.hold()):
            lookup(self._trainer, private.DUMP_CHECKPOINT)(False)

    def fail(self, exception: BaseException) -> None:
        self._stand_in.close()
        if self.ending.fail(exception) and self.rescue:
            self.rescue.save_last()

    def close(self) -> None:
        self._metrics.close()
        self._patches.close()

    def prepare_loader(self, loader: loaders.Loader) -> loaders.Loader:
        if self._feed.reshards and (self._feed.global_batch_size or not self._feed.is_setting_up):
            loader = loaders.resharded(loader, self._trainer.distributed_sampler_kwargs)
        return self._feed.prepare(loader) if self._feed.is_setting_up else self.evaluation.prepare(loader)

    def begin_training(self) -> None:
        if not self.run.models:
            raise RuntimeError(
                "The model did not get CgxStrategy's hook, so its gradients would not be compressed. "
                "CgxStrategy.configure_ddp() must be what wraps it in DistributedDataParallel: an override "
                "has to call super(). If you have none, upgrade lightning-cgx or use Lightning 2.6"
            )
        if self.rescue:
            self.rescue.begin_training()
        self._resume.begin_training()
        self._boundary("before training")

    def end_training(self) -> Entry | None:
        """Returns the entry of a checkpoint that is saved afterwards."""
        self.run.compare_replicas("at the end of the fit")
        if report := self.run.models[0].replica.report():
            rank_zero_info(report)
        return self._places.entry(are_all_here=True)

    def entry_for(self, checkpoint: Checkpoint) -> Entry | None:
        if self._trainer.state.fn != "fit":
            return None
        if are_all_here := self.ending.are_all_here():
            self.run.compare_replicas("in save_checkpoint")
        if "optimizer_states" not in checkpoint:
            return None
        return self._places.entry(are_all_here=are_all_here)

    def synchronize(self) -> None:
        with self._meeting_hosts():
            self.run.synchronize()

    def _restore(self, restore: Callable[..., None], path: object, *weights_only: bool | None) -> None:
        """Lightning passes `weights_only` from 2.6 on."""
        path = None if self._is_late else path
        self._resume.restore_model(restore, path, weights_only, self.rescue.choose if self.rescue else None)

    def _begin_rescue(self, rescue: Rescue) -> None:
        rescue.begin(self._patches)
        if self.run.options.sync_every > 1:
            self._meeting_hosts = rescue.meeting_hosts

    def _set_up_loader(self, set_up: Callable[[], None]) -> None:
        with self._resume.as_when_loaded():
            self._feed.set_up(set_up)

    def _begin_epoch(self, begin: Callable[[object], None], fetcher: object) -> None:
        with spending(self.run.native, Activity.DATA):
            begin(fetcher)
            debt = self._resume.begin_epoch()
        self._boundary("before an epoch")
        if self.rescue:
            self.rescue.begin_epoch()
        if self.before_first_batch:
            self.before_first_batch()
            self.before_first_batch = None
        for pay in self._payments(fetcher)[debt]:
            pay()
        self._between_steps(has_stepped=True)

    def _payments(self, fetcher: object) -> dict[Debt, list[Callable[[], object]]]:
        """What the unbroken fit did between a checkpoint and its next batch."""
        end_batch = functools.partial(lookup(self._trainer, private.END_BATCH), fetcher)
        hooks = self._resume.repeat_hooks_of_batch
        return {
            Debt.NOTHING: [],
            Debt.HOOKS_OF_BATCH: [functools.partial(hooks, with_callbacks=True), end_batch],
            Debt.MODULES_HOOK_OF_BATCH: [functools.partial(hooks, with_callbacks=False), end_batch],
            Debt.END_OF_BATCH: [end_batch],
            Debt.VALIDATION: [self._validate_now, self._resume.end_validated_batch],
            Debt.END_OF_VALIDATION: [self._resume.end_validated_batch],
        }

    def _begin_batch(self, begin: Callable[..., None], batch: object, loader: int | None = None) -> None:
        run, trainer = self.run, self._trainer
        if trainer.training:
            run.native.turn_to(Activity.COMPUTE)
            run.native.follow_step(trainer.global_step)
            run.begin_batch(self._feed.share, self._feed.dealt)
            self._metrics.begin_batch(0, trainer.fit_loop.batch_idx)
        else:
            run.share, number = self.evaluation.begin_batch(loader)
            self._metrics.begin_batch(loader or 0, number)
        if run.share == 0:
            self._stand_in.enter_context(torchmetrics.unchanged(trainer.lightning_module))
            self._stand_in.enter_context(stand_in.without_statistics(trainer.lightning_module))
        begin(batch, loader)

    def _end_hooks_of_batch(self, publish: Callable[[], None]) -> None:
        if self.run.share == 0:
            self._stand_in.close()
        self.run.share = None
        publish()

    def _end_batch(self, validate_if_due: Callable[[object], None], fetcher: object) -> None:
        run, trainer = self.run, self._trainer
        has_stepped, are_in_touch = private.has_stepped(trainer), not run.is_apart
        if run.is_apart:
            run.set_apart(False)
        if has_stepped:
            with self._meeting_hosts():
                are_in_touch = run.end_step()
        if (
            self._interval is not None
            and time.monotonic() - private.last_validation(trainer) >= self._interval
        ):
            run.step.wish(Wish.VALIDATE)
        if trainer.should_stop:
            run.step.wish(Wish.STOP)
        granted = run.step.end_batch(has_stepped, are_in_touch)
        trainer.should_stop = bool(granted & Wish.STOP.value)
        if self._interval is None:
            validate_if_due(fetcher)
        else:
            self._validate_by_clock(
                functools.partial(validate_if_due, fetcher), is_due=bool(granted & Wish.VALIDATE)
            )
        run.step.forget_weight()
        if not private.is_epoch_done(trainer):
            self._between_steps(has_stepped=has_stepped)

    def _validate_by_clock(self, validate_if_due: Callable[[], None], *, is_due: bool) -> None:
        """Each rank has its own clock, so Lightning is shown one that gives the answer of all."""
        last_time = private.last_validation(self._trainer)
        private.set_last_validation(self._trainer, -math.inf if is_due else math.inf)
        validate_if_due()
        if math.isinf(private.last_validation(self._trainer)):
            private.set_last_validation(self._trainer, last_time)

    def _between_steps(self, *, has_stepped: bool) -> None:
        if has_stepped:
            self._places.begin_step()
            if self.rescue:
                self.rescue.begin_step()
        if actions := self.run.step.take_actions(Moment.AFTER_BATCH, has_stepped):
            self._act(actions)

    def _validate(self, validate: Callable[[], object]) -> object:
        self.synchronize()  # this counts as a part of the step
        if self._trainer.sanity_checking:
            return self._evaluate(validate)
        has_stepped = private.has_stepped(self._trainer)
        with self._places.validating():
            if self._places.are_shared:
                self._boundary("before validation")
            if self.rescue and has_stepped:
                self.rescue.begin_validation()
            self._act(self.run.step.take_actions(Moment.BEFORE_VALIDATION, has_stepped))
            with self.ending.validating(ends_at_once=self.rescue is not None):
                return self._evaluate(validate)

    def _validate_now(self) -> None:
        self._trainer.validating = True
        with Patches() as patches:
            patches.set(self._trainer, private.IS_FIRST_BATCH, None)
            lookup(self._trainer, private.VALIDATE)()
        self._trainer.training = True

    def _evaluate(self, validate: Callable[[], object]) -> object:
        with spending(self.run.native, Activity.EVALUATION):
            outputs = validate()
            self._boundary("after validation")
        return outputs

    def _set_up_evaluation(self, loop: private.EvaluationLoop, set_up: Callable[[], None]) -> None:
        self._metrics.begin_evaluation()
        self.evaluation.set_up(loop, set_up)

    def _end_loader(self, loop: private.EvaluationLoop, end: Callable[[], None]) -> None:
        if loop.num_dataloaders == 1:  # of several, a rank without batches skips some
            self._share_metrics("after the batches of evaluation")
        end()

    def _end_hooks_of_epoch(self, publish: Callable[[], None]) -> None:
        self._trainer.callback_metrics  # noqa: B018 - another rank may be waiting for these
        self._share_metrics(f"after an epoch of {'training' if self._trainer.training else 'evaluation'}")
        self._places.has_validated = not self._trainer.training
        publish()

    def _end_epoch(self, end: Callable[[], None]) -> None:
        self._stand_in.close()  # a hook may have ended the epoch amid a batch
        self.run.share = None
        self.run.set_apart(False)
        if self._feed.end_early():
            self._validate_now()
        self._share_metrics("after the batches of an epoch")
        if self.rescue:
            self.rescue.end_batches()
        end()
        if self.rescue:
            self.rescue.end_epoch()
        self._act(self.run.step.take_actions(Moment.AFTER_EPOCH, True))

    def _end_fit(self, end: Callable[[], None]) -> None:
        self.synchronize()
        end()

    def _share_metrics(self, place: str) -> None:
        self._metrics.note_those_of_epoch()
        self._boundary(place)
        if self.run.step.take_metrics_differ():
            self._metrics.align(of_epoch=True)

    def _boundary(self, place: str) -> None:
        """The ranks wait for each other here, so that every wish is granted."""
        step, trainer = self.run.step, self._trainer
        if trainer.should_stop:
            step.wish(Wish.STOP)
        self._places.share()
        trainer.should_stop = bool(step.boundary(place) & Wish.STOP)
        if not self.rescue:  # which keeps those of its marks
            step.keep_places()

    def _act(self, actions: int) -> None:
        if actions & Wish.RESCUE and self.rescue:
            self.rescue.save_in_background()
        if actions & Wish.REQUEUE:
            self.ending.requeue()
        if actions & Wish.TERMINATE and self.rescue:
            self.synchronize()  # so that what every host has learnt is kept
        if actions & Wish.TERMINATE:
            self.ending.terminate()
        if actions & Wish.REGROUP:
            raise Regroup
