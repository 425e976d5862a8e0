import sys
from pathlib import Path

import pytest

from support.hosts import require_namespaces
from support.mpirun import run_to_end


@pytest.mark.slow
def test_a_short_soak():
    require_namespaces()
    script = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    result = run_to_end([sys.executable, script, "--calls=2000", "--cycles=20"])
    assert result.returncode == 0 and result.stdout.endswith("\nflat\n"), result.stdout + result.stderr
