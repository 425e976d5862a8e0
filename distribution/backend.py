"""setuptools' build backend, with the build requirements that depend on the user's machine."""

import os
import shutil
import subprocess
from pathlib import Path

from setuptools.build_meta import *  # noqa: F403

from build_adapter import Torch
from installer import DRY_RUN, Installer


def _requirements(config_settings: object = None) -> list[str]:
    if DRY_RUN in os.environ:
        return []
    torch = Torch.importable() or Installer().wanted_torch()
    return [
        *([f"torch=={torch}"] if isinstance(torch, str) else []),
        *([] if _has_tool("cmake", (3, 22)) else ["cmake>=3.22"]),
        *([] if _has_tool("ninja", (1, 10)) else ["ninja>=1.10"]),
        *_cuda_compiler_for(torch),
    ]


get_requires_for_build_wheel = get_requires_for_build_editable = _requirements


def _has_tool(name: str, oldest: tuple[int, int]) -> bool:
    # Run, not just found: isolation breaks a tool that pip put into the user's environment.
    try:
        words = subprocess.run([name, "--version"], capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return False
    version = next((word for word in words if word[0].isdigit()), "0.0")
    return tuple(map(int, version.split(".")[:2])) >= oldest


def _cuda_compiler_for(torch: Torch | str) -> list[str]:
    """NVIDIA offers nvcc as a Python package from CUDA 13 on. For an older CUDA, CMake says what to do."""
    is_off = os.environ.get("CGX_CUDA", "").strip().upper() in ("OFF", "0", "NO", "FALSE")
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    if is_off or os.environ.get("CUDACXX") or shutil.which("nvcc") or Path(toolkit, "bin/nvcc").exists():
        return []
    compiler = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]"
    if isinstance(torch, str):  # it is installed together with this, and so decides the version
        return [] if "+cpu" in torch else [compiler]
    return [f"{compiler}=={torch.cuda}.*"] if torch.cuda and not torch.cuda.startswith("12.") else []
