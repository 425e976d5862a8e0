"""Builds the C++ libraries with CMake, for the user's torch. distribution/backend.py has chosen that."""

import importlib.metadata
import os
import shlex
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent
sys.path.insert(0, str(SOURCE / "distribution"))

import build_adapter  # noqa: E402
from build_adapter import Torch  # noqa: E402
from installer import UNKNOWN_TORCH, Installer  # noqa: E402


def torches() -> list[Torch]:
    if listed := os.environ.get("LIGHTNING_CGX_TORCHES"):  # by distribution/make-wheel
        return [Torch.at(Path(each)) for each in listed.split(os.pathsep)]
    torch = Torch.importable() or Installer().installed_torch()
    if torch is None:
        raise SystemExit(UNKNOWN_TORCH.format(""))
    return [torch]


def cuda_options(torch: Torch) -> list[str]:
    # Without the kernels the install would succeed, and the job fail at its first tensor on a GPU.
    options = ["-DCGX_CUDA=ON"] if torch.cuda and not os.environ.get("CGX_CUDA") else []
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        options += [
            f"-DCGX_PACKAGED_NVCC={each.locate()}" for each in package.files or [] if each.name == "nvcc"
        ]
    return options


def keep_adapter_sources(whole: Path, destination: Path) -> None:
    """`whole` is a file that includes all of the adapter's."""
    names = [line.split('"')[1] for line in whole.read_text().splitlines()]
    for part in {name.partition("/")[0] for name in names} | {"base"}:
        names += [str(header.relative_to(SOURCE)) for header in (SOURCE / part).rglob("*.h")]
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(SOURCE / name, destination / name)
    shutil.copy(whole, destination)
    shutil.copy(build_adapter.__file__, destination)


class BuildWithCMake(build_ext):
    def run(self) -> None:
        first, *others = torches()
        package = Path(self.get_ext_fullpath("lightning_cgx.libcgx_core")).resolve().parent
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(min(8, len(os.sched_getaffinity(0))))
        # Never reused: CMake would remember tools that vanish with the installer's environment.
        with tempfile.TemporaryDirectory(prefix="build-", dir=SOURCE) as build:
            options = ["-GNinja", *cuda_options(first), *shlex.split(os.environ.get("CMAKE_ARGS", ""))]
            options += ["-DCGX_UNITY=ON", f"-DCGX_TORCH_DIR={first.directory}", f"-DCGX_OUTPUT_DIR={package}"]
            self.spawn(["cmake", "-S", str(SOURCE), "-B", build, *options])
            self.spawn(["cmake", "--build", build, "--target", "cgx_libraries", "--parallel", jobs])
            if not self.editable_mode:  # a checkout has `make build`
                keep_adapter_sources(Path(build, "adapter.cpp"), package / "_adapter")
        with ThreadPoolExecutor(int(jobs)) as pool:
            list(pool.map(lambda torch: build_adapter.build(torch, package), others))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]  # the libraries use no symbol of Python's


setup(
    ext_modules=[Extension("lightning_cgx.libcgx_core", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForAnyPython},
)
