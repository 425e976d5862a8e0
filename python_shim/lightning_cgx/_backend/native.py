"""The type of the C++ library's objects."""

from typing import Any, Protocol


class Native(Protocol):
    """strategy/bindings.cpp has the methods of each."""

    def __getattr__(self, name: str) -> Any: ...
