"""Finds the adapter that was built for this torch, and loads it. It brings the core with it."""

import json
import re
import shlex
import sys
from pathlib import Path
from typing import TypedDict

import torch
from torch.torch_version import TorchVersion

_PACKAGE = Path(__file__).resolve().parents[1]
_OLDEST_TORCH = "2.7"


def library_path() -> str:
    """Returns the path of the C++ library, for ``torch.ops.load_library``."""
    # torch promises no stable C++ interface for backends, even between patch releases. The CPU and CUDA
    # builds of one release share theirs. Builds of a pre-release may differ only in the commit after the "+".
    release = re.sub(r"^([\d.]+)\+.*", r"\1", torch.__version__)
    return str(_PACKAGE / f"libcgx_torch{release}.so")


def releases() -> list[str]:
    """Returns the releases of torch that there are adapters for."""
    names = (path.stem.removeprefix("libcgx_torch") for path in _PACKAGE.glob("libcgx_torch*.so"))
    return sorted(names, key=TorchVersion)


class BuildRecord(TypedDict):
    """What the build wrote down about itself."""

    version: str
    compiler: str
    cuda_compiler: str
    companions: list[str]


def build_record() -> BuildRecord:
    return json.loads((_PACKAGE / "_build.json").read_text())


def _build_command() -> str:
    script = _PACKAGE / "_adapter/build_adapter.py"
    if script.exists():
        return shlex.join([sys.executable, str(script)])
    return shlex.join(["make", "-C", str(_PACKAGE.parents[1]), "build", f"VENV={sys.prefix}"])


def load() -> None:
    if torch.__version__ < f"{_OLDEST_TORCH}.dev0":
        raise ImportError(
            f"lightning-cgx needs torch {_OLDEST_TORCH} or newer, and this is {describe_torch()}"
        )
    if not Path(library_path()).exists():
        state = f"was built for torch {', '.join(releases())}" if releases() else "is not built"
        raise ImportError(
            f"lightning-cgx {state}, but torch {describe_torch()} is installed. "
            f"This builds it for that release, with a C++20 compiler:\n  {_build_command()}"
        )
    kernels, theirs = build_record()["cuda_compiler"], torch.version.cuda
    if kernels and theirs and int(kernels.partition(".")[0]) > int(theirs.partition(".")[0]):
        raise ImportError(
            f"lightning-cgx's kernels were built with CUDA {kernels}, and need a newer driver than torch "
            f"{describe_torch()} does. Install a torch for CUDA {kernels.partition('.')[0]}, or build "
            "lightning-cgx again from its source:\n"
            "  pip install --force-reinstall --no-deps --no-cache-dir <its source>"
        )
    torch.ops.load_library(library_path())


def describe_torch() -> str:
    return f"{torch.__version__} ({f'CUDA {torch.version.cuda}' if torch.version.cuda else 'CPU'})"
