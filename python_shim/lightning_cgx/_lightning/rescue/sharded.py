"""The rescue of a sharded fit, whose ranks must all stand at one mark when a fault comes."""

from collections.abc import Callable

import torch

from lightning_cgx._compression import log
from lightning_cgx._lightning.hints import Checkpoint, Trainer
from lightning_cgx._lightning.rescue import shard_files
from lightning_cgx._lightning.rescue.marks import Mark, Moment
from lightning_cgx._lightning.rescue.rescue import Rescue
from lightning_cgx._lightning.trainer.feed import Feed
from lightning_cgx._lightning.trainer.places import Places
from lightning_cgx._run import Run
from lightning_cgx._torch import fsdp
from lightning_cgx._torch.patches import Patches, lookup


class ShardedRescue(Rescue):
    """No rank gives up its latest mark, by a move of the optimizer or a new mark, until all can follow.

    If a fault comes between one rank's hearing that and another's, the earlier rescue may have to serve.
    """

    def __init__(self, trainer: Trainer, run: Run, feed: Feed, places: Places) -> None:
        super().__init__(trainer, run, feed, places)
        self._module, mesh = trainer.lightning_module, lookup(trainer, "strategy.device_mesh")
        self._file = shard_files.ShardFiles(str(run.options.rescue_dir), run.team, mesh)
        if mesh.size(0) == 1 and trainer.world_size > 1 and trainer.is_global_zero:
            log.warning(
                "cgx: there is one replica, so a rank that dies takes its shards along, and the next start "
                "can only go on from a rescue of rescue_every. An exception or SIGTERM saves the last step"
            )

    def choose(self, path: object, load: Callable[[], Checkpoint]) -> tuple[str, Checkpoint] | None:
        chosen = super().choose(path, load)
        return chosen and (chosen[0], shard_files.unpacked(chosen[1], self._module))

    def save_last(self) -> None:
        fsdp.reshard(self._module)
        super().save_last()

    def _mark(self, moment: Moment) -> None:
        if self._marks and self._marks.native.can_roll_back():
            self._run.step.meet_within_host("between steps")
        fsdp.reshard(self._module)
        super()._mark(moment)

    def _commit(self, run_hooks: Callable[..., None], *args: object) -> None:
        def run_and_agree() -> None:
            run_hooks(*args)
            fsdp.reshard(self._module)
            torch.ops.cgx._confirm_gpu_results("the optimizer's step")
            self._run.step.meet_within_host("before the optimizer's step")

        super()._commit(run_and_agree)

    def _dump(self, mark: Mark, are_all_here: bool) -> Checkpoint:
        """The strategy's own states would take collectives."""
        with Patches() as patches:
            strategy = self._trainer.strategy
            patches.wrap(strategy, "lightning_module_state_dict", lambda _: self._module.state_dict())
            patches.wrap(strategy, "optimizer_state", lambda _, optimizer: optimizer.state_dict())
            return super()._dump(mark, are_all_here)
