"""The vector paths that this processor lacks, under emulation."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.codec import GOLDEN, digest
from support.requirements import require

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates on x86")]

ROOT = Path(__file__).parents[2]
SOURCES = [f"ops/codec/{name}.cpp" for name in ("combine", "message", "scalar", "scales", "settings")]
SOURCES += ["tests/codec/cases.cpp", "tests/codec/processors/check.cpp"]
# Without optimisation or unrolling, these build in seconds.
FLAGS = ["-std=c++20", "-O0", "-I.", "-ffp-contract=off", "-DCGX_SANITIZED"]


def build(compiler, kernels, flags, directory):
    def compile_one(source):
        target = directory / f"{Path(source).stem}.o"
        cache = ["ccache"] if shutil.which("ccache") else []
        subprocess.run(
            [*cache, compiler, *FLAGS, *flags, "-c", source, "-o", target], cwd=ROOT, check=True, timeout=240
        )
        return target

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, [kernels, *SOURCES]))
    subprocess.run([compiler, "-static", *objects, "-o", directory / "check"], check=True, timeout=60)
    return directory / "check"


def expect_agreement(*command):
    lines = "".join(bytes.fromhex(golden["packed"]).hex(" ") + "\n" for golden in GOLDEN)
    result = subprocess.run(command, input=lines.encode(), stdout=subprocess.PIPE, check=True, timeout=240)
    decoded = torch.frombuffer(bytearray(result.stdout), dtype=torch.float32)
    digests = [digest(values) for values in decoded.split([golden["numel"] for golden in GOLDEN])]
    assert digests == [golden["torch.float32"] for golden in GOLDEN]


def test_neon(tmp_path):
    compiler = "aarch64-linux-gnu-g++"
    require(shutil.which(compiler) and shutil.which("qemu-aarch64"), f"{compiler} and qemu-user")
    program = build(compiler, "ops/codec/vector/neon.cpp", ["-DCGX_KERNELS=kNeonKernels"], tmp_path)
    expect_agreement("qemu-aarch64", program)


def test_avx512(tmp_path):
    if torch.ops.cgx._vector_path() == "avx512":
        pytest.skip("the other tests run it on this processor")
    require(shutil.which("g++") and torch.ops.cgx._vector_path() == "avx2", "g++ and AVX2")
    flags = ["-DCGX_KERNELS=kAvx512Kernels", "-mavx2", "-mfma", "-mf16c", "-w", "-Wno-psabi"]
    expect_agreement(build("g++", "tests/codec/processors/emulated_avx512.cpp", flags, tmp_path))
