"""The loader, the adapter's builder and CMake agree on which builds of torch share an adapter."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import lightning_cgx
from support.requirements import require

CHECKOUT = Path(__file__).parents[2]


def release_by_cmake(version, directory):
    require(shutil.which("cmake"), "cmake")
    for name in ("lib/libtorch_cpu.so", "include/torch/library.h"):
        (directory / name).parent.mkdir(parents=True)
        (directory / name).touch()
    (directory / "version.py").write_text(f"__version__ = '{version}'\ncuda = None\n")
    (directory / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(name NONE)
        include("{CHECKOUT}/cmake/torch.cmake")
        file(WRITE release "${{CGX_TORCH_RELEASE}}")""")
    command = ["cmake", "-S", directory, "-B", directory / "build", f"-DCGX_TORCH_DIR={directory}"]
    subprocess.run(command, check=True, timeout=60)
    return (directory / "release").read_text()


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("2.8.0", "2.8.0"),
        ("2.8.0+cu128", "2.8.0"),
        ("2.8.0a0+5228986c39", "2.8.0a0+5228986c39"),
        ("2.9.0.dev20250801+cpu", "2.9.0.dev20250801+cpu"),
    ],
)
def test_a_release_has_one_adapter_and_a_pre_release_one_for_each_build(
    version, release, monkeypatch, tmp_path
):
    builder = runpy.run_path(str(CHECKOUT / "distribution/build_adapter.py"))
    assert builder["Torch"](tmp_path, version, None).release == release
    assert release_by_cmake(version, tmp_path) == release
    monkeypatch.setattr(torch, "__version__", version)
    assert Path(lightning_cgx.library_path()).name == f"libcgx_torch{release}.so"
