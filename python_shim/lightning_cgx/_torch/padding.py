"""Makes every rank's epoch as long as the longest, by dealing a stand-in to those that have run out."""

import copy
import enum
from collections.abc import MutableMapping

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_cgx._backend.native import Native
from lightning_cgx._team import Team

END = object()


class Supply(enum.IntEnum):
    """As Step::Supply."""

    NOTHING = 0
    LAST_BATCH = 1
    BATCH = 2


class Padding:
    """Serves one loader. A stand-in is a true batch, since hooks expect one, but it carries no weight."""

    def __init__(self, step: Native, team: Team) -> None:
        self._step, self._team = step, team
        self._spare, self._is_first = END, True

    def agree(self, batch: object, own: Supply, *, is_amid_step: bool = False) -> Supply:
        """Returns the most that any rank has. All ranks must call."""
        most, lender = self._step.draw(own, self._is_first, is_amid_step)
        self._is_first &= most == Supply.NOTHING
        if lender is not None:
            lent = None if batch is END else apply_to_collection(batch, torch.Tensor, torch.Tensor.cpu)
            self._spare = self._team.broadcast(lent, lender, "the stand-in for a rank that has no batch")
        if batch is not END:
            self._spare = copy_of(batch)
        return most

    def stand_in(self) -> object:
        return copy_of(self._spare)


def copy_of(batch: object) -> object:
    """A program may take its batch apart, as with `batch.pop("labels")`."""
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch
