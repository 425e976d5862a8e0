"""Uses the wheel that `make wheel` has written. CI also runs the smoke tests on it, with the oldest torch."""

import shlex
import zipfile
from pathlib import Path

import pytest
import torch
from venvs import CHECKOUT, Environment, run

import lightning_cgx
from support.requirements import require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture
def wheel():
    wheels = list(CHECKOUT.glob("dist/*.whl"))
    require(wheels, "a wheel from `make wheel`")
    return wheels[0]


def test_it_fits_any_cluster_and_pins_no_torch(wheel):
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl") and wheel.stat().st_size < 60e6
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert {f"lightning_cgx/libcgx_{part}.so" for part in ("core", "cuda", "mpi")} <= files.keys()
    assert not [name for name in files if ".libs/" in name]
    (metadata,) = (text for name, text in files.items() if name.endswith("/METADATA"))
    assert b"Requires-Dist: torch\n" in metadata


def test_one_command_builds_the_adapter_that_it_lacks(wheel, tmp_path):
    environment = Environment(tmp_path / "an environment")
    environment.pip("install", wheel, env={"PATH": ""})  # no compiler
    assert list(environment.installed()) == ["lightning_cgx"]
    adapter = Path(lightning_cgx.library_path()).name
    (environment.packages / "lightning_cgx" / adapter).unlink(missing_ok=True)

    refusal = environment.python("-c", "import lightning_cgx", check=False).stderr
    assert f"but torch {torch.__version__}" in refusal
    command = shlex.split(refusal.splitlines()[-1])
    assert "GCC 12 or newer" in run(*command, cwd=tmp_path, env={"CXX": "no-such-c++"}, check=False).stderr
    run(*command, cwd=tmp_path, env={"CXXFLAGS": "-O0"})  # which takes half the time
    report = environment.check_works()
    assert "built with CUDA 12" in report and "Open MPI" in report
    environment.check_trains()
    for pretence, fix in {
        "version.cuda = '11.8'": "a torch for CUDA 12",
        "__version__ = V('2.6.0')": "2.7 or newer",
    }.items():
        code = f"import torch; V = type(torch.__version__); torch.{pretence}; import lightning_cgx"
        assert fix in environment.python("-c", code, check=False).stderr

    environment.pip("uninstall", "--yes", "lightning-cgx")
    assert not list(environment.packages.rglob("*.so"))
