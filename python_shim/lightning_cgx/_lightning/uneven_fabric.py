"""The part of Fabric's CgxStrategy that makes one step of whatever batches the ranks have."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from lightning_cgx._activity import Activity, spending
from lightning_cgx._apart import host_group
from lightning_cgx._lightning.uneven import Uneven
from lightning_cgx._team import cgx_group
from lightning_cgx._padding import END, Padding
from lightning_cgx._torch import ddp, loaders, stand_in
from lightning_cgx._torch.hook import hooks
from lightning_cgx._weighing import Weighing


class UnevenFabric(Uneven):
    _share: int | None = None  # of the training batch that was drawn last; see Uneven._weight
    _loader: Any = None  # which it came from
    _has_weights = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name, is_given in (("balance", self._balances), ("rescue_dir", self._rescue_dir)):
            if is_given:
                raise ValueError(f"{name} needs the Trainer, which knows where a step begins. Remove it")
        self._forwarded: list[Any] = []  # the hooks of the models that the next backward pass will reach
        self._has_gone_backward = False

    @functools.cached_property
    def _vote(self) -> Any:
        return torch.classes.cgx._Vote(cgx_group().boxed())

    @functools.cached_property
    def _world_weighing(self) -> Weighing:
        return Weighing(self._vote, cgx_group())

    @functools.cached_property
    def _host_weighing(self) -> Weighing:
        return Weighing(torch.classes.cgx._Vote(host_group().boxed()), host_group())

    @property
    def _weighing(self) -> Weighing:
        return self._host_weighing if self._is_apart() else self._world_weighing

    def setup_environment(self) -> None:
        super().setup_environment()
        # Not an override, on seeing which Fabric would forbid loss.backward() even where nothing is weighed.
        self.backward = functools.update_wrapper(functools.partial(self._backward), super().backward)

    def setup_module(self, module: torch.nn.Module) -> Any:
        model = super().setup_module(module)
        model.register_forward_pre_hook(self._before_forward)
        return model

    def process_dataloader(self, dataloader: Any) -> Any:
        loader = super().process_dataloader(dataloader)
        if self.world_size == 1 and not self._global_batch_size:
            return loader
        # Hosts that train apart cannot ask each other before every batch.
        is_even = loaders.distributed_sampler(loader) or self.world_size == 1 or self._trains_apart
        return _Loader(loader, self, pads=not is_even)

    def _backward(self, tensor: torch.Tensor, module: Any, *args: Any, **kwargs: Any) -> None:
        backward, weight = super().backward, self._weight(self._share)
        self._has_gone_backward = True
        self._has_weights |= weight is not None
        is_padded = self._loader is not None and self._loader.is_padding
        if not (self._has_weights or is_padded):
            backward(tensor, module, *args, **kwargs)
            return
        self._weighing.vote.begin_batch()
        reached = [hook for hook in self._forwarded if hook.model()]
        self._weighing.backward(lambda loss: backward(loss, module, *args, **kwargs), tensor, reached, weight)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        step = super().optimizer_step
        if self._weight(self._share) is not None and any(hook.has_reduced for hook in self._forwarded):
            raise RuntimeError(
                "The ranks' batches are uneven, and loss.backward() cannot weigh them. Call "
                "fabric.backward(loss)"
            )
        if not self._has_weights and "_vote" not in vars(self):
            return step(optimizer, **kwargs)
        self._weighing.vote.collect()
        return self._weighing.step(
            lambda closure: step(optimizer, **kwargs | ({"closure": closure} if closure else {})),
            kwargs.get("closure"),
        )

    def _before_forward(self, model: Any, _args: Any) -> None:
        if torch.is_grad_enabled() and not ddp.is_traced(model):
            self._note_forward(model)

    @torch.compiler.disable
    def _note_forward(self, model: Any) -> None:
        if self._has_gone_backward:
            self._forwarded, self._has_gone_backward = [], False
        if hooks[model] not in self._forwarded:
            self._forwarded = [*self._forwarded, hooks[model]]
        if self._loader is not None and not ddp.has_joined(model):
            self._loader.begin_padding()


def _is_training() -> bool:
    """Fabric does not say what a loader is for."""
    return torch.is_grad_enabled() and (not hooks or any(model.module.training for model in hooks))


class _Loader:
    """Stands for a program's loader. Whether it trains or evaluates shows when an iteration begins."""

    def __init__(self, loader: Any, strategy: UnevenFabric, *, pads: bool) -> None:
        vars(self).update(vars(loader))  # Fabric copies them from here
        self._source, self._strategy = loader, strategy
        self._dealer = (
            loaders.Dealer(loader) if strategy._global_batch_size or strategy._evaluates_exactly else None
        )
        self._padding = Padding(strategy._vote, cgx_group()) if pads else None
        self._has_trained: bool | None = None  # in its latest iteration
        self._unagreed: Any = END
        self.is_padding = False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)

    @functools.cached_property
    def _for_training(self) -> Any:
        size = self._strategy._global_batch_size
        return self._dealer.by_global_batches(size) if self._dealer and size else self._source

    @functools.cached_property
    def _for_evaluation(self) -> Any:
        is_exact = self._strategy._evaluates_exactly
        return self._dealer.without_padding() if self._dealer and is_exact else self._source

    def __len__(self) -> int:
        trains = _is_training() if self._has_trained is None else self._has_trained
        return len(self._for_training if trains else self._for_evaluation)

    def __iter__(self) -> Iterator[Any]:
        self._has_trained = _is_training()
        loader = self._for_training if self._has_trained else self._for_evaluation
        if loader is not self._source:
            loader.sampler.set_epoch(self._source.sampler.epoch)
        if self._has_trained:
            return self._train(loader)
        self._strategy.synchronize()
        for model in list(hooks) if self._strategy._evaluates_exactly else ():
            ddp.sync_buffers_now(model)
        return self._evaluate(loader)

    def _evaluate(self, loader: Any) -> Iterator[Any]:
        with spending(self._strategy._native, Activity.EVALUATION):
            yield from loader

    def _timed(self, loader: Any) -> Iterator[Any]:
        batches = None
        while True:
            with spending(self._strategy._native, Activity.DATA):
                batches = iter(loader) if batches is None else batches
                batch = next(batches, END)
            if batch is END:
                return
            yield batch

    def begin_padding(self) -> None:
        """Until a model trains on it, an iteration may be one rank's own affair, and asks no other."""
        if self._padding and not self.is_padding and self._unagreed is not END:
            self.is_padding = True
            self._padding.agree(self._unagreed)
            self._unagreed = END

    def _train(self, loader: Any) -> Iterator[Any]:
        strategy = self._strategy
        shares = getattr(loader.batch_sampler, "shares", None) if loader is not self._source else None
        try:
            for number, (batch, is_stand_in) in enumerate(self._deal(self._timed(loader))):
                share = shares.share(number) if shares is not None else 0 if is_stand_in else None
                strategy._loader, strategy._share, strategy._given_weight = self, share, None
                with contextlib.ExitStack() as stack:
                    for model in list(hooks) if share == 0 else ():
                        stack.enter_context(stand_in.replaying(model))
                    yield batch
        finally:
            self.is_padding, self._unagreed = False, END
            if strategy._loader is self:
                strategy._loader = strategy._share = None

    def _deal(self, batches: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
        padding = self._padding
        if not padding:
            yield from ((batch, False) for batch in batches)
            return
        batch = next(batches, END)
        self.is_padding = batch is END and bool(hooks) and not any(map(ddp.has_joined, hooks))
        while padding.agree(batch) if self.is_padding else batch is not END:
            self._unagreed = END if self.is_padding else batch
            yield padding.take(batch), batch is END
            batch = END if batch is END else next(batches, END)
