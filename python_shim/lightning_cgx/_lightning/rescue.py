"""Saves the last whole step of a fit that is ending badly, and has the next start go on from it."""

import copy
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info

from lightning_cgx._lightning import private
from lightning_cgx._lightning.resuming import Resuming
from lightning_cgx._rescue_file import RescueFile
from lightning_cgx._torch.parameters import has_sharded_state
from lightning_cgx._torch.patches import Patches

_ENTRY = "lightning_cgx_rescue"

_log = logging.getLogger("lightning_cgx")


class Rescue:
    """Lasts for one fit.

    Until its optimizer moves, a step has changed only counters and buffers, and those are noted when it
    begins. Once its schedulers have moved too, the step is whole. Nothing is saved in between.
    """

    def __init__(self, trainer: Any, patches: Patches, resuming: Resuming, directory: str) -> None:
        self._trainer, self._patches, self._resuming = trainer, patches, resuming
        self._strategy, self._loop = trainer.strategy, trainer.fit_loop.epoch_loop
        self._file = RescueFile(directory, trainer.global_rank)
        self._entry: dict[str, Any] | None = None  # of the rescue that this fit goes on from
        self._traits: dict[str, dict[str, str]] = {}
        self._is_armed = False  # not in the trial runs of Lightning's Tuner
        self._is_validating = False
        self._before: dict[str, Any] = {}  # the parts of a checkpoint that this step changes early
        self._logger_step = self._open_schedulers = 0
        self._moves = 0  # of an optimizer, since `_before`
        self._is_watching_workers = False
        self._is_saving = False
        patches.wrap(trainer, private.RESTORE_MODEL, self._restore)
        patches.wrap(trainer, private.RESTORE_TRAINING, self._restore_training)
        patches.wrap(trainer, private.RUN_STAGE, self._run)
        patches.wrap(trainer, private.RUN_BATCH, self._run_batch)
        patches.wrap(trainer, private.VALIDATE, self._validate)
        patches.wrap(trainer, private.ON_SIGTERM, self._on_sigterm)
        patches.wrap(trainer, private.BEFORE_OPTIMIZER_MOVES, self._before_optimizer_moves)
        patches.wrap(self._strategy, "on_train_start", self._start_training)

    def watching(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """An optimizer moves once its closure has returned."""

        def watched() -> Any:
            loss = closure()
            # A GPU would go on with gradients that a fault has left unfinished.
            torch.ops.cgx._confirm_gpu_results("the optimizer's step")
            self._moves += 1
            return loss

        return watched

    def _before_optimizer_moves(self, run_hooks: Callable[..., None], *args: Any) -> None:
        self._moves -= 1
        run_hooks(*args)
        torch.ops.cgx._confirm_gpu_results("the optimizer's step")
        self._moves += 1

    def _restore(self, restore: Callable[..., None], path: Any, *weights_only: bool | None) -> None:
        """Lightning passes `weights_only` from 2.6 on."""
        module = self._trainer.lightning_module
        rescue = self._file.read_newest()
        if rescue is not None:
            self._entry = rescue.get(_ENTRY, {})
        shapes = {name: str(list(each.shape)) for name, each in module.named_parameters() if _is_made(each)}
        script = os.path.basename(getattr(sys.modules["__main__"], "__file__", ""))
        self._compare("model", {"the script": script, "the model": type(module).__qualname__, **shapes})
        if rescue is not None and path:
            given = self._strategy.load_checkpoint(path, *weights_only)
            if given.get("global_step", 0) > rescue["global_step"]:
                rescue = self._entry = None
        if rescue is None or self._entry is None:
            restore(path, *weights_only)
            return
        rank_zero_info(
            f"cgx: going on from the rescue {self._file.path}, at step {rescue['global_step']} in epoch "
            f"{rescue['epoch']}, on {self._trainer.world_size} ranks where there were {self._entry['ranks']}"
        )
        self._resuming.saved_length = self._entry["batches"]
        with Patches() as patches:
            patches.wrap(self._strategy, "load_checkpoint", lambda *_, **__: rescue)
            restore(str(self._file.path), *weights_only)

    def _restore_training(self, restore: Callable[[], None]) -> None:
        trainer, size = self._trainer, self._strategy._global_batch_size
        if any(map(has_sharded_state, trainer.optimizers)):
            raise ValueError(
                "rescue_dir cannot be used with ZeroRedundancyOptimizer, as a lost rank takes its part of "
                "the optimizer's state along. Remove one of them"
            )
        if self._traits.keys() == {"model"}:
            run = {
                "the optimizer": ", ".join(type(each).__name__ for each in trainer.optimizers),
                "the seed": os.environ.get("PL_GLOBAL_SEED", ""),
                "global_batch_size": str(size or ""),
                "accumulate_grad_batches": str(trainer.accumulate_grad_batches) if size else "",
            }
            self._compare("run", run)
            found = trainer.lightning_module.hparams_initial.items()
            settings = {str(name): str(value) for name, value in found if isinstance(value, int | float)}
            rates = [str(each.defaults.get("lr")) for each in trainer.optimizers]
            self._compare("settings", {**settings, "the learning rate": ", ".join(rates)}, same_ranks=True)
        restore()

    def _start_training(self, start: Callable[[], None]) -> None:
        start()
        if self._is_armed:
            loaders = private.combined_loader(self._trainer.fit_loop).flattened
            datasets = [getattr(each, "dataset", each) for each in loaders]
            sizes = ", ".join(str(len(each)) for each in datasets if hasattr(each, "__len__"))
            # A program that reloads its data may change it from epoch to epoch.
            traits = {"the dataset's size": "" if self._trainer.reload_dataloaders_every_n_epochs else sizes}
            self._compare("data", traits, same_ranks=not self._strategy._global_batch_size)

    def _compare(self, part: str, traits: dict[str, str], *, same_ranks: bool = False) -> None:
        """Notes traits of this run, and refuses a rescue with others. Some may follow the number of ranks."""
        self._traits[part] = traits = self._strategy.broadcast(traits)
        entry = self._entry
        if entry is not None and not (same_ranks and entry["ranks"] != self._trainer.world_size):
            saved = entry.get("traits", {}).get(part, {})
            torch.ops.cgx._check_rescue(str(self._file.path), entry.get("version", 0), saved, traits)

    def _run(self, run: Callable[[], Any]) -> Any:
        self._is_armed = True
        try:
            result = run()
        except KeyboardInterrupt:
            raise
        except BaseException as exception:
            if self._strategy._fail(exception):
                self._save_last()
            raise
        self._strategy.barrier("the end of the fit")
        self._file.remove()
        return result

    def _run_batch(self, run_batch: Callable[[Any], None], fetcher: Any) -> None:
        if self._is_armed and (private.has_stepped(self._trainer) or not self._before):
            self._before, self._moves = self._note(), 0
            self._logger_step = private.logger_step(self._trainer)
            self._open_schedulers = self._count_open_schedulers()
            self._watch_workers()
        run_batch(fetcher)

    def _note(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        before = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "fit_loop": trainer.fit_loop.state_dict(),
            "tensors": {name: each.clone() for name, each in module.named_buffers() if _is_made(each)},
        }
        # Here collectives come between the moves of one batch, so a fault may well come there too.
        if not module.automatic_optimization or isinstance(trainer.optimizers[0], torch.optim.LBFGS):
            parts = {
                "tensors": module.state_dict(),
                "optimizer_states": [each.state_dict() for each in trainer.optimizers],
                "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
                type(trainer.precision_plugin).__qualname__: trainer.precision_plugin.state_dict(),
            }
            before |= copy.deepcopy(parts)
        return before

    def _validate(self, validate: Callable[[], Any]) -> Any:
        """Callbacks may swap the weights while they validate, as for an average, so this saves first."""
        if checkpoint := self._last_whole_step():
            self._file.write(checkpoint)
        del checkpoint
        self._is_validating = True
        outputs = validate()
        torch.ops.cgx._confirm_gpu_results("validation")
        self._is_validating = False
        return outputs

    def _on_sigterm(self, notify: Callable[..., None], *args: Any) -> None:
        notify(*args)
        if self._is_validating:  # it may outlast the launcher's grace
            private.set_received_sigterm(self._trainer)

    def _watch_workers(self) -> None:
        """torch raises from a signal handler when a loader's worker is killed, as SIGTERM to a job does."""
        handler = signal.getsignal(signal.SIGCHLD)
        if self._is_watching_workers or not callable(handler):
            return
        if threading.current_thread() is threading.main_thread():
            self._is_watching_workers = True
            # The loader's next fetch finds the loss too.
            signal.signal(signal.SIGCHLD, lambda *args: self._moves or self._is_saving or handler(*args))
            self._patches.callback(signal.signal, signal.SIGCHLD, handler)

    def _save_last(self) -> None:
        self._is_saving = True
        try:
            checkpoint = None if self._is_validating else self._last_whole_step()
            if checkpoint and self._file.write(checkpoint):
                _log.warning(
                    "cgx: saved step %d in the rescue %s", checkpoint["global_step"], self._file.path
                )
            elif not checkpoint and self._before and not self._is_validating:
                _log.warning(
                    "cgx: rank %d saves no rescue, as its step is half applied", self._trainer.global_rank
                )
        except Exception:  # it must not hide the exception that ends the fit
            _log.exception(
                "cgx: rank %d could not save the rescue %s", self._trainer.global_rank, self._file.path
            )

    def _last_whole_step(self) -> dict[str, Any] | None:
        if not self._before:
            return None
        batches = self._loop.batch_progress.current
        is_whole = (
            batches.processed == batches.ready and self._count_open_schedulers() == self._open_schedulers
        )
        if self._moves and is_whole:
            checkpoint = private.dump_checkpoint(self._trainer)
            if private.logger_step(self._trainer) == self._logger_step:
                # As in on_train_batch_end, so that the validation which may be due is not left out.
                progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
                for counts in (progress["total"], progress["current"]):
                    counts["completed"] = counts["processed"] - 1
        elif not self._moves or "optimizer_states" in self._before:
            checkpoint = self._dump_before()
        else:
            return None
        length = self._trainer.num_training_batches
        entry = {"ranks": self._trainer.world_size, "batches": length, "traits": self._traits}
        checkpoint = self._strategy._with_entry(checkpoint)
        return {**checkpoint, _ENTRY: {"version": torch.ops.cgx._rescue_version(), **entry}}

    def _dump_before(self) -> dict[str, Any]:
        before = dict(self._before)
        tensors, loop = before.pop("tensors"), before.pop("fit_loop")

        def as_before(dump: Callable[[], dict[str, Any]]) -> dict[str, Any]:
            state = dump()
            state.update({name: tensors[name] for name in tensors.keys() & state.keys()})
            return state

        with Patches() as patches:  # the hooks of a checkpoint must see these
            patches.wrap(self._strategy, "lightning_module_state_dict", as_before)
            checkpoint = private.dump_checkpoint(self._trainer)
        checkpoint["loops"]["fit_loop"] = loop
        return checkpoint | {name: part for name, part in before.items() if name in checkpoint}

    def _count_open_schedulers(self) -> int:
        steps = self._loop.scheduler_progress.total
        return steps.ready - steps.completed


def _is_made(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor)
