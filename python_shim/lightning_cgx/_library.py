"""Finds the C++ library, checks that it was built for this torch, and loads it."""

import importlib.metadata
import json
import shlex
import sys
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).resolve().parent


def library_path() -> str:
    """Returns the path of the C++ library, for ``torch.ops.load_library``."""
    return str(_PACKAGE / "libcgx.so")


def build_record() -> dict[str, Any]:
    """Returns what the build wrote down about itself."""
    record = _PACKAGE / "_build.json"
    if not (record.exists() and Path(library_path()).exists()):
        raise ImportError(f"lightning-cgx's library is not built in {_PACKAGE}. Run:\n  {rebuild_command()}")
    return json.loads(record.read_text())


def rebuild_command() -> str:
    """Returns the shell command that builds this installation again, for the torch now installed."""
    checkout = _PACKAGE.parents[1]
    if (checkout / "CMakeLists.txt").exists() and _PACKAGE.parent.name == "python_shim":
        return shlex.join(["make", "-C", str(checkout), "build", f"VENV={sys.prefix}"])
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps", "--no-cache-dir"]
    source = _installed_from()
    return f"{shlex.join(pip)} {shlex.quote(source) if source else '<directory or git URL of the source>'}"


def _installed_from() -> str | None:
    """Returns the source that the installer recorded (PEP 610), unless that was a wheel."""
    for distribution in importlib.metadata.distributions(name="lightning-cgx", path=[str(_PACKAGE.parent)]):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if vcs := origin.get("vcs_info"):
            return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
        if origin and not origin["url"].endswith(".whl"):
            return origin["url"]
    return None


def uses_cuda(record: dict[str, Any]) -> bool:
    return "cuda" in record["companions"] and torch.version.cuda is not None


def _fits_installed_torch(record: dict[str, Any]) -> bool:
    # torch promises no stable C++ interface for backends, even between patch releases. Its CPU and CUDA
    # builds of one release share theirs, but our kernels must use the same major version of CUDA as torch.
    if record["torch"].partition("+")[0] != torch.__version__.partition("+")[0]:
        return False
    if uses_cuda(record):
        return record["torch_cuda"].partition(".")[0] == str(torch.version.cuda).partition(".")[0]
    return True


def load() -> None:
    record = build_record()
    if not _fits_installed_torch(record):
        raise ImportError(
            f"lightning-cgx was built for torch {describe_torch(record['torch'], record['torch_cuda'])}, "
            f"but torch {describe_torch(torch.__version__, torch.version.cuda)} is installed. "
            f"Rebuild it:\n  {rebuild_command()}"
        )
    torch.ops.load_library(library_path())


def describe_torch(version: str, cuda: str | None) -> str:
    return f"{version} (CUDA {cuda})" if cuda else f"{version} (CPU)"
