"""New virtual environments, and the commands that a user runs in them."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
OUR_PACKAGES = Path(sysconfig.get_path("purelib"))

USE = """
import sys, torch, torch.distributed as dist
if torch.__version__ < "2.14":
    import lightning_cgx  # older versions do not look for the backend's entry point
dist.init_process_group("cgx", store=dist.HashStore(), rank=0, world_size=1)
import cgx_utils, lightning_cgx, torch_cgx
from lightning_cgx._backend.info import report
assert lightning_cgx.library_path().startswith(sys.prefix)
packed = torch.ops.cgx.quantize(torch.full((999,), 3.0), 4, 512, "minmax", 0)
assert torch.ops.cgx.dequantize(packed, 999, torch.float32).eq(3).all()
print(report())
"""


def run(*command, cwd, env=None, check=True):
    """A variable that `env` gives as None is left out."""
    variables = dict(os.environ, PYTHONPATH=None, CMAKE_ARGS=None, VIRTUAL_ENV=None, CONDA_PREFIX=None)
    variables |= {"CGX_CUDA": "OFF", "CGX_MPI": "OFF"}  # few tests need the companions
    if shutil.which("ccache"):  # the builds differ only in how they are started
        variables |= {f"CMAKE_{language}_COMPILER_LAUNCHER": "ccache" for language in ("CXX", "CUDA")}
    variables = {name: str(value) for name, value in (variables | (env or {})).items() if value is not None}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


class Environment:
    """A virtual environment. With `has_torch`, the packages that run these tests count as installed in it."""

    def __init__(self, prefix, has_torch=True):
        run(sys.executable, "-m", "venv", "--without-pip", prefix, cwd=prefix.parent)
        self.prefix = prefix
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
        if has_torch:
            (self.packages / "installed.pth").write_text(str(OUR_PACKAGES))
        else:
            (self.packages / "pip").symlink_to(OUR_PACKAGES / "pip")

    def python(self, *arguments, **options):
        return run(self.prefix / "bin/python", *arguments, **{"cwd": self.prefix, **options})

    def pip(self, *arguments, **options):
        return self.python("-m", "pip", *arguments, **options)

    def installed(self):
        return dict(path.stem.split("-") for path in self.packages.glob("*.dist-info"))

    def check_works(self):
        assert (self.packages / "lightning_cgx/py.typed").exists()
        return self.python("-c", USE).stdout

    def check_trains(self):
        """On two processes, away from the checkout."""
        example = shutil.copy(CHECKOUT / "examples/language_model.py", self.prefix)
        result = self.python(example, "--steps", "10")
        assert "fewer bytes" in result.stdout + result.stderr
