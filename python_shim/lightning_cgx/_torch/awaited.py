"""A number that is still on its way, in the form of a tensor. The host waits for it only if it is used."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only


class Awaited(torch.Tensor):
    def __new__(cls, like: torch.Tensor, _read: Callable[[], float | None]) -> "Awaited":
        return like.as_subclass(cls)

    def __init__(self, like: torch.Tensor, read: Callable[[], float | None]) -> None:
        self._like, self._read = like, read
        self._value: torch.Tensor | None = None

    def resolve(self) -> torch.Tensor:
        if self._value is None:
            number = self._read()
            self._value = self._like.new_full((), math.nan if number is None else number)
        return self._value

    def settle(self) -> None:
        """Waits now, so that no later use meets the fault of a run that has ended."""
        with contextlib.suppress(dist.DistBackendError):
            self.resolve()
        self._read = lambda: None

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if function is torch.Tensor.detach or (
            function is torch.Tensor.to and args[1:] == (args[0]._like.device,)
        ):
            return args[0]
        args, kwargs = tree_map_only(cls, cls.resolve, (args, kwargs or {}))
        return function(*args, **kwargs)
