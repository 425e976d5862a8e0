"""Marks the moments of a fit that a rescue can be made of, and rolls the fit back to the latest."""

import copy
import dataclasses
import enum
from collections.abc import Iterator
from typing import NamedTuple

import torch

from lightning_cgx._formats import Debt, Place
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Trainer
from lightning_cgx._lightning.trainer.places import Places
from lightning_cgx._lightning.trainer.snapshot import Snapshot, modules_of_callbacks
from lightning_cgx._torch.drift import local
from lightning_cgx._torch.parameters import Slot, slots_in, version_of
from lightning_cgx._torch.patches import assign, lookup

_PLAIN = int, float, list


class Moment(enum.IntEnum):
    """As Marks::Moment."""

    BEFORE_STEP = 0
    BEFORE_HOOKS_OF_BATCH = 1
    BEFORE_VALIDATION = 2
    AFTER_BATCHES = 3
    AFTER_EPOCH = 4


class _Plan(NamedTuple):
    number: int
    debt: int
    copies_all: bool
    copies_callbacks: bool
    is_on_cpu: bool
    is_deep: bool
    reads_values: bool


@dataclasses.dataclass
class Mark:
    number: int
    debt: Debt
    place: Place
    stops: bool
    snapshot: Snapshot
    counters: list[dict[str, object]]
    attributes: dict[str, object]  # of the model, that are numbers or lists
    switches: list[tuple[object, str, bool]]  # that validation and toggle_optimizer flip for a while
    logger_step: int
    # Of the parameters that it has no copy of.
    watched: list[Slot]
    versions: list[int]
    sums: list[torch.Tensor] | None


class Marks:
    """Copies what the C++ Marks asks for. See strategy/rescue/marks.h."""

    def __init__(self, trainer: Trainer, places: Places, last_number: int) -> None:
        self._trainer, self._places, self._module = trainer, places, trainer.lightning_module
        self._counters = list(_counters_in(trainer.fit_loop))
        self.latest: Mark | None = None
        self.native = torch.classes.cgx._Marks(last_number)
        self.look_at_model()

    def look_at_model(self) -> None:
        self._buffers, self._parameters = (slots_in(self._module, buffers=each) for each in (True, False))
        others = modules_of_callbacks(self._trainer)
        self._of_callbacks = [
            slot for one in others for each in (True, False) for slot in slots_in(one, buffers=each)
        ]
        self._slots: dict[int, tuple[list[Slot], list[Slot]]] = {}  # by debt

    def mark(self, moment: Moment) -> None:
        if self.native.learns_at(moment):
            self._learn()
        trainer, module = self._trainer, self._module
        is_manual = not module.automatic_optimization or isinstance(trainer.optimizers[0], torch.optim.LBFGS)
        plan = _Plan(*self.native.plan(moment, moves_amid_step=is_manual))
        switches: list[tuple[object, str, bool]] = []
        if plan.copies_all:
            switches += [(each, "training", each.training) for each in module.modules()]
            switches += [(each, "requires_grad", each.requires_grad) for each in module.parameters()]
        copied, watched = self._slots_for(plan)
        self.latest = Mark(
            plan.number,
            Debt(plan.debt),
            self._places.now(),
            bool(trainer.should_stop),
            Snapshot(trainer, copied, on_cpu=plan.is_on_cpu, is_deep=plan.is_deep),
            [vars(each).copy() for each in self._counters],
            {name: copy.copy(each) for name, each in vars(module).items() if type(each) in _PLAIN},
            switches,
            lookup(trainer, private.LOGGER_STEP),
            watched,
            _versions(watched),
            _sums(watched) if plan.reads_values else None,
        )
        self.native.settle()

    def commit(self) -> None:
        if self.native.commit():
            self._learn()

    def accept_weights(self) -> None:
        """Takes them, as they are now, for those of the latest mark."""
        if self.latest:
            self.latest.versions, self.latest.sums = _versions(self.latest.watched), None

    def roll_back(self) -> Mark | None:
        """Returns None if that cannot be done."""
        mark = self.latest
        if mark is None or not self.native.can_roll_back() or _changed_since(mark):
            return None
        mark.snapshot.restore()
        for counter, values in zip(self._counters, mark.counters, strict=True):
            vars(counter).update(values)
        vars(self._module).update(mark.attributes)
        for owner, name, value in mark.switches:
            setattr(owner, name, value)
        assign(self._trainer, private.LOGGER_STEP, mark.logger_step)
        return mark

    def _learn(self) -> None:
        if self.latest and (changed := _changed_since(self.latest)):
            self.native.learn([*changed])
            self._slots = {}

    def _slots_for(self, plan: _Plan) -> tuple[list[Slot], list[Slot]]:
        """Returns what to copy, and what to watch."""
        if plan.copies_all:
            return self._buffers + self._parameters + self._of_callbacks, []
        if plan.debt not in self._slots:
            restless = set(self.native.restless(plan.debt))
            copied = self._buffers + self._of_callbacks * plan.copies_callbacks
            watched: list[Slot] = []
            for table, name in self._parameters + self._of_callbacks * (not plan.copies_callbacks):
                (copied if id(table[name]) in restless else watched).append((table, name))
            self._slots[plan.debt] = copied, watched
        return self._slots[plan.debt]


def _versions(slots: list[Slot]) -> list[int]:
    return [version_of(table[name]) for table, name in slots]


def _sums(slots: list[Slot]) -> list[torch.Tensor]:
    return [local(table[name]).sum().nan_to_num() for table, name in slots]


def _changed_since(mark: Mark) -> set[int]:
    tensors, versions = [table[name] for table, name in mark.watched], _versions(mark.watched)
    if versions == mark.versions and mark.sums is None:
        return set()
    have_changed = [now != then for now, then in zip(versions, mark.versions, strict=True)]
    for number, (now, then) in enumerate(
        zip(_sums(mark.watched), mark.sums, strict=True) if mark.sums else ()
    ):
        have_changed[number] |= not torch.equal(now, then)
    return {id(each) for each, has_changed in zip(tensors, have_changed, strict=True) if has_changed}


def _counters_in(owner: object) -> Iterator[object]:
    for each in vars(owner).values():
        if dataclasses.is_dataclass(each) and hasattr(each, "load_state_dict"):
            yield each
            yield from _counters_in(each)
        elif hasattr(each, "restarting"):  # a loop
            yield from _counters_in(each)
