"""One rank's training loader: draws from it, knows its place in it, and goes back to a place."""

import copy
import enum
import itertools
import operator
from collections.abc import Callable, Iterator

import torch

from lightning_cgx._formats import Place
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import CombinedLoader
from lightning_cgx._torch import loaders, skipping
from lightning_cgx._torch.batches import digest_of, is_plain
from lightning_cgx._torch.generators import Generators
from lightning_cgx._torch.padding import END, Supply
from lightning_cgx._torch.patches import Patches


class Way(enum.IntEnum):
    """As Cursor::Way."""

    STATE = 0
    INDICES = 1
    READING = 2
    MOVED_ON = 3
    LOST = 4


class Source:
    """Makes the moves of a C++ Cursor. See strategy/data/cursor.h."""

    _lasts = False

    def __init__(
        self,
        combined: CombinedLoader,
        device: torch.device,
        fetch: Callable[[Iterator[object], object], object],
    ) -> None:
        """`fetch` is `next` under the profiler."""
        self.combined, self.fetch, self.loaders = combined, fetch, combined.flattened
        self.is_predictable = all(map(loaders.is_predictable, self.loaders))
        self.generators = Generators(
            device, [each for one in self.loaders for each in loaders.generators_in(one)]
        )
        self._whole = list(filter(loaders.has_state, self.loaders))  # that keep their own place
        self.holders = self._whole or [each for one in self.loaders for each in loaders.holders_of_state(one)]
        has_indices = len(self.loaders) == 1 and skipping.can_skip(self.loaders[0])
        workers = self.loaders[0].num_workers if has_indices else 0
        self._workers = skipping.Workers() if workers else None
        self._cursor = torch.classes.cgx._Cursor(
            keeps_place=bool(self._whole),
            is_predictable=self.is_predictable,
            has_indices=has_indices,
            workers=workers,
            lasts=self._lasts,
        )
        self._is_persistent = [getattr(each, "persistent_workers", False) for each in self.loaders]
        self.has_started = self._has_seeded_workers = False
        self.last: object = END  # the batch before the place that it has gone back to
        self._length: float = 0

    def start(self) -> None:
        self._epoch: Place = {"generators at start": self.generators.save()}
        if any(self._is_persistent):
            self._epoch["has seeded workers"] = self._has_seeded_workers
        with Patches() as patches, loaders.drawing_one_order(self._whole):
            if self._workers:
                self._workers.watch(self.combined.flattened[0], patches)
            if self._has_seeded_workers:  # persistent ones draw a seed once in a fit, even if it is resumed
                for each in itertools.compress(self.combined.flattened, self._is_persistent):
                    patches.set(each, "generator", (each.generator or torch.default_generator).clone_state())
            draw = iter(self.combined).__next__  # to loop over a CombinedLoader would start it again
        self._batches: Iterator[object] = map(operator.itemgetter(0), iter(draw, None))
        self._cursor.start()
        self._in_hand, self.has_started, self._has_seeded_workers = END, True, True
        self._before_draw: Place | None = None  # of a batch that has been drawn early

    def close(self) -> None:
        self.combined.reset()
        self._has_seeded_workers = False
        self._batches, self._in_hand = iter(()), END

    def measure(self, limit: float) -> float:
        """Returns how many batches it has at most."""
        self._length = (min if private.mode_of(self.combined) == "min_size" else max)(
            map(loaders.length_of, self.loaders)
        )
        return self._cursor.measure(self._length, limit, not isinstance(limit, int))

    def take(self) -> tuple[object, Supply]:
        self._draw()
        batch, self._in_hand, self._before_draw = self._in_hand, END, None
        if self._cursor.take():
            self.peek()
        if batch is END:
            return batch, Supply.NOTHING
        return batch, Supply.LAST_BATCH if self._cursor.is_at_end() else Supply.BATCH

    def peek(self) -> object:
        """Returns the batch that `take` will give."""
        if self._cursor.may_draw():
            before: Place = {**self._states(), "generators before draw": self.generators.save()}
            self._draw()
            self._before_draw = None if self._in_hand is END else before
        return self._in_hand

    def place(self) -> Place:
        """Is before the next batch that `take` gives. It holds nothing that will change."""
        drawn, has_ended, first_batch, _ = self._cursor.position()
        if self._workers:
            self._epoch["workers have drawn"] = bool(self._workers.have_drawn)
        return {
            **self._epoch,
            **(self._before_draw or self._states()),
            "length": self._length,
            "drawn": drawn,
            "has ended": has_ended,
            "first batch": first_batch,
        }

    def go_to(self, place: Place, count: int, *, needs_last: bool, is_over: bool) -> Way:
        """Makes `take` go on after `count` batches."""
        self._cursor.go_to(
            batches=count,
            needs_last=needs_last,
            is_over=is_over,
            dealt=place.get("dealt"),
            drawn=place.get("drawn"),
            has_ended=place.get("has ended", False),
            first_batch=place.get("first batch"),
            missed=place.get("missed", 0),
            length=place.get("length"),
            has_states=bool(place.get("states")),
            has_data_module=bool(place.get("data module")),
            have_workers_drawn=place.get("workers have drawn", False),
            is_absent=place.get("absent", False),
            is_numbered_alike=place.get("started as") == self._epoch.get("started as"),
        )
        moves = [  # in the order of Cursor::Move
            lambda: self._load(place),
            lambda: self._start_as(place, by_indices=False),
            lambda: self._start_as(place, by_indices=True),
            lambda: self.generators.restore(place.get("generators before draw")),
            self.peek,
            self._drop,
        ]
        while (move := self._cursor.next_move()) is not None:
            moves[move]()
        return Way(self._cursor.way())

    def load_for_next_epoch(self, place: Place) -> None:
        """A loader's state may outlast an epoch. It takes effect when the loader is started."""
        if place.get("states"):
            self._load(place)
            if self._whole:
                self.start()

    def _load(self, place: Place) -> None:
        if len(states := place["states"]) != len(self.holders):
            raise ValueError(
                f"The checkpoint has the states of {len(states)} loaders, samplers or streams, "
                f"and this fit has {len(self.holders)} that take one. Resume with the same kind of loader"
            )
        for holder, state in zip(self.holders, states, strict=True):
            holder.load_state_dict(copy.deepcopy(state))

    def _start_as(self, place: Place, *, by_indices: bool) -> None:
        if any(self._is_persistent):
            self.close()  # its workers were seeded before the place was known
        self._has_seeded_workers = place.get("has seeded workers", False)
        if by_indices:
            self.combined.flattened = [skipping.repeating(self.loaders[0], self._cursor.loads_of)]
        self.generators.restore(place.get("generators at start"))
        self.start()
        self.generators.restore(place.get("generators at first batch"))
        self.combined.flattened = self.loaders

    def _states(self) -> Place:
        states = [copy.deepcopy(each.state_dict()) for each in self.holders]
        return {"states": states if self._whole or is_plain(states) else [], "generators before draw": None}

    def _drop(self) -> None:
        self._draw()
        self._cursor.take()
        self.last = self.last if self._in_hand is END else self._in_hand
        self._in_hand, self._before_draw = END, None

    def _draw(self) -> None:
        if not self._cursor.may_draw():
            return
        if is_first := self._cursor.is_at_start():
            self._epoch["generators at first batch"] = self.generators.save()
        self._in_hand = batch = self.fetch(self._batches, END)
        self._cursor.count(batch is not END, digest_of(batch) if is_first else None)
