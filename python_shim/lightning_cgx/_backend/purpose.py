"""Says in errors what a collective was for, and where the program asked for it."""

import contextlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

import torch

_LIBRARIES = (
    "torch",
    "torchmetrics",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning_utilities",
    "lightning_cgx",
)


@contextlib.contextmanager
def purpose(text: str, kind: str = "") -> Iterator[None]:
    """Calls with a `kind` match only calls of the same kind."""
    torch.ops.cgx._begin_purpose(text, kind)
    try:
        yield
    finally:
        torch.ops.cgx._end_purpose()


def users_call(frames: Iterable[tuple[FrameType, int]] | None = None) -> tuple[str, str]:
    """Returns the program's innermost line and the function that it called, or two empty strings.

    `frames` go from the innermost outwards, and are the caller's by default.
    """
    callee = ""
    for frame, line in frames or traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
            return f"{frame.f_code.co_filename}:{line}", callee
        if not frame.f_code.co_name.startswith(("_", "wrap", "decorate")):
            callee = frame.f_code.co_name
    return "", ""
