"""Makes every rank's epoch as long as the longest, by dealing a stand-in to those that have run out."""

import copy
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_cgx._backend.purpose import purpose

END = object()
_PLACE = "before a batch"


class Padding:
    """Serves one loader. A stand-in is a true batch, since hooks expect one, but it carries no weight."""

    def __init__(self, vote: Any, group: dist.ProcessGroup) -> None:
        self._vote, self._group = vote, group
        self._stand_in: Any = END
        self._all_have_one = False
        self.own = self.dealt = 0  # batches of this epoch

    def deal(self, batches: Iterator[Any], *, certain: int = 0) -> Iterator[Any]:
        """`certain` is a number of batches that some rank is known to have."""
        self.own = self.dealt = 0
        while True:
            batch = next(batches, END) if self.own == self.dealt else END
            if (self.dealt >= certain or not self._all_have_one) and not self.agree(batch):
                return
            yield self.take(batch)

    def take(self, batch: Any) -> Any:
        self.dealt += 1
        if batch is END:
            return _copy(self._stand_in)
        self.own += 1
        self._stand_in = _copy(batch)
        return batch

    def agree(self, batch: Any) -> bool:
        """Returns whether any rank has a batch. One that has need not wait to learn that."""
        has_batch = batch is not END
        have = self._vote.poll(_PLACE, has_batch, not (has_batch and self._all_have_one))
        if not self._all_have_one and any(have):
            self._all_have_one = True
            if not all(have):
                self._lend(batch, have.index(1))
        return has_batch or any(have)

    def _lend(self, batch: Any, lender: int) -> None:
        box = [apply_to_collection(batch, torch.Tensor, torch.Tensor.cpu)]
        with purpose("the stand-in for a rank that has no batch", "stand-in"):
            dist.broadcast_object_list(box, group=self._group, group_src=lender, device=torch.device("cpu"))
        if self._stand_in is END:
            [self._stand_in] = box


def _copy(batch: Any) -> Any:
    """A program may take its batch apart, as with `batch.pop("labels")`."""
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch
