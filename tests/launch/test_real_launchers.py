"""Fits under real launchers. Slurm's nodes are namespaces of this machine, with 5, 3 and 2 dummy GPUs."""

import json
import shlex
import shutil
import socket
import sys
from pathlib import Path

import pytest
from recorded_fit import check_reports, read_reports

from support.mpirun import require_mpi_transport
from support.requirements import require
from support.slurm import CLUSTER, batch, run_script

pytestmark = pytest.mark.slow

SCRIPT = shlex.quote(str(Path(__file__).with_name("recorded_fit.py")))
PYTHON = shlex.quote(sys.executable)
FIT = f"{PYTHON} {SCRIPT}"
DOCTOR = f"{PYTHON} -m lightning_cgx doctor"
TORCHRUN = f"{PYTHON} -m torch.distributed.run"
MPIRUN = "mpirun.openmpi --oversubscribe --bind-to none"


def planned_devices(done):
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return [line["device_index"] for line in sorted(lines, key=lambda line: line["global_rank"])]


def test_uneven_nodes_whose_names_resolve_to_the_loopback(login, tmp_path):
    for node, other in ((1, 2), (2, 1)):
        hosts = f"127.0.0.1 localhost\n127.0.1.1 node{node}\n10.78.0.{other} node{other}\n"
        (tmp_path / f"hosts.node{node}").write_text(hosts)
    task = shlex.quote(f"mount --bind hosts.$(hostname) /etc/hosts && exec {FIT} out --plan-gpus")
    done = login(f"srun -w node1,node2 --ntasks=3 --gpus-per-node=2 unshare --mount sh -c {task}")
    check_reports(read_reports(tmp_path / "out"), ["node1", "node1", "node2"])
    assert planned_devices(done) == [0, 1, 0]
    assert "3 processes on 2 nodes, which overrides devices=1 and num_nodes=1" in done.stdout + done.stderr


def test_one_gpu_per_task(login, tmp_path):
    done = login(f"srun -w node2 --ntasks=2 --gpus-per-task=1 {FIT} out --plan-gpus")
    check_reports(read_reports(tmp_path / "out"), ["node2", "node2"])
    assert planned_devices(done) == [0, 0]
    assert "NCCL_P2P_DISABLE" not in done.stderr  # this cluster only hides the other GPUs


def test_the_manuals_recipe_shows_each_task_all_the_gpus_of_its_node(login):
    doctor = f"{DOCTOR} --assume-gpus=$(echo $CUDA_VISIBLE_DEVICES | tr , ' ' | wc -w)"
    done = login(batch("-w node2 --ntasks-per-node=2 --gpus-per-node=2", f"srun sh -c {shlex.quote(doctor)}"))
    assert "GPU 0-1" in done.stderr and "NCCL_P2P_DISABLE" not in done.stderr


def test_heterogeneous_job_with_rank_zero_on_the_second_host(login, tmp_path):
    login(f"srun -n1 -w node3 {FIT} out : -n1 -w node1 {FIT} out")
    check_reports(read_reports(tmp_path / "out"), ["node3", "node1"])


def test_two_steps_at_once(login, tmp_path):
    step = f"srun --exact -n2 {FIT}"
    login(batch("-w node1 -n4", f"{step} first & {step} second && wait $!"))
    for name in ("first", "second"):
        check_reports(read_reports(tmp_path / name), ["node1", "node1"])


def test_srun_with_torchrun(login, tmp_path):
    agent = f"{TORCHRUN} --nnodes=2 --node-rank=$SLURM_NODEID --master-addr=node1"
    task = shlex.quote(f"exec {agent} --nproc-per-node=$((2 - SLURM_NODEID)) {SCRIPT} out")
    login(f"srun -w node1,node2 --ntasks-per-node=1 bash -c {task}")
    check_reports(read_reports(tmp_path / "out"), ["node1", "node1", "node2"])


def test_requeue_resumes(login, tmp_path):
    login(batch("-w node1,node2 -n2 --open-mode=append", f"srun {FIT} out --mishap requeue"))
    for epoch in (0, 1):
        reports = read_reports(tmp_path / "out", epoch)
        check_reports(reports, ["node1", "node2"])
        assert {report["attempt"] for report in reports} == {epoch}


def test_sbatch_without_srun_is_refused(login):
    done = login(batch("-n2", DOCTOR), status=1)
    assert "without srun" in done.stderr
    assert "Traceback" not in done.stderr


def test_mpirun_across_hosts_finds_the_main_host_through_mpi(login, tmp_path):
    require(shutil.which("mpirun.openmpi"), "Open MPI's mpirun (openmpi-bin)")
    require_mpi_transport()
    remote = f"--mca plm_rsh_agent '{CLUSTER} ssh' -x OMP_NUM_THREADS ${{PYTHONPATH:+-x PYTHONPATH}}"
    login(f"{MPIRUN} {remote} -H node2:1,node1:2 {FIT} out")
    check_reports(read_reports(tmp_path / "out"), ["node2", "node1", "node1"])


@pytest.mark.parametrize("launcher", [MPIRUN, "mpiexec.hydra"], ids=["openmpi", "mpich"])
def test_mpirun_inside_sbatch(login, tmp_path, launcher):
    require(shutil.which(launcher.split()[0]), "openmpi-bin and mpich")
    login(batch("-w node2,node3 --ntasks-per-node=1", f"{launcher} {FIT} out"))
    check_reports(read_reports(tmp_path / "out"), ["node2", "node3"])


@pytest.mark.parametrize("launcher", [f"{MPIRUN} -H", "mpiexec.hydra -hosts"], ids=["openmpi", "mpich"])
def test_two_mpi_launches_on_part_of_an_allocation_stay_apart(login, tmp_path, launcher):
    """The first one's rank 0 and the second one's rank 1 are there before their own partners."""
    require(shutil.which(launcher.split()[0]), "openmpi-bin and mpich")
    (tmp_path / "task").write_text(
        f"[ $1$(hostname) = firstnode3 -o $1$(hostname) = secondnode2 ] && sleep 3\nexec {DOCTOR} --json >>$1"
    )
    start = f"{launcher} node2,node3 -n 2 sh task"
    login(
        batch(
            "-w node[1-3] --ntasks-per-node=2",
            f"export SLURM_OVERLAP=1; {start} first & {start} second && wait $!",
        )
    )
    ports = []
    for name in ("first", "second"):
        lines = [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        assert sorted((line["global_rank"], line["host"]) for line in lines) == [(0, "node2"), (1, "node3")]
        ports += {line["main_port"] for line in lines}
    assert len(set(ports)) == len(ports) == 2


def test_torchrun_restarts_after_a_death(tmp_path):
    run_script(
        f"{TORCHRUN} --standalone --nproc-per-node=2 --max-restarts=1 {SCRIPT} out --mishap death", tmp_path
    )
    for epoch in (0, 1):
        reports = read_reports(tmp_path / "out", epoch)
        check_reports(reports, [socket.gethostname()] * 2)
        assert {report["attempt"] for report in reports} == {epoch}


def test_a_lone_process_starts_the_others(tmp_path):
    run_script(f"{FIT} out --devices 2 --again", tmp_path)
    for directory, ranks in (("out", 2), ("out/again", 2), ("out/alone", 1)):
        check_reports(read_reports(tmp_path / directory), [socket.gethostname()] * ranks)
