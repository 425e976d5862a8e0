"""Tells the C++ Account what only Python can see a rank do."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any


class Activity(enum.IntEnum):
    COMPUTE = 0
    DATA = 1
    GRADIENT_WAIT = 2
    EVALUATION = 4


@contextlib.contextmanager
def spending(native: Any, activity: Activity) -> Iterator[None]:
    """`native` is the run's C++ Strategy."""
    before = native.turn_to(activity)
    try:
        yield
    finally:
        native.turn_to(before)
