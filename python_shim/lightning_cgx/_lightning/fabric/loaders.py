"""Deals a Fabric program its batches, and finds out which of them it is training on."""

import contextlib
import dataclasses
import functools
import pkgutil
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from lightning_cgx._compression import Activity, spending
from lightning_cgx._run import Run
from lightning_cgx._torch import ddp, loaders, stand_in, torchmetrics
from lightning_cgx._torch.batches import tensors_in
from lightning_cgx._torch.hook import DdpModel
from lightning_cgx._torch.padding import END, Padding, Supply


@dataclasses.dataclass(eq=False)
class _Drawn:
    iteration: "_Iteration"
    tensors: list[weakref.ref[torch.Tensor]]
    share: int | None  # see Run.share
    dealt: tuple[loaders.GlobalBatches, int] | None


class Loaders:
    """A loop may draw ahead, or skip batches. So a batch is known by its tensors when it reaches a model.

    If those are other tensors, it is the oldest batch that the program still holds, or else the latest.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.has_trained = run, False
        self.stand_in = contextlib.ExitStack()
        self.untrained: list[_Drawn] = []
        self._current: _Drawn | None = None

    def wrap(self, loader: object, sharding: dict[str, int], *, moves: bool) -> object:
        is_needed = self.run.team.world.size() > 1 or self.run.options.global_batch_size
        return _Loader(loader, self, sharding, moves) if is_needed else loader

    def begin_batch(self, arguments: object, *, only_if_seen: bool = False) -> None:
        drawn = self._find(arguments, only_if_seen) if self.untrained else None
        if drawn is None and (only_if_seen or (self._current and not self._current.iteration.has_ended)):
            return  # another pass over the same batch
        earlier = self.untrained[: self.untrained.index(drawn) + 1] if drawn else []
        for each in earlier:
            if each.iteration.trains:
                each.iteration.join()
        self.untrained, self._current = self.untrained[len(earlier) :], drawn
        self.run.begin_batch(drawn.share if drawn else None, drawn.dealt if drawn else None)
        self.leave_no_trace(self.run.share == 0)

    def before_backward(self) -> None:
        self.has_trained = True
        if not (self._current and (iteration := self._current.iteration)):
            return
        iteration.loader.has_trained = iteration.has_trained = True
        if not iteration.trains and self.run.options.global_batch_size:
            raise RuntimeError(
                "global_batch_size does not hold for this batch. Its loader was taken for one of evaluation, "
                "as gradients were off or all models in eval mode when it was started. "
                "Call model.train() before the loop"
            )
        iteration.join()

    def after_step(self) -> None:
        if self._current and self._current.iteration.has_ended:
            self.stand_in.close()

    def leave_no_trace(self, is_stand_in: bool) -> None:
        """Lasts until the next batch."""
        self.stand_in.close()
        for model in self.run.living_models() if is_stand_in else ():
            self.stand_in.enter_context(torchmetrics.unchanged(model.module()))
            self.stand_in.enter_context(stand_in.without_statistics(model.module()))

    def _find(self, arguments: object, only_if_seen: bool) -> _Drawn | None:
        given = {id(each) for one in tensors_in(arguments) for each in (one, ddp.base_of(one))}
        held = [
            (drawn, [id(each) for one in drawn.tensors if (each := one()) is not None])
            for drawn in self.untrained
        ]
        if seen := next((drawn for drawn, tensors in held if not given.isdisjoint(tensors)), None):
            return seen
        held = [(drawn, tensors) for drawn, tensors in held if drawn.iteration.trains and not only_if_seen]
        return next((drawn for drawn, tensors in held if tensors), held[-1][0]) if held else None


class _Loader:
    """Stands for a program's loader. Fabric does not say what it is for, so that is judged at its start."""

    def __init__(self, loader: Any, owner: Loaders, sharding: dict[str, int], moves: bool) -> None:
        vars(self).update(getattr(loader, "__dict__", {}))  # Fabric copies them from here
        self._source, self._owner, self._moves, options = loader, owner, moves, owner.run.options
        is_dealt = options.global_batch_size or options.exact_evaluation
        self._dealer = loaders.Dealer(loader, owner.run.team, sharding) if is_dealt else None
        self.padding = Padding(owner.run.step, owner.run.team)
        self.has_trained = False
        self._trains: bool | None = None  # in its latest iteration

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_source"), name)

    def __len__(self) -> int:
        return len(self._dealt(self._is_for_training() if self._trains is None else self._trains))

    def __iter__(self) -> Iterator[object]:
        self._trains = trains = self._is_for_training()
        if (loader := self._dealt(trains)) is not self._source and self._dealer:
            loaders.sampler_of(loader).set_epoch(loaders.sampler_of(self._source).epoch)
        return _Iteration(self, self._owner, trains).run(
            loader, self._owner.run.device if self._moves else None
        )

    def _is_for_training(self) -> bool:
        models = self._owner.run.living_models()
        is_training = not models or any(each.module().training for each in models)
        # A program may call train() within its loop. Until then, a loader that shuffles is for training.
        is_first = not self._owner.has_trained and getattr(loaders.sampler_of(self._source), "shuffle", True)
        return torch.is_grad_enabled() and (is_training or self.has_trained or is_first)

    def _dealt(self, trains: bool) -> Any:
        return self._for_training if trains else self._for_evaluation

    @functools.cached_property
    def _for_training(self) -> object:
        size = self._owner.run.options.global_batch_size
        return self._dealer.by_global_batches(size) if self._dealer and size else self._source

    @functools.cached_property
    def _for_evaluation(self) -> object:
        is_exact = self._owner.run.options.exact_evaluation
        return (
            self._dealer.without_padding()
            if self._dealer and is_exact
            else loaders.for_evaluation(self._source)
        )


class _Iteration:
    """Until a model trains on it, an iteration may be one rank's own affair, and asks no other."""

    def __init__(self, loader: _Loader, owner: Loaders, trains: bool) -> None:
        self.loader, self._owner, self._run, self.trains = loader, owner, owner.run, trains
        self.has_trained = self.has_ended = self._has_joined = self._pads = False
        self._count, self._latest = 0, END

    def run(self, source: Any, device: torch.device | None) -> Iterator[object]:
        self._source, owner, run = source, self._owner, self._run
        if not self.trains:
            run.synchronize()
            for model in run.living_models() if run.options.exact_evaluation else ():
                model.take_buffers_from(0)
        is_exhausted, share = False, run.share
        try:
            with contextlib.nullcontext() if self.trains else spending(run.native, Activity.EVALUATION):
                yield from self._deal(source, device)
            is_exhausted = True
        finally:
            self.has_ended = True
            owner.stand_in.close()
            run.share = share if not self.trains else None
            if not (is_exhausted and self.trains):
                owner.untrained = [each for each in owner.untrained if each.iteration is not self]
        if self.has_trained:
            run.synchronize()

    def join(self) -> None:
        """Finds out whether the ranks' loaders may differ, and catches up on the batches drawn so far."""
        run, source = self._run, self._source
        is_under_join = any(
            isinstance(each, DdpModel) and ddp.has_joined(each.wrapper()) for each in run.living_models()
        )
        if self._has_joined or is_under_join:
            return
        self._has_joined = True
        length, is_predictable = loaders.length_of(source), loaders.is_predictable(source)
        _, self._pads, _ = run.step.start_loader("when a loader is started", length, is_predictable)
        run.may_lack_batches |= self._pads
        for _ in range(self._count if self._pads else 0):
            self.loader.padding.agree(self._latest, Supply.BATCH)
        self._latest = END

    def _deal(self, source: Any, device: torch.device | None) -> Iterator[object]:
        run, owner, batches = self._run, self._owner, None
        move = pkgutil.resolve_name("lightning.fabric.utilities.move_data_to_device")
        shares = (
            source.batch_sampler
            if isinstance(getattr(source, "batch_sampler", None), loaders.GlobalBatches)
            else None
        )
        while True:
            owner.stand_in.close()
            with spending(run.native, Activity.DATA) if self.trains else contextlib.nullcontext():
                batches = iter(source) if batches is None else batches
                batch = next(batches, END)
            # A rank that runs out before any training has no forward pass in which to join the others.
            if batch is END and self.trains and self._count <= 1 and run.living_models():
                self.join()
            supply = Supply.NOTHING if batch is END else Supply.BATCH
            if (self.loader.padding.agree(batch, supply) if self._pads else supply) == Supply.NOTHING:
                return
            number, self._count = self._count, self._count + 1
            self._latest = END if self._has_joined else batch
            is_stand_in = batch is END or (not self.trains and loaders.padding_in(source) == number)
            share = shares.shares.share(number) if shares else 0 if is_stand_in else None
            batch = self.loader.padding.stand_in() if batch is END else batch
            batch = move(batch, device) if device else batch  # so that Fabric leaves its tensors as they are
            drawn = _Drawn(
                self, [weakref.ref(each) for each in tensors_in(batch)], share, shares and (shares, number)
            )
            owner.untrained = [*owner.untrained[-_MOST_DRAWN_AHEAD:], drawn]
            if not self.trains:
                run.share = share
                owner.leave_no_trace(share == 0)
            yield batch


_MOST_DRAWN_AHEAD = 256
