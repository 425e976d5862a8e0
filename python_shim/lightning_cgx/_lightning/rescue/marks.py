"""Marks the moments of a fit that a rescue can be made of, and rolls the fit back to the latest."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Trainer
from lightning_cgx._lightning.trainer.places import Debt, Places
from lightning_cgx._lightning.trainer.snapshot import Snapshot, modules_of_callbacks
from lightning_cgx._lightning.trainer.source import Place
from lightning_cgx._torch.drift import local
from lightning_cgx._torch.parameters import Slot, slots_in, version_of
from lightning_cgx._torch.patches import assign, lookup

_FIRST_MARKS = 8
_PLAIN = int, float, list


@dataclasses.dataclass
class Mark:
    number: int
    debt: Debt
    place: Place
    stops: bool
    snapshot: Snapshot
    is_deep: bool
    counters: list[dict[str, Any]]
    attributes: dict[str, object]  # of the model, that are numbers or lists
    switches: list[tuple[object, str, bool]]  # that validation and toggle_optimizer flip for a while
    logger_step: int
    # Of the parameters that it has no copy of.
    watched: list[Slot]
    versions: list[int]
    sums: list[torch.Tensor] | None


class Marks:
    """To copy all weights at each mark would be too slow. So a mark copies the buffers, and those parameters
    that have been seen to change after a mark of its kind, as a teacher's do. It is void if any other has.
    """

    def __init__(self, trainer: Trainer, places: Places, last_number: int) -> None:
        self._trainer, self._places, self._module = trainer, places, trainer.lightning_module
        self._counters = list(_counters_in(trainer.fit_loop))
        self.latest: Mark | None = None
        self._last_number, self._count = last_number, 0  # of an earlier generation's marks, and of its own
        self.has_moved = False  # an optimizer, since then
        self._restless: dict[Debt, set[int]] = {debt: set() for debt in Debt}  # the ids of those parameters
        self.look_at_model()

    def look_at_model(self) -> None:
        self._buffers, self._parameters = (slots_in(self._module, buffers=each) for each in (True, False))
        others = modules_of_callbacks(self._trainer)
        self._of_callbacks = [
            slot for one in others for each in (True, False) for slot in slots_in(one, buffers=each)
        ]
        self._plans: dict[Debt, tuple[list[Slot], list[Slot]]] = {}

    def mark(
        self, debt: Debt, *, copies_all: bool = False, is_deep: bool = False, learns: bool = True
    ) -> None:
        if learns and not self.has_moved:
            self.learn()
        trainer, count = self._trainer, self._count + 1
        switches: list[tuple[object, str, bool]] = []
        copied, watched = self._plan(debt)
        if copies_all or is_deep:
            copied, watched = self._buffers + self._parameters + self._of_callbacks, []
            switches += [(each, "training", each.training) for each in self._module.modules()]
            switches += [(each, "requires_grad", each.requires_grad) for each in self._module.parameters()]
        has_sums = count <= _FIRST_MARKS or count.bit_count() == 1 or (count - 1).bit_count() == 1
        self.latest = Mark(
            self._last_number + count,
            debt,
            self._places.now(),
            bool(trainer.should_stop),
            Snapshot(trainer, copied, on_cpu=copies_all, is_deep=is_deep),
            is_deep,
            [vars(each).copy() for each in self._counters],
            {name: copy.copy(each) for name, each in vars(self._module).items() if type(each) in _PLAIN},
            switches,
            lookup(trainer, private.LOGGER_STEP),
            watched,
            _versions(watched),
            _sums(watched) if has_sums else None,
        )
        self.has_moved, self._count = False, count

    def learn(self) -> None:
        if self.latest and (changed := _changed_since(self.latest)):
            self._restless[self.latest.debt] |= changed
            self._plans = {}

    def accept_weights(self) -> None:
        """Takes them, as they are now, for those of the latest mark."""
        if self.latest:
            self.latest.versions, self.latest.sums = _versions(self.latest.watched), None

    def roll_back(self) -> Mark | None:
        """Returns None if that cannot be done."""
        mark = self.latest
        if mark is None or (self.has_moved and not mark.is_deep) or _changed_since(mark):
            return None
        mark.snapshot.restore()
        for counter, values in zip(self._counters, mark.counters, strict=True):
            vars(counter).update(values)
        vars(self._module).update(mark.attributes)
        for owner, name, value in mark.switches:
            setattr(owner, name, value)
        assign(self._trainer, private.LOGGER_STEP, mark.logger_step)
        return mark

    def _plan(self, debt: Debt) -> tuple[list[Slot], list[Slot]]:
        """Returns what to copy, and what to watch."""
        if debt not in self._plans:
            copied = self._buffers + self._of_callbacks * (debt == Debt.HOOKS_OF_BATCH)
            watched: list[Slot] = []
            for table, name in self._parameters + self._of_callbacks * (debt != Debt.HOOKS_OF_BATCH):
                (copied if id(table[name]) in self._restless[debt] else watched).append((table, name))
            self._plans[debt] = copied, watched
        return self._plans[debt]


def _versions(slots: list[Slot]) -> list[int]:
    return [version_of(table[name]) for table, name in slots]


def _sums(slots: list[Slot]) -> list[torch.Tensor]:
    """A change through `.data` does not show in a tensor's version, so now and then the values are read."""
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
