"""Faults on real links between simulated hosts, and over MPI."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from faults.jobs import QUICK
from support.hosts import require_namespaces
from support.mpirun import mpirun, require_mpi_transport, run_to_end
from support.requirements import require

HERE = Path(__file__).parent

pytestmark = pytest.mark.slow


def require_a_firewall():
    require_namespaces()
    require(shutil.which("nft", path=os.environ["PATH"] + ":/usr/sbin:/sbin"), "nftables")


def test_outages_and_stalls_that_end_in_time_are_survived():
    """TCP tries again after about 3, 6 and 13 s, so after the longest it tries only past the timeout."""
    require_a_firewall()
    sweep = ["--kinds", "outage", "stall", "--seconds", 2, 4, 7, "--groups", 4]
    result = run_to_end(
        [sys.executable, HERE / "scripts" / "outages.py", *sweep], env={"CGX_LIVENESS_TIMEOUT": "12"}
    )
    assert result.returncode == 0 and result.stdout.count("survived") == 6, result.stdout + result.stderr


def test_a_cut_link():
    require_a_firewall()
    slow_link = [HERE.parent / "tools" / "slow-link", "10mbit", "1,1,1"]
    result = run_to_end(
        [*slow_link, sys.executable, HERE / "scripts" / "cut_link.py"],
        env=QUICK | {"CGX_LIVENESS_TIMEOUT": "5"},
        deadline=90,
    )
    errors = [line.split(": ", 1) for line in result.stdout.splitlines()]
    assert result.returncode == 1 and len(errors) == 3 * 4, result.stdout + result.stderr
    for rank, error in errors:
        assert ("cut off" if rank == "0" else "rank 0 (node0) is frozen or cut off") in error


def test_a_mismatch_and_a_frozen_rank_over_mpi():
    require_mpi_transport()
    result = mpirun(
        2, HERE / "scripts" / "faults_over_mpi.py", env=QUICK | {"CGX_INNER_COMMUNICATOR_TYPE": "MPI"}
    )
    assert result.returncode != 0
    for phrase in ["the ranks made different calls", "3 bits, hadamard, blocks of 256, over MPI)\n"]:
        assert result.stdout.count(phrase) == 2, result.stdout + result.stderr
    assert "over MPI) failed in the default group: rank 1" in result.stderr, result.stderr
    assert "is frozen or cut off" in result.stderr
