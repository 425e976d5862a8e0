"""The type of the C++ library's objects."""

from collections.abc import Callable
from typing import Any, Protocol


class Native(Protocol):
    """strategy/bindings.cpp has the methods of each."""

    def __getattr__(self, name: str) -> Callable[..., Any]: ...
