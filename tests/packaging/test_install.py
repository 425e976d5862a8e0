"""Installs the project as its users do, each time into a new environment, and uses it there."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch

from lightning_cgx import _library
from support.requirements import require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CHECKOUT = Path(__file__).resolve().parents[2]

USE = """
import sys, torch, torch.distributed as dist
if torch.__version__ < "2.14":
    import lightning_cgx  # older versions do not look for the backend's entry point
dist.init_process_group("cgx", store=dist.HashStore(), rank=0, world_size=1)
import cgx_utils, lightning_cgx, torch_cgx
from lightning_cgx._info import report
assert lightning_cgx.library_path().startswith(sys.prefix)
packed = torch.ops.cgx.quantize(torch.full((999,), 3.0), 4, 512, "minmax", 0)
assert torch.ops.cgx.dequantize(packed, 999, torch.float32).eq(3).all()
print(report())
"""


def run(*command, cwd, env=None, check=True):
    variables = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CMAKE_ARGS")
    }
    variables |= {"CGX_CUDA": "OFF", "CGX_MPI": "OFF"}  # one test builds the companions
    if shutil.which("ccache"):  # the builds differ only in how they are started
        variables |= {f"CMAKE_{language}_COMPILER_LAUNCHER": "ccache" for language in ("CXX", "CUDA")}
    variables |= env or {}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


class Environment:
    """A virtual environment. With `has_torch`, the packages that run these tests count as installed in it."""

    def __init__(self, prefix, has_torch=True):
        run(sys.executable, "-m", "venv", "--without-pip", prefix, cwd=prefix.parent)
        self.prefix = prefix
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
        ours = Path(sysconfig.get_path("purelib"))
        if has_torch:
            (self.packages / "installed.pth").write_text(str(ours))
        else:
            (self.packages / "pip").symlink_to(ours / "pip")

    def python(self, *arguments, **options):
        return run(self.prefix / "bin/python", *arguments, **{"cwd": self.prefix, **options})

    def pip(self, *arguments, **options):
        return self.python("-m", "pip", *arguments, **options)

    def check_works(self):
        installed = [path.name for path in self.packages.glob("*.dist-info")]
        assert installed == [f"lightning_cgx-{_library.build_record()['version']}.dist-info"]
        report = self.python("-c", USE).stdout
        assert f"built for torch    {torch.__version__}" in report
        return report

    def refusal_when_built_for(self, version):
        record = self.packages / "lightning_cgx/_build.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"torch": version}))
        (self.packages / "lightning_cgx/libcgx.so").write_text("loading this would be another error")
        return self.python("-c", "import lightning_cgx", check=False).stderr


@pytest.fixture
def source(tmp_path):
    require((CHECKOUT / ".git").exists(), "a git checkout")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).stdout
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def test_install_from_a_directory_and_rebuild_for_another_torch(source, tmp_path):
    environment = Environment(tmp_path / "an environment")
    environment.pip("install", ".", cwd=source)

    refusal = environment.refusal_when_built_for("2.10.99")
    assert "built for torch 2.10.99" in refusal
    assert f"but torch {torch.__version__}" in refusal
    run(*shlex.split(refusal.splitlines()[-1]), cwd=tmp_path)
    shutil.rmtree(source)
    environment.check_works()


def test_install_from_git(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run("git", *identity, *command, cwd=source)
    environment = Environment(tmp_path / "environment")
    environment.pip("install", f"git+{source.as_uri()}")
    environment.check_works()
    assert f"git+{source.as_uri()}@" in environment.refusal_when_built_for("2.10.99")


def test_a_wheel_built_from_the_source_archive(source, tmp_path):
    builder, user = Environment(tmp_path / "builder"), Environment(tmp_path / "user")
    builder.python("-c", f"from setuptools.build_meta import *; build_sdist({str(tmp_path)!r})", cwd=source)
    builder.pip(
        *("wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", tmp_path, *tmp_path.glob("*.tar.gz")),
        env={"CGX_CUDA": "AUTO", "CGX_MPI": "AUTO"},
    )
    (wheel,) = tmp_path.glob("lightning_cgx-*-py3-none-linux_*.whl")
    user.pip("install", wheel)
    report = user.check_works()
    for companion, line in {"mpi": "Open MPI", "cuda": "built with CUDA"}.items():
        assert line in report or companion not in _library.build_record()["companions"]


def torch_files(version):
    """Enough of a torch for an installer to plan with."""
    return {
        "torch/__init__.py": "",
        f"torch-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
        f"torch-{version}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"torch-{version}.dist-info/RECORD": "",
    }


@pytest.mark.parametrize(("on_python_path", "pinned"), [(None, "99.0.0"), ("2.11.0a0+site", "2.11.0a0")])
def test_the_torch_built_for_is_the_one_required(source, tmp_path, on_python_path, pinned):
    with zipfile.ZipFile(tmp_path / "torch-99.0.0-py3-none-any.whl", "w") as newest:
        for name, text in torch_files("99.0.0").items():
            newest.writestr(name, text)
    for name, text in (torch_files(on_python_path) if on_python_path else {}).items():
        (tmp_path / "module" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "module" / name).write_text(text)

    plan = Environment(tmp_path / "environment", has_torch=False).pip(
        *("install", "--quiet", "--dry-run", "--no-deps", "--report", "-", "--find-links", tmp_path, source),
        env={"PYTHONPATH": str(tmp_path / "module")},
    )
    assert f"torch=={pinned}" in json.loads(plan.stdout)["install"][0]["metadata"]["requires_dist"]
