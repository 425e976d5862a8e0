"""Compressed gradients and a launch that works anywhere, for PyTorch Lightning."""

import importlib as _importlib
import typing as _typing

from lightning_cgx._backend import groups as _groups
from lightning_cgx._backend import library as _library
from lightning_cgx._backend.collectives import all_reduce
from lightning_cgx._backend.library import library_path
from lightning_cgx._plain import register_hook

if _typing.TYPE_CHECKING:
    from lightning_cgx._pytorch import CgxEnvironment, CgxShardedStrategy, CgxStrategy

__all__ = [
    "CgxEnvironment",
    "CgxShardedStrategy",
    "CgxStrategy",
    "all_reduce",
    "library_path",
    "register_hook",
]

_library.load()
_groups.register()


def __getattr__(name: str) -> type:
    # Importing Lightning takes seconds, and plain PyTorch users need not have it.
    if name in ("CgxEnvironment", "CgxShardedStrategy", "CgxStrategy"):
        return getattr(_importlib.import_module("lightning_cgx._pytorch"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
