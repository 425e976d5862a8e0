"""Wraps methods of single objects, for a while."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any


def lookup(owner: object, path: str) -> Any:  # noqa: ANN401
    return operator.attrgetter(path)(owner) if path else owner


def assign(owner: object, path: str, value: object) -> None:
    owner_path, _, name = path.rpartition(".")
    setattr(lookup(owner, owner_path), name, value)


class _Patch(functools.partial[object]):
    def __reduce__(self) -> tuple[object, ...]:
        # A spawned loader worker may be sent the Trainer, and has no use for the run's state.
        return functools.partial, self.args


class Patches(contextlib.ExitStack):
    """The wrappers are removed by `close()`, or at the end of a `with`."""

    def set(self, owner: object, path: str, value: object) -> None:
        self.callback(assign, owner, path, lookup(owner, path))
        assign(owner, path, value)

    def wrap(self, owner: object, path: str, wrapper: Callable[..., object]) -> None:
        """`wrapper` is called with the method, and then with its arguments."""
        owner_path, _, name = path.rpartition(".")
        owner = lookup(owner, owner_path)
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, _Patch(wrapper, getattr(owner, name)))
