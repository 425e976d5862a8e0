"""How MPI starts, refuses and ends in a Python process."""

import pytest
import torch

import lightning_cgx  # noqa: F401
from support.mpirun import OPTIONAL, mpirun, require_mpi4py, require_mpi_transport
from support.ranks import run_ranks

PRELUDE = f"""
import os, sys, time, torch, lightning_cgx
sys.path.append({str(OPTIONAL)!r})
rank, size = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])

def broadcast(rank=rank, size=size, timeout=60):
    assert torch.ops.cgx._mpi_broadcast(f"from {{rank}}", rank, size, timeout) == "from 0"

def refused(cause, **arguments):
    try:
        broadcast(**arguments)
    except RuntimeError as error:
        assert cause in str(error), error
    else:
        raise AssertionError("not refused")
"""


@pytest.fixture(autouse=True)
def _built_with_mpi():
    require_mpi_transport()


def succeeds(script, ranks=2):
    """mpirun itself fails a job in which a rank started MPI and did not finalize it, or finalized twice."""
    if "mpi4py" in script:
        require_mpi4py()
    result = mpirun(ranks, "-c", f"{PRELUDE}{script}\nos.write(1, b'finished')")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("finished") == ranks


def refusal(rank):
    with pytest.raises(RuntimeError) as error:
        torch.ops.cgx._mpi_broadcast("text", 0, 2)
    return str(error.value)


def test_without_a_matching_launcher_mpi_is_refused_before_it_can_end_the_process():
    launches = [
        ({}, "not started by an MPI launcher"),
        (
            {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_JOBID": "1"},
            "Slurm step was started without PMIx",
        ),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, "launcher of another MPI"),
        ({"PMIX_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}, "its size is 1 and torch's is 2"),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "4"}, "its size is 4 and torch's is 2"),
    ]
    messages = run_ranks(refusal, len(launches), backend=None, env=lambda rank: launches[rank][0])
    for (_, cause), message in zip(launches, messages, strict=True):
        assert cause in message


@pytest.mark.parametrize("arguments", [(2, 2), (-1, 2), (0, 0), (0, 2**40), (0, 2, 0), (0, 2, float("nan"))])
def test_broadcast_refuses_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"world of size|must be positive"):
        torch.ops.cgx._mpi_broadcast("text", *arguments)


@pytest.mark.slow
def test_mpi4py_can_use_our_mpi_and_an_early_exit_waits_for_nobody():
    succeeds("""
if rank == 0:
    refused("All 2 processes must start it", timeout=1e-3)
broadcast()
from mpi4py import MPI
pids = MPI.COMM_WORLD.allgather(os.getpid())
if os.fork() == 0:
    sys.exit(0)  # must not finalize the parent's MPI
assert os.wait()[1] == 0
broadcast()
while rank == 0 and os.path.exists(f"/proc/{pids[1]}"):
    time.sleep(0.05)
""")


@pytest.mark.slow
def test_the_mpi_of_mpi4py_is_shared_without_meeting_its_messages():
    succeeds("""
from mpi4py import MPI
from_anyone = MPI.COMM_WORLD.irecv()
broadcast()
MPI.COMM_WORLD.send("theirs", dest=1 - rank)
assert from_anyone.wait() == "theirs"
MPI.Finalize()
refused("has been finalized")
""")


@pytest.mark.slow
def test_too_low_a_thread_level_is_refused():
    succeeds(
        """
import mpi4py
mpi4py.rc.thread_level = "funneled"
from mpi4py import MPI
refused("needs MPI_THREAD_MULTIPLE")
""",
        ranks=1,
    )


@pytest.mark.slow
def test_ranks_in_another_order_are_refused_on_every_rank():
    succeeds("""refused("MPI's rank 1 is torch's rank 2", rank=[0, 2, 1][rank])""", ranks=3)


@pytest.mark.slow
def test_a_rank_that_fails_ends_the_job():
    result = mpirun(2, "-c", PRELUDE + "broadcast()\nsys.exit(7) if rank else time.sleep(1000)")
    assert result.returncode == 7, result.stderr
