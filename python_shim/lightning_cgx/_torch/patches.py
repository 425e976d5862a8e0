"""Wraps methods of single objects, for a while."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


def lookup(owner: Any, path: str) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), owner)


class _Patch(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader worker may be sent the Trainer, and has no use for the run's state.
        return functools.partial, self.args


class Patches(contextlib.ExitStack):
    """The wrappers are removed by `close()`, or at the end of a `with`."""

    def wrap(self, owner: Any, path: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is called with the method, and then with its arguments."""
        owner_path, _, name = path.rpartition(".")
        owner = lookup(owner, owner_path)
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, _Patch(wrapper, getattr(owner, name)))
