"""Builds the C++ libraries with CMake, for the torch that the user already has."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent
ANY_TORCH = "torch>=2.10"

# Does not import torch, which takes seconds.
FIND_TORCH = """
import importlib.metadata, importlib.util, json
directory, = importlib.util.find_spec("torch").submodule_search_locations
print(json.dumps([directory, importlib.metadata.version("torch")]))
"""


class Torch(NamedTuple):
    directory: str
    version: str


def torch_of(python: str, environment: dict[str, str]) -> Torch | None:
    found = subprocess.run([python, "-c", FIND_TORCH], env=environment, capture_output=True, text=True)
    return Torch(*json.loads(found.stdout.splitlines()[-1])) if found.returncode == 0 else None


def users_python() -> tuple[str, dict[str, str]]:
    """Returns the interpreter and the variables that the user started the installer with.

    An installer isolates a build by replacing both. It is our parent process, and still shows the originals.
    """
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in hiding}
    installer = Path("/proc", str(os.getppid()))
    try:
        program = os.fsdecode((installer / "cmdline").read_bytes()).partition("\0")[0]
        entries = os.fsdecode((installer / "environ").read_bytes()).split("\0")
        directory = (installer / "cwd").readlink()
    except OSError:
        return sys.executable, environment
    original = dict(entry.partition("=")[::2] for entry in entries)
    environment |= {name: original[name] for name in hiding if name in original}
    if not Path(program).name.startswith("python"):  # such as uv, which installs into the active environment
        prefix = original.get("VIRTUAL_ENV") or original.get("CONDA_PREFIX") or ".venv"
        program = f"{prefix}/bin/python"
    python = shutil.which(str(directory / program) if "/" in program else program, path=original.get("PATH"))
    return python or sys.executable, environment


def has_tool(name: str, oldest: tuple[int, int]) -> bool:
    # Run, not just found: isolation breaks a tool that pip put into the user's environment.
    try:
        words = subprocess.run([name, "--version"], capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return False
    version = next((word for word in words if word[0].isdigit()), "0.0")
    return tuple(map(int, version.split(".")[:2])) >= oldest


class BuildWithCMake(build_ext):
    def run(self) -> None:
        if TORCH is None:
            raise SystemExit(f"lightning-cgx is built for a particular torch. Install '{ANY_TORCH}' first.")
        package = Path(self.get_ext_fullpath("lightning_cgx.libcgx")).resolve().parent
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(min(8, len(os.sched_getaffinity(0))))
        # Never reused: CMake would remember tools that vanish with the installer's environment.
        with tempfile.TemporaryDirectory(prefix="build-", dir=SOURCE) as build:
            options = ["-GNinja", "-DCGX_UNITY=ON", *shlex.split(os.environ.get("CMAKE_ARGS", ""))]
            options += [f"-DCGX_TORCH_DIR={TORCH.directory}", f"-DCGX_OUTPUT_DIR={package}"]
            self.spawn(["cmake", "-S", str(SOURCE), "-B", build, *options])
            self.spawn(["cmake", "--build", build, "--target", "cgx_libraries", "--parallel", jobs])


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]  # the libraries use no symbol of Python's


# The build's own interpreter sees a torch without isolation, or once `setup_requires` has brought one.
TORCH = torch_of(sys.executable, dict(os.environ)) or torch_of(*users_python())

setup(
    setup_requires=[
        *([] if TORCH else [ANY_TORCH]),
        *([] if has_tool("cmake", (3, 22)) else ["cmake>=3.22"]),
        *([] if has_tool("ninja", (1, 10)) else ["ninja>=1.10"]),
    ],
    # The pin leaves the user's torch in place, and where there is none brings the one built for.
    install_requires=[
        f"torch=={TORCH.version.partition('+')[0]}" if TORCH else ANY_TORCH,
        "filelock",
        "lightning>=2.6",
    ],
    ext_modules=[Extension("lightning_cgx.libcgx", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForAnyPython},
)
