"""Runs Python under Open MPI's mpirun on this machine."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from lightning_cgx._backend import library
from support.ranks import free_port
from support.requirements import require

OPTIONAL = Path(sys.prefix, "optional")
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
}


def require_mpi_transport():
    require("mpi" in library.build_record()["companions"], "a build with MPI (libopenmpi-dev)")


def require_mpi4py():
    require((OPTIONAL / "mpi4py").exists(), f"mpi4py in {OPTIONAL}, where `make test` puts it")


def run_to_end(command, env=None, deadline=180, cwd=None):
    """Returns the finished command, with stdout and stderr as text. A launcher that hangs is stopped gently,
    so that it takes its ranks with it.
    """
    variables = {**os.environ, **SETTINGS, "MASTER_PORT": str(free_port()), **(env or {})}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    options = {"env": variables, "cwd": cwd, "text": True, "preexec_fn": os.setpgrp, **pipes}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            output = process.communicate(timeout=deadline)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            raise AssertionError(f"no end in {deadline} s: {process.communicate(timeout=30)}") from None
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # Ctrl-C does not reach its group
            raise
    return subprocess.CompletedProcess(command, process.returncode, *output)


def mpirun(ranks, *python_arguments, **options):
    launcher = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
    require(launcher, "Open MPI's mpirun (openmpi-bin)")
    command = [
        launcher,
        "--oversubscribe",
        "--bind-to",
        "none",
        "-n",
        ranks,
        sys.executable,
        *python_arguments,
    ]
    return run_to_end(command, **options)
