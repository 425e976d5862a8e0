"""With the original backend, this fit ends in "EOFError: Ran out of input", and its processes never exit."""

import sys

import pytest
import stock_ddp_fit

from support.mpirun import mpirun, require_mpi_transport, run_to_end
from support.ranks import run_ranks

COMPRESSION = {"CGX_COMPRESSION_QUANTIZATION_BITS": "4", "CGX_COMPRESSION_BUCKET_SIZE": "1024"}


def check_ended_well(job):
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("finished") == 2


def fit(rank, directory):
    stock_ddp_fit.fit(directory)


@pytest.mark.smoke
def test_with_destroy_process_group(tmp_path):
    run_ranks(fit, 2, tmp_path, backend=None, env=COMPRESSION)


@pytest.mark.slow
def test_when_lightning_starts_the_processes(tmp_path):
    check_ended_well(run_to_end([sys.executable, stock_ddp_fit.__file__, tmp_path], env=COMPRESSION))


@pytest.mark.slow
def test_under_mpirun_and_over_mpi(tmp_path):
    require_mpi_transport()
    env = {**COMPRESSION, "CGX_INNER_COMMUNICATOR_TYPE": "MPI"}
    check_ended_well(mpirun(2, stock_ddp_fit.__file__, tmp_path, env=env))
