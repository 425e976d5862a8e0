"""A stream that outlasts a regrouping. To start it again would take long, and might give it another shard."""

import collections

import torch.distributed as dist

from lightning_cgx._formats import Place
from lightning_cgx._lightning.trainer.source import Source, Way
from lightning_cgx._torch.padding import END, Supply, copy_of

_Taken = tuple[Place, object, Supply]  # a batch, with the place before it


class LastingSource(Source):
    """Remembers the latest step's batches, to give them again."""

    _lasts = True
    batches_in_a_step = 1
    is_under_way = False  # in an epoch of this process

    def start(self) -> None:
        super().start()
        self._epoch["started as"] = [dist.get_rank(), dist.get_world_size()]
        self._taken: list[_Taken] = []
        self._again: collections.deque[_Taken] = collections.deque()
        self._count, self.is_under_way = 0, False  # of the epoch's batches

    def take(self) -> tuple[object, Supply]:
        taken = self._again.popleft() if self._again else (self.place(), *super().take())
        self._taken = [*self._taken[-self.batches_in_a_step :], taken]
        self._count += 1
        return copy_of(taken[1]), taken[2]

    def place(self) -> Place:
        return self._again[0][0] if self._again else super().place() | {"missed": self._cursor.position()[3]}

    def go_to(self, place: Place, count: int, *, needs_last: bool, is_over: bool) -> Way:
        if not self.is_under_way:
            way, self._count = super().go_to(place, count, needs_last=needs_last, is_over=is_over), count
            return way
        while self._count > count:
            self._again.appendleft(self._taken.pop())
            self._count -= 1
        while self._count < count:
            self.take()
        self.last = next((each for _, each, _ in self._taken[::-1] if each is not END), self.last)
        return Way.STATE
