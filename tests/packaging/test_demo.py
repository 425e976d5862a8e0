"""examples/language_model.py, which `make demo` runs."""

import re
import sys
from pathlib import Path

import pytest

from support.mpirun import run_to_end

DEMO = Path(__file__).parents[2] / "examples" / "language_model.py"


@pytest.mark.slow
def test_the_demo_learns_and_saves_bytes(tmp_path):
    run = run_to_end([sys.executable, DEMO, "--steps", 30], cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"after 30 steps: ([\d.]+)", run.stdout)[1]) < 3.2
    assert float(re.search(r"([\d.]+)x fewer", run.stdout)[1]) > 7
    assert not any(tmp_path.iterdir())
