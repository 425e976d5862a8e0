"""Makes all ranks of a Trainer act at the same step on what any one of them learns alone."""

import enum
import math
import os
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from lightning_cgx._lightning import private
from lightning_cgx._lightning.metrics import SyncedMetrics
from lightning_cgx._torch.parameters import has_sharded_state
from lightning_cgx._torch.patches import Patches, lookup


class Wish(enum.IntFlag):
    STOP = enum.auto()
    TERMINATE = enum.auto()
    REQUEUE = enum.auto()
    HAS_REQUEUED = enum.auto()
    VALIDATE = enum.auto()
    SHARE_METRICS = enum.auto()


class Voting:
    """Lasts for one run of a Trainer.

    Lightning's signal handlers act there and then, in the midst of a step, and each rank stops by its own
    flag. Here they only make a wish. The ranks vote wherever Lightning's loops are about to look at a flag.
    """

    def __init__(self, trainer: Any, group: dist.ProcessGroup, after_step: Callable[[], bool]) -> None:
        """`after_step` returns whether all hosts have been in touch."""
        self._trainer, self.group, self._after_step = trainer, group, after_step
        self.vote = torch.classes.cgx._Vote(group.boxed())
        self._process = os.getpid()  # a forked loader worker inherits the handlers
        self._granted = Wish(0)
        self._host_vote: Any = None  # during a batch for which hosts are apart
        self._has_ended_metrics = False
        self._requeue = lookup(trainer, private.ON_REQUEUE_SIGNAL)
        self.is_requeueing_alone = False
        self.patches = Patches()
        self.metrics = SyncedMetrics(trainer, self.vote, group, self.patches)
        wrappers: dict[str, Callable[..., Any]] = {
            private.ON_SIGTERM: self._on_sigterm,
            private.ON_REQUEUE_SIGNAL: self._on_requeue_signal,
            private.BEGIN_EPOCH: self._begin_epoch,
            private.END_BATCH: self._end_batch,
            private.VALIDATE: self._validate,
            private.END_EPOCH_OF_METRICS: self._end_metrics,
            private.END_EPOCH: self._end_epoch,
        }
        if private.broadcasts_sigterm(trainer):  # the vote does that
            wrappers[private.BROADCAST_SIGTERM] = lambda _broadcast: None
        for path, wrapper in wrappers.items():
            self.patches.wrap(trainer, path, wrapper)

    def decide(self, place: str, *, after_step: bool = False, wait: bool = True) -> Wish:
        self._leave_host()
        self.note_should_stop()
        granted = Wish(self.vote.decide(place, after_step, wait))
        self._trainer.should_stop = Wish.STOP in granted
        self._granted |= granted
        return granted

    def stay_within_host(self, vote: Any, group: dist.ProcessGroup) -> None:
        """For one batch. Wishes wait until the hosts are next in touch."""
        self._host_vote = vote
        self.metrics.move_to(vote, group)

    def _leave_host(self) -> bool:
        vote, self._host_vote = self._host_vote, None
        if vote is not None:
            vote.poll("after a batch", 0, True)  # evens out the posts
            self.metrics.move_to(self.vote, self.group)
        return vote is not None

    def note_should_stop(self) -> None:
        if self._trainer.should_stop:
            self.vote.wish(Wish.STOP)

    def _on_sigterm(self, _notify: Any, number: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            return
        if self._trainer.strategy.launcher is not None:
            self._trainer.strategy.launcher.kill(number)
        self.vote.wish(Wish.TERMINATE)
        if self._trainer.state.fn != "fit" or self._trainer.world_size == 1:
            private.set_received_sigterm(self._trainer)

    def _on_requeue_signal(self, _requeue: Any, _number: int, _frame: FrameType | None) -> None:
        trainer = self._trainer
        if os.getpid() != self._process:
            return
        # Evaluation changes no weight and may outlast Slurm's notice, so rank 0 does not wait for its end.
        is_sharded = trainer.strategy._is_sharded or any(map(has_sharded_state, trainer.optimizers))
        if trainer.training or is_sharded or not trainer.is_global_zero:
            self.vote.wish(Wish.REQUEUE)
            return
        self.vote.wish(Wish.HAS_REQUEUED)
        self.is_requeueing_alone = True
        try:
            self._requeue_job()
        finally:
            self.is_requeueing_alone = False

    def _requeue_job(self) -> None:
        self._requeue(self._trainer.strategy.cluster_environment.requeue_signal, None)

    def _begin_epoch(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        begin(fetcher)
        self.decide("before an epoch")
        self._act()

    def _end_batch(self, validate_if_due: Callable[[Any], None], fetcher: Any) -> None:
        trainer = self._trainer
        after_step = private.has_stepped(trainer)
        was_apart = self._leave_host()
        are_in_touch = self._after_step() if after_step else not was_apart
        interval, last_time = private.validation_clock(trainer)
        if interval is not None and time.monotonic() - last_time >= interval:
            self.vote.wish(Wish.VALIDATE)
        if are_in_touch:
            granted = self.decide("after a batch", after_step=after_step, wait=False)
        else:
            self.note_should_stop()
            granted, trainer.should_stop = Wish(0), False
        # Each rank has its own clock, so Lightning is shown one that gives the vote's answer.
        private.set_last_validation(trainer, -math.inf if Wish.VALIDATE in granted else math.inf)
        validate_if_due(fetcher)
        if math.isinf(private.validation_clock(trainer)[1]):
            private.set_last_validation(trainer, last_time)
        if not private.is_epoch_done(trainer):
            self._act(is_whole_step=after_step)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        if private.has_stepped(self._trainer):
            self._requeue_if_granted()
        self._has_ended_metrics = False
        outputs = validate()
        if not self._has_ended_metrics:  # Lightning skips the loop on a rank that has no batch for it
            self._end_metrics(lambda: None)
        self.decide("after validation")
        return outputs

    def _end_metrics(self, publish: Callable[[], None]) -> None:
        if self.metrics.lacks_ranks():
            self.vote.wish(Wish.SHARE_METRICS)
        granted = self.decide(f"after an epoch of {'training' if self._trainer.training else 'evaluation'}")
        self.metrics.end_epoch(shares=Wish.SHARE_METRICS in granted)
        self._has_ended_metrics = True
        publish()

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self._act()

    def _act(self, *, is_whole_step: bool = True) -> None:
        if is_whole_step:  # a checkpoint has no room for accumulated gradients
            self._requeue_if_granted()
        if Wish.TERMINATE in self._granted:
            private.set_received_sigterm(self._trainer)
            raise private.sigterm_exception(self._trainer)

    def _requeue_if_granted(self) -> None:
        is_due = self._granted & (Wish.REQUEUE | Wish.HAS_REQUEUED) == Wish.REQUEUE
        self._granted &= Wish.TERMINATE
        if is_due:
            self._requeue_job()
