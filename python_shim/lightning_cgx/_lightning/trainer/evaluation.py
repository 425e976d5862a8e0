"""Has validation and test count each sample once, whatever their loaders pad."""

import warnings
from collections.abc import Callable

from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Trainer
from lightning_cgx._lightning.trainer.feed import allowing_no_batches
from lightning_cgx._run import Run
from lightning_cgx._torch import loaders


class Evaluation:
    _loop: private.EvaluationLoop  # the latest that has been set up

    def __init__(self, trainer: Trainer, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self._is_setting_up = self._may_lack_batches = False
        self._batches: dict[int | None, int] = {}  # so far, by loader

    def set_up(self, loop: private.EvaluationLoop, set_up: Callable[[], None]) -> None:
        """Lightning calls this before each of the loop's runs, and it does nothing if it has loaders."""
        earlier = private.evaluation_limits(loop)
        self._loop, self._batches, self._is_setting_up = loop, {}, True
        try:
            with allowing_no_batches(self._trainer):
                warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")
                set_up()
        finally:
            self._is_setting_up = False
        if (limits := private.evaluation_limits(loop)) is earlier:
            return
        is_sure = all(loaders.is_indexed(each) or loaders.is_predictable(each) for each in self._loaders())
        *_, self._may_lack_batches = self._run.step.start_loader(
            "when a loader is set up", sum(limits), is_sure
        )
        if self._may_lack_batches and not any(limits):
            limits[0] = 1  # Lightning would skip the loop on this rank, with its hooks' collectives

    def prepare(self, loader: loaders.Loader) -> loaders.Loader:
        if not self._is_setting_up:
            return loader
        if not self._run.options.exact_evaluation:
            return loaders.for_evaluation(loader)
        return loaders.Dealer(
            loader, self._run.team, self._trainer.distributed_sampler_kwargs
        ).without_padding()

    def begin(self) -> None:
        """DDP broadcasts the buffers in the first forward pass, which a rank without batches lacks."""
        for model in self._run.models if self._may_lack_batches else ():
            model.take_buffers_from(0)

    def begin_batch(self, loader: int | None) -> tuple[int | None, int]:
        """Returns 0 for a stand-in or else None, and the batch's number."""
        self._batches[loader] = number = self._batches.get(loader, -1) + 1
        used = self._loaders() if loader is None else [self._loaders()[loader]]
        return 0 if all(loaders.padding_in(each) == number for each in used) else None, number

    def _loaders(self) -> list[object]:
        return private.loaders_of(self._loop)
