"""Finds out which torch the user will have once the installer that runs this build has finished.

An installer hides the user's packages from a build, and builds before it installs anything, torch included.
No standard lets a build ask. But the installer is our parent process, so its own command line, run again as
a dry run, tells what it is about to do.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from build_adapter import Torch

# Set for a dry run, which may itself ask this package for its build requirements.
DRY_RUN = "LIGHTNING_CGX_DRY_RUN"

UNKNOWN_TORCH = """lightning-cgx is compiled for one release of torch, and cannot tell which you will have.{}
Install torch first, and then lightning-cgx. In a uv project, add torch, and this to pyproject.toml:

    [tool.uv.extra-build-dependencies]
    lightning-cgx = [{{ requirement = "torch", match-runtime = true }}]

A wheel from `make wheel` needs neither."""


class Installer:
    def __init__(self) -> None:
        process = Path("/proc", str(os.getppid()))
        program, *self._arguments = os.fsdecode((process / "cmdline").read_bytes()).split("\0")[:-1]
        entries = os.fsdecode((process / "environ").read_bytes()).split("\0")[:-1]
        self._variables = dict(entry.partition("=")[::2] for entry in entries) | {
            DRY_RUN: "1",
            "NO_COLOR": "1",
        }
        self._directory = (process / "cwd").readlink()
        if "/" in program:
            program = str(self._directory / program)
        self._program = shutil.which(program, path=self._variables.get("PATH")) or program
        self._name = Path(program).name
        self._complaint = ""

    def _ask_python(self, code: str) -> str:
        """Returns what that prints last, in the environment that is being installed into."""
        python = self._program if self._name.startswith("python") else sys.executable
        if self._name == "uv":
            request = (
                self._options("-p", "--python")[1:2] or self._variables.get("UV_PYTHON", "").splitlines()
            )
            request += self._options("--project") + ["--system"] * ("--system" in self._arguments)
            python = self._run(self._program, "python", "find", *request).stdout.strip() or python
        return "".join(self._run(python, "-c", code).stdout.splitlines()[-1:])

    def installed_torch(self) -> Torch | None:
        origin = self._ask_python("import importlib.util as u; print(u.find_spec('torch').origin or '')")
        return Torch.at(Path(origin).parent) if origin else None

    def wanted_torch(self) -> Torch | str:
        """Returns the installed torch if that will stay, and otherwise the version that will come."""
        installed = self.installed_torch()
        is_project = self._name == "uv" and "pip" not in self._arguments
        if self._name == "uv":
            planned = self._plan_of_uv_project() if is_project else self._plan_of_uv_pip()
        else:
            planned = self._plan_of_pip()
        if installed and planned in (None, installed.version, installed.version.partition("+")[0]):
            return installed
        # A build such as 2.11.0+cpu comes from an index that uv does not show to a build's requirements.
        if planned is None or (is_project and "+" in planned):
            raise SystemExit(UNKNOWN_TORCH.format(self._complaint))
        return planned

    def _plan_of_pip(self) -> str | None:
        is_pip = any(
            re.fullmatch(r"(-m)?pip[\d.]*|__pip-runner__\.py", Path(each).name) for each in self._arguments
        )
        if not (is_pip and "install" in self._arguments):
            return None
        with tempfile.TemporaryDirectory() as scratch:
            report = Path(scratch, "report.json")
            self._dry_run(*self._arguments, "--report", str(report))
            coming = json.loads(report.read_text())["install"] if report.exists() else []
        return {each["metadata"]["name"]: each["metadata"]["version"] for each in coming}.get("torch")

    # uv has locked the environment, so its dry runs get a stand-in.
    def _plan_of_uv_pip(self) -> str | None:
        packages = Path(self._ask_python("import sysconfig; print(sysconfig.get_path('platlib'))"))
        with tempfile.TemporaryDirectory() as scratch:
            for listing in packages.glob("*.dist-info"):
                shutil.copytree(listing, Path(scratch, listing.name))
            loud = (each for each in self._arguments if not re.fullmatch("-q+|--quiet", each))
            return _torch_in(self._dry_run(*loud, "--target", scratch))

    def _plan_of_uv_project(self) -> str | None:
        if not {"add", "remove", "run", "sync"}.intersection(self._arguments):
            return None
        options = self._options("-p", "--python", "--project", "--package", "--extra", "--group")
        options += {"--all-extras", "--all-groups", "--all-packages"}.intersection(self._arguments)
        with tempfile.TemporaryDirectory() as scratch:
            self._variables["UV_PROJECT_ENVIRONMENT"] = f"{scratch}/empty"
            return _torch_in(self._dry_run("sync", "--frozen", *options))

    def _options(self, *names: str) -> list[str]:
        """Returns each of these options that the user gave, followed by its value."""
        words = [word for each in self._arguments for word in each.split("=", 1)]
        return [word for pair in itertools.pairwise(words) if pair[0] in names for word in pair]

    def _dry_run(self, *arguments: str) -> str:
        result = self._run(self._program, *arguments, "--dry-run")
        if result.returncode != 0:
            self._complaint = f" The installer says:\n\n{result.stderr[-2000:]}"
        return result.stderr

    def _run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            cwd=self._directory,
            env=self._variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=3600,  # a dry run may have to download torch
        )


def _torch_in(plan_of_uv: str) -> str | None:
    found = re.search(r"^ \+ torch==(\S+)", plan_of_uv, re.MULTILINE)
    return found[1] if found else None
