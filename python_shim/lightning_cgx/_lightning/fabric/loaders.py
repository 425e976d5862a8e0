"""Deals a Fabric program its batches, and finds out which of them it is training on."""

import contextlib
import functools
import itertools
import pkgutil
import threading
from collections.abc import Iterator

import torch

from lightning_cgx._compression import Activity, spending
from lightning_cgx._run import Run
from lightning_cgx._torch import ddp, loaders, stand_in, torchmetrics
from lightning_cgx._torch.batches import tensors_in
from lightning_cgx._torch.hook import DdpModel
from lightning_cgx._torch.padding import END, Padding, Supply

_numbers = itertools.count()  # of loaders and their iterations


class Loaders:
    """Shows the C++ Draws the batches that are drawn, and what reaches a model. See strategy/data/draws.h."""

    def __init__(self, run: Run) -> None:
        self.run, self.draws = run, torch.classes.cgx._Draws(bool(run.options.global_batch_size))
        self.stand_in = contextlib.ExitStack()
        self._iterations: dict[int, _Iteration] = {}
        self._lock = threading.Lock()

    def wrap(self, loader: loaders.Loader, sharding: dict[str, int], *, moves: bool) -> object:
        is_needed = self.run.team.world.size() > 1 or self.run.options.global_batch_size
        return _Loader(loader, self, sharding, moves) if is_needed else loader

    def begin_iteration(self, iteration: "_Iteration") -> None:
        with self._lock:  # each loader may have a thread that draws ahead
            self.draws.begin_iteration(iteration.number, iteration.loader._number, iteration.trains)
            known = {**self._iterations, iteration.number: iteration}
            self._iterations = {each: known[each] for each in self.draws.iterations()}

    def begin_batch(self, arguments: object, *, only_if_seen: bool = False) -> None:
        if (beginning := self.draws.begin_batch(tensors_in(arguments), only_if_seen)) is None:
            return
        batch, iterations = beginning
        for each in iterations:
            self._iterations[each].join()
        iteration, number, share = batch or (None, 0, None)
        shares = None if iteration is None else self._iterations[iteration].shares
        self.run.begin_batch(share, None if shares is None else (shares, number))
        self.leave_no_trace(share == 0)

    def before_backward(self) -> None:
        if (iteration := self.draws.before_backward()) is not None:
            self._iterations[iteration].join()

    def after_step(self) -> None:
        if self.draws.has_iteration_ended():
            self.stand_in.close()

    def leave_no_trace(self, is_stand_in: bool) -> None:
        """Lasts until the next batch."""
        self.stand_in.close()
        for model in self.run.living_models() if is_stand_in else ():
            self.stand_in.enter_context(torchmetrics.unchanged(model.module()))
            self.stand_in.enter_context(stand_in.without_statistics(model.module()))


class _Loader:
    """Stands for a program's loader. All public attributes are that loader's."""

    def __init__(self, loader: loaders.Loader, owner: Loaders, sharding: dict[str, int], moves: bool) -> None:
        vars(self).update(getattr(loader, "__dict__", {}))  # Fabric copies them from here
        self._source, self._owner, self._moves, options = loader, owner, moves, owner.run.options
        is_dealt = options.global_batch_size or options.exact_evaluation
        self._dealer = loaders.Dealer(loader, owner.run.team, sharding) if is_dealt else None
        self._padding = Padding(owner.run.step, owner.run.team)
        self._number = next(_numbers)
        self._trains: bool | None = None  # in its latest iteration

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_source"), name)

    def __len__(self) -> int:
        return len(self._dealt(self._is_for_training() if self._trains is None else self._trains))

    def __iter__(self) -> Iterator[object]:
        self._trains = trains = self._is_for_training()
        if (loader := self._dealt(trains)) is not self._source and self._dealer:
            loaders.copy_epoch(self._source, loader)
        return _Iteration(self, self._owner, loader, trains).run(
            self._owner.run.device if self._moves else None
        )

    def _is_for_training(self) -> bool:
        models = self._owner.run.living_models()
        return self._owner.draws.is_for_training(
            self._number,
            has_gradients=torch.is_grad_enabled(),
            is_in_training_mode=not models or any(each.module().training for each in models),
            shuffles=bool(getattr(loaders.sampler_of(self._source), "shuffle", True)),
        )

    def _dealt(self, trains: bool) -> loaders.Loader:
        return self._for_training if trains else self._for_evaluation

    @functools.cached_property
    def _for_training(self) -> loaders.Loader:
        size = self._owner.run.options.global_batch_size
        return self._dealer.by_global_batches(size) if self._dealer and size else self._source

    @functools.cached_property
    def _for_evaluation(self) -> loaders.Loader:
        is_exact = self._owner.run.options.exact_evaluation
        return (
            self._dealer.without_padding()
            if self._dealer and is_exact
            else loaders.for_evaluation(self._source)
        )


class _Iteration:
    """Until a model trains on it, an iteration may be one rank's own affair, and asks no other."""

    def __init__(self, loader: _Loader, owner: Loaders, source: loaders.Loader, trains: bool) -> None:
        self.loader, self._owner, self._run, self._source = loader, owner, owner.run, source
        self.number, self.trains = next(_numbers), trains
        batches = getattr(source, "batch_sampler", None)
        self.shares = batches if isinstance(batches, loaders.GlobalBatches) else None
        self._has_joined = self._pads = False
        self._count, self._latest = 0, END

    def run(self, device: torch.device | None) -> Iterator[object]:
        owner, run = self._owner, self._run
        if not self.trains:
            run.synchronize()
            for model in run.living_models() if run.options.exact_evaluation else ():
                model.take_buffers_from(0)
        is_exhausted, share = False, run.share
        owner.begin_iteration(self)
        try:
            with contextlib.nullcontext() if self.trains else spending(run.native, Activity.EVALUATION):
                yield from self._deal(device)
            is_exhausted = True
        finally:
            has_trained = owner.draws.end_iteration(self.number, is_exhausted)
            self._latest = self._latest if self.trains else END
            owner.stand_in.close()
            run.share = share if not self.trains else None
        if has_trained:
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
            self.loader._padding.agree(self._latest, Supply.BATCH)
        self._latest = END

    def _deal(self, device: torch.device | None) -> Iterator[object]:
        run, owner, source, shares, batches = self._run, self._owner, self._source, self.shares, None
        move = pkgutil.resolve_name("lightning.fabric.utilities.move_data_to_device")
        while True:
            owner.stand_in.close()
            with spending(run.native, Activity.DATA) if self.trains else contextlib.nullcontext():
                batches = iter(source) if batches is None else batches
                batch = next(batches, END)
            # A rank that runs out before any training has no forward pass in which to join the others.
            if batch is END and self.trains and self._count <= 1 and run.living_models():
                self.join()
            supply = Supply.NOTHING if batch is END else Supply.BATCH
            if (self.loader._padding.agree(batch, supply) if self._pads else supply) == Supply.NOTHING:
                return
            number, self._count = self._count, self._count + 1
            self._latest = END if self._has_joined else batch
            is_stand_in = batch is END or (not self.trains and loaders.padding_in(source) == number)
            share = shares.shares.share(number) if shares is not None else 0 if is_stand_in else None
            batch = self.loader._padding.stand_in() if batch is END else batch
            batch = move(batch, device) if device else batch  # so that Fabric leaves its tensors as they are
            owner.draws.add(self.number, number, share, tensors_in(batch))
            if not self.trains:
                run.share = share
                owner.leave_no_trace(share == 0)
            yield batch
