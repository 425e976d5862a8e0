"""Finds and loads the C++ library."""

from pathlib import Path

import torch


def library_path() -> str:
    """Returns the path of the C++ library, for ``torch.ops.load_library``."""
    return str(Path(__file__).with_name("libcgx.so"))


def load() -> None:
    torch.ops.load_library(library_path())
