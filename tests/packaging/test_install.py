"""Installs the project from its source as users do, each time into a new environment, and uses it there."""

import importlib.metadata
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import uv
from venvs import CHECKOUT, OUR_PACKAGES, Environment, run

from support.requirements import require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

RELEASE = importlib.metadata.version("torch")
NEWEST = "99.0.0"
UV = uv.find_uv_bin()


@pytest.fixture
def source(tmp_path):
    require((CHECKOUT / ".git").exists(), "a git checkout")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).stdout
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, tmp_path / "source" / name)
    return tmp_path / "source"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """The variables for a small index. Its torch RELEASE leads to the real one; its NEWEST is unusable."""
    directory = tmp_path_factory.mktemp("index")
    wheels = {
        ("torch", RELEASE): {"real.pth": str(OUR_PACKAGES)},
        ("torch", NEWEST): {
            "torch/__init__.py": "",
            "torch/version.py": f"__version__ = '{NEWEST}'\ncuda = None",
        },
        ("lightning", NEWEST): {},
        ("numpy", NEWEST): {},
    }
    for (name, version), files in wheels.items():
        listing = f"{name}-{version}.dist-info"
        files[f"{listing}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        files[f"{listing}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        files[f"{listing}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{listing}/RECORD"])
        with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)
    run(sys.executable, "-m", "pip", "download", "--no-deps", "setuptools", "cmake", "ninja", cwd=directory)
    (directory / "uv.toml").write_text(f'no-index = true\nfind-links = ["{directory}"]\nno-cache = true\n')
    return {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": directory, "UV_CONFIG_FILE": directory / "uv.toml"}


def test_from_git_beside_the_torch_that_is_there(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run("git", *identity, *command, cwd=source)
    environment = Environment(tmp_path / "an environment")
    environment.pip("install", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    assert list(environment.installed()) == ["lightning_cgx"]
    environment.check_works()
    environment.check_trains()


@pytest.mark.parametrize(
    ("before", "command"),
    [
        (None, "pip install torch=={release} {source}"),
        (NEWEST, "pip install --quiet -r requirements.txt"),
        (RELEASE, "uv pip install --python {prefix} {source}"),
        (NEWEST, "uv pip install -q --python={prefix}/bin/python -r requirements.txt"),
    ],
)
def test_it_is_built_for_the_torch_that_the_user_chose(source, tmp_path, index, before, command):
    environment = Environment(tmp_path / "environment", has_torch=False)
    if before:
        environment.pip("install", f"torch=={before}", env=index)
    (tmp_path / "requirements.txt").write_text(f"torch<{NEWEST}\n./source\n")
    installer, *arguments = command.format(release=RELEASE, source=source, prefix=environment.prefix).split()
    program = [UV] if installer == "uv" else [environment.prefix / "bin/python", "-m", "pip"]
    run(*program, *arguments, cwd=tmp_path, env=index)
    assert environment.installed()["torch"] == RELEASE
    environment.check_works()


def test_in_a_project_of_uv(source, tmp_path, index):
    project = tmp_path / "project"
    run(UV, "init", "--bare", "--python", sys.executable, project, cwd=tmp_path, env=index)
    for command in (["add", f"torch=={RELEASE}", source], ["sync"]):
        shutil.rmtree(project / ".venv", ignore_errors=True)
        environment = Environment(project / ".venv", has_torch=False)
        run(UV, *command, cwd=project, env=index)
        assert environment.installed()["torch"] == RELEASE
        environment.check_works()


@pytest.mark.parametrize("command", ["wheel --no-deps", "install --no-deps"])
def test_it_stops_where_no_torch_can_be_known(source, tmp_path, index, command):
    environment = Environment(tmp_path / "environment", has_torch=False)
    result = environment.pip(*command.split(), source, env=index, check=False)
    assert result.returncode != 0 and "Install torch first" in result.stderr


def test_a_torch_that_is_too_old_is_named_and_stays(source, tmp_path, index):
    """As a cluster's module provides it."""
    files = {
        "torch/__init__.py": "",
        "torch/version.py": "__version__ = '2.6.0a0+site'\ncuda = None",
        "torch-2.6.0a0.dist-info/METADATA": "Metadata-Version: 2.1\nName: torch\nVersion: 2.6.0a0\n",
    }
    for name, text in files.items():
        (tmp_path / "module" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "module" / name).write_text(text)
    environment = Environment(tmp_path / "environment", has_torch=False)
    result = environment.pip("install", source, env=index | {"PYTHONPATH": tmp_path / "module"}, check=False)
    assert "needs torch 2.7 or newer" in result.stderr and "2.6.0a0+site" in result.stderr
    assert not environment.installed()


def test_a_cuda_build_of_torch_gets_the_kernels_or_an_error(source, tmp_path):
    require(torch.version.cuda and not torch.version.cuda.startswith("12."), "a torch for CUDA 13")
    environment = Environment(tmp_path / "environment")
    refusal = environment.pip("install", source, env={"CGX_CUDA": None, "CUDACXX": "false"}, check=False)
    assert "Cannot build the CUDA kernels" in refusal.stderr and "CGX_CUDA=OFF" in refusal.stderr

    path = os.pathsep.join(each for each in os.get_exec_path() if not Path(each, "nvcc").exists())
    no_nvcc = {"CGX_CUDA": None, "CUDACXX": None, "CUDA_HOME": tmp_path, "PATH": path}
    environment.pip("install", source, env=no_nvcc | {"TORCH_CUDA_ARCH_LIST": "8.0"})
    assert f"built with CUDA {torch.version.cuda}." in environment.check_works()
