"""One rank's training loader: draws from it, knows its place in it, and goes back to a place."""

import copy
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_cgx._lightning import private
from lightning_cgx._torch import loaders
from lightning_cgx._torch.batches import digest_of, is_plain
from lightning_cgx._torch.generators import Generators
from lightning_cgx._torch.padding import END, Supply

Place = dict[str, Any]


class Source:
    def __init__(
        self, combined: Any, device: torch.device, fetch: Callable[[Iterator[Any], object], Any]
    ) -> None:
        """`combined` is Lightning's CombinedLoader, and `fetch` is `next` under the profiler."""
        self.combined, self.fetch, self.loaders = combined, fetch, combined.flattened
        self.is_predictable = all(map(loaders.is_predictable, self.loaders))
        self.generators = Generators(
            device, [each for one in self.loaders for each in loaders.generators_in(one)]
        )
        self._whole = list(filter(loaders.has_state, self.loaders))  # that keep their own place
        self.holders = self._whole or [each for one in self.loaders for each in loaders.holders_of_state(one)]
        self.has_started = False
        self.last: object = END  # the batch before the place that it has gone back to
        self._length: float = 0
        self._limit: float = 0  # the most batches of this epoch
        self._extra = 0  # that an earlier run has drawn, and this one's length leaves out

    def start(self) -> None:
        self._epoch: Place = {"generators at start": self.generators.save(), "first batch": None}
        with loaders.drawing_one_order(self._whole):
            draw = iter(self.combined).__next__  # to loop over a CombinedLoader would start it again
        self._batches: Iterator[Any] = map(operator.itemgetter(0), iter(draw, None))
        self._drawn, self._extra, self._has_ended, self.has_started = 0, 0, False, True
        self._ahead: tuple[Place, object] | None = (
            None  # a batch that has been drawn early, with the place before
        )

    def close(self) -> None:
        self.combined.reset()
        self._batches, self._ahead = iter(()), None

    def measure(self, limit: float) -> float:
        """Returns how many batches it says that it has. Any more are not drawn, as it may be endless."""
        self._length = (min if private.mode_of(self.combined) == "min_size" else max)(
            map(loaders.length_of, self.loaders)
        )
        length = self._length + self._extra
        self._limit = (
            min(length, limit)
            if isinstance(limit, int)
            else length * limit // 1
            if length < math.inf
            else length
        )
        return self._limit

    def take(self) -> tuple[object, Supply]:
        batch, self._ahead = self._ahead[1] if self._ahead else self._draw(), None
        if batch is END:
            return batch, Supply.NOTHING
        if self._limit == math.inf:  # only the next batch can tell whether this is the last
            self._draw_ahead()
        is_last = not self._ahead and (self._has_ended or self._drawn >= self._limit)
        return batch, Supply.LAST_BATCH if is_last else Supply.BATCH

    def place(self) -> Place:
        """Is before the next batch that `take` gives. It holds nothing that will change."""
        return {
            **self._epoch,
            "length": self._length,
            **(self._ahead[0] if self._ahead else self._position()),
        }

    def go_to(self, place: Mapping[str, Any], count: int, *, needs_last: bool, is_over: bool) -> str:
        """Makes `take` go on after `count` batches. Returns how it has got there, or "" if it cannot tell."""
        how = "skips" if is_over and not (needs_last or self._whole) else self._skip(place, count, needs_last)
        if is_over and not self._whole:  # whatever has been drawn is only for the last batch's hooks
            self.last = self._ahead[1] if self._ahead and self.last is END else self.last
            self._drawn, self._has_ended, self._ahead = place.get("drawn", count), True, None
            self._load(place)
        elif count and self._limit == math.inf and not self._ahead:  # as `take` had done
            self.generators.restore(place.get("generators before draw"))
            self._draw_ahead()
        return how

    def peek(self) -> object:
        if not self._ahead:
            self._draw_ahead()
        return self._ahead and self._ahead[1]

    def _skip(self, place: Mapping[str, Any], count: int, needs_last: bool) -> str:
        # A lost rank may have told of its state some batches ago.
        since = (
            max(0, count - place.get("dealt", count))
            if place.get("states") or place.get("data module")
            else 0
        )
        if self._load(place) and self._whole:
            self._start_as(place)
            self._epoch["first batch"] = place.get("first batch")
            self._drawn, self._has_ended = place.get("drawn", count), place.get("has ended", False)
            self.generators.restore(place.get("generators before draw"))
            self._drop(since)
            return "goes on from its loader's state after"
        if place.get("has ended") and not place["drawn"]:  # it has had no batch
            self._has_ended = True
            return "skips"
        is_same = self.is_predictable and self._length == place.get("length", self._length)
        if (
            count
            and (is_same or not self._has_workers())
            and self._try_indices(place, count, needs_last, is_same)
        ):
            return "skips"
        if not (count and self._ahead):
            self._start_as(place)
            self._draw_ahead() if count else None
        if count and not (is_same or self._has_begun_as(place)):
            # The program has moved it on. A length that is shorter for that leaves out what has been drawn.
            self._extra = count - since if self._length != place.get("length", self._length) else 0
            self._drawn += count - since
            self._epoch["first batch"] = place.get("first batch")
            if self._ahead:
                self._ahead[0]["drawn"] = count - since
            self._drop(since)
            return ""
        self._drop(count)
        return "reads and skips"

    def load_for_next_epoch(self, place: Mapping[str, Any]) -> None:
        """A loader's state may outlast an epoch. It takes effect when the loader is started."""
        if self._load(place) and self._whole:
            self.start()

    def _load(self, place: Mapping[str, Any]) -> bool:
        if not (states := place.get("states")):
            return False
        if len(states) != len(self.holders):
            raise ValueError(
                f"The checkpoint has the states of {len(states)} loaders, samplers or streams, "
                f"and this fit has {len(self.holders)} that take one. Resume with the same kind of loader"
            )
        for holder, state in zip(self.holders, states, strict=True):
            holder.load_state_dict(copy.deepcopy(state))
        return True

    def _start_as(self, place: Mapping[str, Any]) -> None:
        self.generators.restore(place.get("generators at start"))
        self.start()
        self.generators.restore(place.get("generators at first batch"))

    def _has_begun_as(self, place: Mapping[str, Any]) -> bool:
        """Whether the loader has started afresh, which shows in its first batch."""
        return place.get("first batch") is not None and place["first batch"] == self._epoch["first batch"]

    def _has_workers(self) -> bool:
        return any(getattr(each, "num_workers", 0) for each in self.loaders)

    def _try_indices(self, place: Mapping[str, Any], count: int, needs_last: bool, is_same: bool) -> bool:
        """Skips batches without loading them, if that gives the same. If not, the first may be left ahead."""
        [loader, *others] = self.loaders
        if others or not loaders.is_indexed(loader) or type(loader).__iter__ is not DataLoader.__iter__:
            return False
        has_workers, first = self._has_workers(), max(1, count - needs_last)
        skips = True  # without workers, nothing is asked about the second batch before the first is there
        self.combined.flattened = [
            loaders.with_only(loader, lambda number: not (skips and 0 < number < first))
        ]
        self._start_as(place)
        self.combined.flattened = self.loaders
        self._draw_ahead()
        skips = self._has_begun_as(place) or (is_same and not (has_workers and place.get("first batch")))
        if skips:
            self._drop(1)
            self._drawn = first
            self._drop(count - first)
        elif has_workers:  # they draw random numbers, and so must load every batch
            self._ahead = None
        return skips

    def _drop(self, count: int) -> None:
        for _ in range(count):
            batch, self._ahead = self._ahead[1] if self._ahead else self._draw(), None
            self.last = self.last if batch is END else batch

    def _position(self) -> Place:
        states = [copy.deepcopy(each.state_dict()) for each in self.holders]
        position = {"drawn": self._drawn, "has ended": self._has_ended, "generators before draw": None}
        return {**position, "states": states if self._whole or is_plain(states) else []}

    def _draw_ahead(self) -> None:
        position = {**self._position(), "generators before draw": self.generators.save()}
        if (batch := self._draw()) is not END:
            self._ahead = position, batch

    def _draw(self) -> object:
        if self._has_ended or self._drawn >= self._limit:
            return END
        if self._drawn == 0:
            self._epoch["generators at first batch"] = self.generators.save()
        batch = self.fetch(self._batches, END)
        self._has_ended = batch is END
        if self._drawn == 0 and batch is not END:
            self._epoch["first batch"] = digest_of(batch)
        self._drawn += batch is not END
        return batch
