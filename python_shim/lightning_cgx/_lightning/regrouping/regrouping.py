"""Takes a fit with min_ranks from one generation to the next, in the same processes.

A regrouping is a rescue that stays in memory. The ranks roll back to their latest mark, elect the next
generation, make its process group, and resume from the furthest state. A rank that returns sets up alone, and
then resumes with them.
"""

import gc
import math
import sys
import time
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_cgx._backend import files
from lightning_cgx._compression import log
from lightning_cgx._formats import ENTRY
from lightning_cgx._launch.generations import Admission, Generations, Greeting
from lightning_cgx._lightning import private
from lightning_cgx._lightning.regrouping import healing
from lightning_cgx._lightning.regrouping.healing import State
from lightning_cgx._lightning.rescue import loggers
from lightning_cgx._lightning.trainer.ending import Regroup
from lightning_cgx._lightning.trainer.run import TrainerRun
from lightning_cgx._run import Wish
from lightning_cgx._torch.patches import Patches, lookup

if TYPE_CHECKING:
    from lightning_cgx._lightning.trainer.strategy import ReplicatedTrainer


class Regrouping:
    def __init__(self, strategy: "ReplicatedTrainer", generations: Generations) -> None:
        self._strategy, self._launch = strategy, strategy._launch
        self._generations, self._quorum = generations, generations.native
        self._trainer = strategy._own_trainer
        self._is_forming = False
        self._cause, self._since = "", 0.0  # until the fit trains again
        if generations.is_late:
            self._keep_folders()

    def train(self, run_loops: Callable[[], object]) -> object:
        self._forward = self._trainer.lightning_module.forward
        if is_new := self._generations.is_late:
            self._await_seat()
        else:
            self._begin()
        while True:
            try:
                if is_new:
                    self._enter_generation()
                self._train_generation(run_loops)
                return None
            except (Exception, SystemExit) as exception:
                self._leave_generation(exception)
            is_new = True

    def log_metrics(self, log_metrics: Callable[..., None], *args: object, **kwargs: object) -> None:
        files.fence()
        log_metrics(*args, **kwargs)

    @property
    def _part(self) -> TrainerRun:
        return self._strategy._running()

    def _begin(self) -> None:
        trainer, options = self._trainer, self._part.run.options
        greeting: Greeting = {
            "loggers": loggers.versions_of(trainer.loggers),
            "model": self._digest_of_model(),
        }
        self._generations.begin(self._part.run.team, greeting)
        self._keep_folders()
        if options.global_batch_size and options.min_ranks and trainer.is_global_zero:
            now, most = (
                math.ceil(options.global_batch_size / n) for n in (trainer.world_size, options.min_ranks)
            )
            log.warning(
                "cgx: the fit goes on while %d of its %d ranks live. A rank's share of a batch may then grow "
                "from %d to %d samples, so leave memory for that",
                *(options.min_ranks, trainer.world_size, now, most),
            )

    def _await_seat(self) -> None:
        rank = self._trainer.global_rank
        if self._digest_of_model() != self._generations.greeting["model"]:
            raise ValueError(
                f"cgx: rank {rank} cannot return, as the fit at this MASTER_PORT trains another model. "
                "Start it with the same command, or give another job another port"
            )
        if self._part.run.options.global_batch_size and not self._trainer.reload_dataloaders_every_n_epochs:
            self._trainer.fit_loop.setup_data()
        while (admission := self._quorum.ask_for_seat(0.2)) == Admission.WAITING:
            if self._part.ending.has_got_sigterm:
                self._part.ending.terminate()
        if admission == Admission.OVER:
            log.warning("cgx: the fit has finished before rank %d could return", rank)
            sys.exit(0)
        self._since = time.monotonic()

    def _train_generation(self, run_loops: Callable[[], object]) -> None:
        run = self._part.run
        self._quorum.watch_door(run.step)
        run.team.native.expect_all_to_live(True)
        try:
            self._part.run_loops(run_loops)
        except Regroup:  # a rank that returns has nothing to copy, so this comes before it has a seat
            self._part.stop()
            self._part.hold()
            raise
        run.team.native.expect_all_to_live(False)
        run.step.poll("after the fit", [])  # its last checkpoint may be owed again
        self._quorum.finish()

    def _leave_generation(self, exception: BaseException) -> None:
        """Raises unless this process has a seat in the next."""
        part, ending = self._part, self._part.ending
        is_planned = isinstance(exception, Regroup) or ending.is_termination(exception)
        is_loss = isinstance(exception, Exception) and (self._is_forming or torch.ops.cgx._has_lost_a_rank())
        if not (is_planned or is_loss):
            raise exception
        part.stop()
        if not self._since:
            self._since = time.monotonic()
            self._cause = (
                "cgx: a rank has got SIGTERM" if ending.is_termination(exception) else str(exception)
            )
        if ending.has_got_sigterm:
            self._quorum.leave()
        is_seated, obstacle = self._generations.regroup(admits=isinstance(exception, Regroup))
        if is_seated:
            return
        if not obstacle:  # the others go on, and the files are theirs
            if part.rescue:
                part.rescue.give_up_file()
            self._take_part(is_first=False)
            self._generations.drop_groups()
        if ending.has_got_sigterm:
            ending.terminate()
        if not obstacle:
            self._quorum.confirm_seat()
        raise dist.DistBackendError(f"{self._cause}\nThe fit cannot go on: {obstacle}") from exception

    def _enter_generation(self) -> None:
        strategy, trainer, generations = self._strategy, self._trainer, self._generations
        self._is_forming = True
        place, generation = generations.make_group(strategy.root_device)
        self._is_forming = False
        torch.ops.cgx._keep_plain_calls_exact()
        strategy._compression._restart()
        run = strategy._make_run(generation)
        self._launch.sit(place)
        earlier = self._part.rescue
        if any(each for (each,) in run.step.poll("in a regrouping", [bool(earlier and earlier.has_mark)])):
            self._part.hold()
        state = earlier.held if earlier else State()
        state = state.healed(run.team, are_alike=run.options.sync_every == 1)
        if not state.mark:
            raise dist.DistBackendError(f"{self._cause}\nThe fit cannot go on: no rank has a whole step")

        healing.unwind(trainer, self._forward)
        self._take_part(is_first=place.global_rank == 0)
        checkpoint = state.checkpoint()
        checkpoint[ENTRY]["places"][run.team.seat] = state.place
        healing.set_up_as_source(trainer, checkpoint)
        part = strategy._begin_run(run, self._part)
        if part.ending.has_got_sigterm:
            run.step.wish(Wish.TERMINATE)
        part.go_on_from(state, checkpoint, self._wrap_model)
        gc.collect()  # the last generation's buckets
        part.before_first_batch = self._announce

    def _wrap_model(self) -> None:
        with Patches() as patches:  # the weights are alike already
            arguments = lookup(self._strategy, private.DDP_ARGUMENTS)
            patches.set(self._strategy, private.DDP_ARGUMENTS, arguments | {"init_sync": False})
            self._strategy.configure_ddp()
        for optimizer in self._trainer.optimizers:
            self._part.run.add_optimizer(optimizer)

    def _announce(self) -> None:
        trainer, part = self._trainer, self._part
        change = self._generations.settle(part.run.team)
        seconds, self._since = time.monotonic() - self._since, 0
        if not trainer.is_global_zero:
            return
        line = f"cgx: {change}. The fit goes on at step {trainer.global_step} on {trainer.world_size} of "
        line += f"{part.run.team.generation.launch_size} ranks, after {seconds:.1f} s"
        if change.startswith("lost") and not part.run.options.global_batch_size:
            line += ". The rest of a lost rank's shard is left out of this epoch, unless that rank returns"
        log.warning("\n" * bool(trainer.progress_bar_callback) + line)

    def _take_part(self, *, is_first: bool) -> None:
        """The first rank has the loggers and the progress bar."""
        trainer, strategy = self._trainer, self._strategy
        was_first, is_seated = not rank_zero_only.rank, strategy.global_rank > 0 or is_first  # type: ignore[attr-defined]
        for logger in trainer.loggers if was_first and not is_first and is_seated else ():
            logger.save()
        if bar := trainer.progress_bar_callback:
            private.close_bar(trainer, bar)
            bar.enable() if is_first else bar.disable()
        self._launch.keep_quiet(not is_seated)
        for logger in trainer.loggers if is_first and not was_first else ():
            loggers.keep_table(logger)

    def _keep_folders(self) -> None:
        for logger, version in zip(
            self._trainer.loggers, self._generations.greeting["loggers"], strict=False
        ):
            private.keep_version(logger, version, by_force=True)

    def _digest_of_model(self) -> int:
        module = self._trainer.lightning_module
        shapes = [(name, list(each.shape)) for name, each in module.named_parameters()]
        return zlib.crc32(repr((type(module).__qualname__, shapes)).encode())
