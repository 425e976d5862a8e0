"""A stream that outlasts a regrouping. To start it again would take long, and might give it another shard."""

import collections
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from lightning_cgx._compression import log
from lightning_cgx._lightning.trainer.source import Place, Source
from lightning_cgx._torch.padding import END, Supply, copy_of

_Taken = tuple[Place, object, Supply]  # a batch, with the place before it


class LastingSource(Source):
    """Remembers the latest step's batches, to give them again."""

    batches_in_a_step = 1
    is_under_way = False  # in an epoch of this process

    def start(self) -> None:
        super().start()
        self._epoch["started as"] = _numbering()
        self._taken: list[_Taken] = []
        self._again: collections.deque[_Taken] = collections.deque()
        self._count, self._missed, self.is_under_way = 0, 0, False  # of the epoch's batches

    def take(self) -> tuple[object, Supply]:
        taken = self._again.popleft() if self._again else (self.place(), *super().take())
        self._taken = [*self._taken[-self.batches_in_a_step :], taken]
        self._count += 1
        return copy_of(taken[1]), taken[2]

    def place(self) -> Place:
        return self._again[0][0] if self._again else super().place() | {"missed": self._missed}

    def go_to(self, place: Mapping[str, Any], count: int, *, needs_last: bool, is_over: bool) -> str:
        if self.is_under_way:
            while self._count > count:
                self._again.appendleft(self._taken.pop())
                self._count -= 1
            while self._count < count:
                self.take()
            self.last = next((each for _, each, _ in self._taken[::-1] if each is not END), self.last)
            return "keeps its place after"
        missed = place.get("missed", 0)
        dealt = place.get("dealt", 0 if place.get("absent") else count) - missed
        own = min(dealt, count) if place.get("absent") else count - missed
        if count and place.get("absent") and not self._has_its_shard(place):
            log.warning(
                "cgx: a rank that has come back cannot find its place, and rests until the next epoch"
            )
            self.last, self._has_ended, self._ahead, how = self.peek() or END, True, None, "leaves out"
        else:
            how = super().go_to({**place, "dealt": dealt}, own, needs_last=needs_last, is_over=is_over)
        self._count, self._missed = count, count - own
        return how

    def _has_its_shard(self, place: Mapping[str, Any]) -> bool:
        """A stream may choose its shard by the number of ranks, which the others' have done earlier."""
        if "drawn" not in place:
            return False
        if place.get("states") and place.get("started as") == _numbering():
            return True
        self._start_as(place)
        self._draw_ahead()
        return self._has_begun_as(place)


def _numbering() -> list[int]:
    return [dist.get_rank(), dist.get_world_size()]
