"""Compressed gradients and a launch that works anywhere, for PyTorch Lightning."""

from lightning_cgx import _library
from lightning_cgx._library import library_path

_library.load()

__all__ = ["library_path"]
