"""PyTorch's own tests of a backend."""

import re
import sys
from pathlib import Path

import pytest

from support.mpirun import run_to_end

RUNNER = Path(__file__).parents[1] / "tools" / "torch-suite"
# It compares the backend's name with one that torch fixes, for any backend not its own, as "custom".
CANNOT_PASS = "test_ddp_logging_data_cpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "only", "at_least"), [(3, "", 90), (8, "(?<!full)_group|subgroups|monitored_barrier", 25)]
)
def test_all_that_gloo_passes(ranks, only, at_least):
    command = [sys.executable, RUNNER, "cgx", "lightning_cgx", "-n", ranks, "-k", only, "-x", CANNOT_PASS]
    run = run_to_end(command, deadline=280)
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) >= at_least, run.stdout
