"""A real Slurm cluster in namespaces of this machine. conftest.py offers its fixtures to every test."""

import os
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

from support.mpirun import run_to_end
from support.requirements import require

CLUSTER = Path(__file__).parents[1] / "tools" / "slurm-cluster"
# Takes back what run_to_end sets for a launch on one host.
UNSET = "unset MASTER_ADDR MASTER_PORT OMPI_MCA_btl"


def run_script(script, directory, prefix=(), env=None, status=0):
    """Returns the finished script, with the output of its batch jobs added to stderr."""
    done = run_to_end([*prefix, "bash", "-ec", f"{UNSET}; {script}"], env=env, cwd=directory)
    logs = "".join(path.read_text() for path in directory.glob("slurm-*.out"))
    assert done.returncode == status, done.stdout + done.stderr + logs
    done.stderr += logs
    return done


@pytest.fixture(scope="session")
def cluster():
    tools = [
        shutil.which(tool, path=os.environ["PATH"] + ":/usr/sbin") for tool in ("slurmd", "munged", "ip")
    ]
    require(all(tools) and os.geteuid() == 0, "root, slurm-wlm, munge and iproute2")
    with tempfile.TemporaryDirectory() as parent:  # a short path, for the daemons' sockets
        env = {"SLURM_CLUSTER_DIR": f"{parent}/cluster"}
        try:
            started = run_to_end([CLUSTER, "up"], env=env)
            assert started.returncode == 0, started.stderr
            yield env
        finally:
            run_to_end([CLUSTER, "down"], env=env)


@pytest.fixture
def login(cluster, tmp_path):
    """Runs a shell script on the login node, in tmp_path."""
    yield lambda script, **options: run_script(script, tmp_path, (CLUSTER, "run"), cluster, **options)
    run_to_end([CLUSTER, "run", "scancel", "--user=root"], env=cluster)


def batch(options, script):
    """Returns a script that does as `sbatch --wait`, which would sleep up to half a minute between looks.

    It also releases a requeued job, which Slurm would hold for two minutes.
    """
    release = '[[ $reason != BeginTime ]] || scontrol update JobId="$job" StartTime=now || true'
    wait = f'while reason=$(squeue -h -j "$job" -o %r); [[ $reason ]]; do {release}; sleep 0.2; done'
    check = 'scontrol show job "$job" | grep -q JobState=COMPLETED'
    return f"job=$(sbatch --parsable {options} --wrap {shlex.quote(script)}); {wait}; {check}"
