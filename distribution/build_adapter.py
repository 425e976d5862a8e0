"""Builds lightning-cgx's adapter for the torch that this Python has. It needs only a C++20 compiler.

An installation holds this script, with the adapter's sources, in lightning_cgx/_adapter. The core, the CUDA
kernels and the MPI transport need no torch, and stay as they are. CXX, CXXFLAGS and LDFLAGS are obeyed.
"""

import importlib.util
import os
import re
import runpy
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Torch(NamedTuple):
    directory: Path
    version: str
    cuda: str | None

    @property
    def release(self) -> str:
        """Names its adapter, as the package's loader expects. A pre-release keeps its commit."""
        return re.sub(r"^([\d.]+)\+.*", r"\1", self.version)

    @classmethod
    def at(cls, directory: Path) -> "Torch":
        facts = runpy.run_path(str(directory / "version.py"))
        return cls(directory, facts["__version__"], facts["cuda"])

    @classmethod
    def importable(cls) -> "Torch | None":
        """Does not import it, which takes seconds."""
        spec = importlib.util.find_spec("torch")
        return cls.at(Path(spec.origin).parent) if spec and spec.origin else None


def build(torch: Torch, package: Path) -> Path:
    """Returns the adapter, which it has put into `package`."""
    sources = package / "_adapter"
    adapter = package / f"libcgx_torch{torch.release}.so"
    # A wheel has lib/ and include/ inside the package. Conda has them in its prefix, and links to them.
    libraries = (torch.directory / "lib/libtorch_cpu.so").resolve().parent
    headers = libraries.parent / "include"

    def words(variable: str, default: str = "") -> list[str]:
        return shlex.split(os.environ.get(variable) or default)

    # Renamed once it is whole, as other processes may be importing the package.
    with tempfile.TemporaryDirectory(dir=package) as scratch:
        built = Path(scratch, adapter.name)
        command = [*words("CXX", "c++"), "-O1", *words("CXXFLAGS"), "-std=c++20", "-DNDEBUG", "-fPIC", "-I."]
        command += [f"-isystem{headers}", f"-isystem{headers}/torch/csrc/api/include", "adapter.cpp"]
        command += [*words("LDFLAGS"), "-shared", "-o", str(built), f"-L{package}", f"-L{libraries}"]
        command += ["-lcgx_core", "-ltorch_cpu", "-lc10", "-ldl", "-pthread"]
        command += ["-Wl,--no-undefined,-rpath,$ORIGIN:$ORIGIN/../torch/lib"]
        subprocess.run(command, cwd=sources, check=True)
        return built.replace(adapter)


def record(adapter: Path) -> None:
    """Tells the installer of the file, so that no upgrade leaves it behind beside another core."""
    packages = adapter.parents[1]
    for listing in packages.glob("lightning_cgx-*.dist-info/RECORD"):
        text = f"{listing.read_text()}{adapter.relative_to(packages)},,\n"
        listing.unlink()  # it may be a link into uv's cache
        listing.write_text(text)


def main() -> None:
    package = Path(__file__).absolute().parents[1]
    torch = Torch.importable()
    if torch is None:
        raise SystemExit("This Python has no torch. Install that first.")
    print(f"Building lightning-cgx's adapter for torch {torch.version}", flush=True)
    try:
        record(build(torch, package))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, OSError) else "the compiler failed"
        raise SystemExit(
            f"Cannot build it: {cause}. That takes GCC 12 or newer, which CXX can name, and the right to "
            f"write in {package}."
        ) from None


if __name__ == "__main__":
    main()
