"""What a checkpoint must hold, beyond Lightning's own, for each rank to go on exactly where it was."""

import contextlib
import inspect
import pickle
import traceback
from collections.abc import Iterator, Mapping
from typing import TypeVar, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from lightning_utilities.core.overrides import is_overridden
from torchmetrics import Metric

from lightning_cgx._formats import Debt, Entry, GeneratorStates, Metrics, Place
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Trainer
from lightning_cgx._lightning.trainer.feed import Feed
from lightning_cgx._lightning.trainer.metrics import SyncedMetrics
from lightning_cgx._lightning.trainer.snapshot import state_of_data_module
from lightning_cgx._run import Run
from lightning_cgx._torch import torchmetrics
from lightning_cgx._torch.batches import is_plain
from lightning_cgx._torch.patches import lookup

_T = TypeVar("_T")

# These travel together, as they are of one moment. That may be some steps ago, if a state is large.
_POSITION = "epoch", "dealt", "drawn", "has ended", "states", "generators before draw", "data module"


class Places:
    def __init__(self, trainer: Trainer, run: Run, feed: Feed, metrics: SyncedMetrics) -> None:
        self._trainer, self._run, self._feed, self._metrics = trainer, run, feed, metrics
        base = trainer.strategy._lightning_class("LightningModule")
        self._has_last_hook = is_overridden("on_train_batch_end", trainer.lightning_module, base)
        can_requeue = getattr(trainer.strategy.cluster_environment, "auto_requeue", False)
        # A checkpoint may then be made when the other ranks cannot be asked.
        self.are_shared = trainer.state.fn == "fit" and (run.options.marks_steps or can_requeue)
        self.needs_outputs = self._has_last_hook or run.options.marks_steps
        self.outputs: object = None  # of the latest training_step, for the hooks that a checkpoint owes
        self.makes_collectives: bool | None = None  # in training_step; unknown until that has been watched
        self.torchmetrics: dict[str, Metric] = {}
        self.before_hooks: GeneratorStates | None = None  # the generators as this epoch began
        self.has_validated = self._is_validating = False
        self.earlier: list[Place] = []  # by seat, from the checkpoint that the fit has gone on from
        self._before_step: Place = {}
        self._packed: dict[str, tuple[object, torch.Tensor]] = {}  # each part, with its bytes

    def now(self) -> Place:
        """Returns all that this rank alone knows of how far it has got."""
        if not self._feed.is_in_use:
            return {}
        source, trainer = self._feed.source, self._trainer
        return {
            **source.place(),
            "epoch": trainer.fit_loop.epoch_progress.total.started,
            "dealt": self._feed.fetched,
            "generators": source.generators.save(),
            "generators before hooks": self.before_hooks,
            "makes collectives": self.makes_collectives,
            "data module": state_of_data_module(trainer),
            "metrics": self._metrics.state(self.torchmetrics),
        }

    def begin_step(self) -> None:
        """A checkpoint that is made amid a step goes back to its start."""
        is_needed = self._trainer.accumulate_grad_batches > 1 or (
            self._feed.is_in_use and self._feed.source.holders
        )
        self._before_step = self.now() if is_needed else {}

    def share(self, *, is_stepping: bool = False) -> None:
        """Has the next record take this rank's place to all. `is_stepping` says that it is that of a step."""
        if not (self.are_shared and private.has_stepped(self._trainer) and (place := self.now())):
            return
        metrics, rest = place.pop("metrics"), dict(place)
        parts: dict[str, object] = {"position": {name: rest.pop(name) for name in _POSITION if name in rest}}
        if self._run.device.type == "cpu" or not is_stepping:  # the host would wait for a GPU
            parts["metrics"] = _as_plain(metrics, only_few=True)
        # Each generator is a part, so that its changes lie close together.
        for name, part in rest.items():
            if name.startswith("generators") and isinstance(part, dict):
                parts |= {f"{name}/{each}": state for each, state in part.items()}
            else:
                parts[name] = part
        for name, part in parts.items():
            if name not in self._packed or self._packed[name][0] is not part:  # most last for an epoch
                self._packed[name] = part, torch.frombuffer(bytearray(pickle.dumps(part)), dtype=torch.uint8)
        self._run.step.offer_place({name: self._packed[name][1] for name in parts})

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        self._is_validating, self.has_validated = True, False
        yield
        self._is_validating = False

    def entry(
        self, *, are_all_here: bool, for_all: bool = False, own: Place | None = None, debt: Debt | None = None
    ) -> Entry:
        """Returns what a checkpoint holds of ours. On rank 0, or `for_all`, that has every rank's place."""
        trainer, run = self._trainer, self._run
        batches = trainer.fit_loop.epoch_loop.batch_progress.current
        is_whole = batches.processed == batches.ready and private.has_stepped(trainer)
        own = (own or (not is_whole and self._before_step) or self.now()).copy()
        debt = debt if debt is not None else self._debt() if is_whole else Debt.NOTHING
        if own:
            own["metrics"] = _as_plain(own["metrics"], only_few=False)
        if debt in (Debt.HOOKS_OF_BATCH, Debt.MODULES_HOOK_OF_BATCH):
            own["outputs"] = _on_cpu(self.outputs)
        if are_all_here:
            places = (run.team.gather if for_all else run.team.gather_on_first)(own, "the ranks' places")
        else:
            places = [_unpack(each) for each in run.step.kept_places()] or [Place()] * run.team.world.size()
            places = [each if each.get("epoch") == own.get("epoch") else {} for each in places]
            places[run.team.world.rank()] = own
        if places and len(places) < run.team.generation.launch_size:
            present = dict(zip(run.team.generation.seats, places, strict=True))
            absent = [each if each.get("epoch") == own.get("epoch") else Place() for each in self.earlier]
            places = [present.get(seat, each | Place(absent=True)) for seat, each in enumerate(absent)]
        return run.entry(trainer.global_step) | {
            "places": places,
            "debt": int(debt),
            "batches": self._feed.length,
            "accumulation": trainer.accumulate_grad_batches,
            "loaded in": [lookup(trainer, path) for path in private.EPOCHS_OF_LOADING],
        }

    def _debt(self) -> Debt:
        """Lightning's counters show the other debts."""
        if self._is_validating:
            return Debt.END_OF_VALIDATION if self.has_validated else Debt.VALIDATION
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        owners = [each.f_locals.get("self") for each in frames if each.f_code.co_name == "on_train_batch_end"]
        is_before_module = owners and owners[-1] is not self._trainer.lightning_module
        is_owed = self._has_last_hook and is_before_module and is_plain(self.outputs)
        return Debt.MODULES_HOOK_OF_BATCH if is_owed else Debt.NOTHING


def _as_plain(metrics: Metrics, *, only_few: bool) -> Metrics:
    """Numbers are quicker to pickle than tensors, but only a few."""
    states, sums = metrics["torchmetrics"], torchmetrics.few_sums(metrics["torchmetrics"])
    return {
        "logged": {key: (call, [*map(_numbers, each)]) for key, (call, each) in metrics["logged"].items()},
        "for callbacks": {name: _numbers(each) for name, each in metrics["for callbacks"].items()},
        "torchmetrics": {
            name: {key: _numbers(each) for key, each in state.items()} if name in sums else _on_cpu(state)
            for name, state in (sums if only_few else states).items()
        },
    }


def _numbers(value: object) -> object:
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _on_cpu(nest: _T) -> _T:
    return apply_to_collection(nest, torch.Tensor, lambda each: each.detach().cpu())


def _unpack(parts: Mapping[str, torch.Tensor]) -> Place:
    place: dict[str, dict[str, object]] = {}
    for path in sorted(parts):
        name, _, each = path.partition("/")
        part = pickle.loads(parts[path].numpy().tobytes())
        place[name] = {**(place.get(name) or {}), each: part} if each else part
    return cast(Place, place.pop("position", {}) | place)
