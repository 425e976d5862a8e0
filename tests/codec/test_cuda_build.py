"""What can be checked of the CUDA library without a GPU. cuda_emulation_test.cpp checks its results."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import lightning_cgx
from support.requirements import require

COMPANION = Path(lightning_cgx.library_path()).with_name("libcgx_cuda.so")


@pytest.mark.parametrize("op", ["cgx::quantize", "cgx::dequantize"])
def test_the_ops_have_cuda_kernels(op):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(op, "CUDA")


def test_the_library_loads_without_a_driver_a_toolkit_or_torch():
    require(COMPANION.exists(), "a build with CUDA")
    assert hasattr(ctypes.CDLL(str(COMPANION)), "cgx_cuda_driver")
    needed = subprocess.check_output(["readelf", "--dynamic", COMPANION], text=True, timeout=60)
    assert not re.search(r"\[lib(cuda|c10|torch)", needed)


def test_torch_has_the_function_that_gives_the_kernels_their_stream():
    require(torch.version.cuda, "a CUDA build of torch")
    assert hasattr(ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream")


def architectures_for(wanted, directory):
    require(shutil.which("cmake"), "cmake")
    script = directory / "script.cmake"
    script.write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        include("{Path(__file__).parents[2]}/cmake/cuda_architectures.cmake")
        cgx_cuda_architectures("{wanted}" result)
        message(STATUS "${{result}}")""")
    return subprocess.run(["cmake", "-P", script], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("", "75-real;80-real;86-real;90-real;90-virtual"),
        ("8.0;9.0a 12.0+PTX", "80-real;90a-real;120-real;120-virtual"),
        ("6.1 Hopper 9.0", "90-real;90-virtual"),
    ],
)
def test_torch_cuda_arch_list_chooses_the_architectures(wanted, expected, tmp_path):
    assert architectures_for(wanted, tmp_path).stdout == f"-- {expected}\n"


@pytest.mark.parametrize("wanted", ["sm_80", "6.1"])
def test_an_unusable_architecture_list_is_refused(wanted, tmp_path):
    result = architectures_for(wanted, tmp_path)
    assert result.returncode != 0 and f"'{wanted}'" in result.stderr
