"""Replays the launches of launches/ against `doctor`, on simulated hosts."""

import shutil
import sys
from pathlib import Path

import pytest

from support.hosts import require_namespaces
from support.mpirun import run_to_end
from support.requirements import require

HERE = Path(__file__).parent


@pytest.mark.slow
def test_every_launch_is_placed_or_refused():
    require_namespaces()
    require(shutil.which("ip", path="/usr/sbin:/sbin:/usr/bin:/bin"), "iproute2")
    cases = sorted(HERE.glob("launches/*.json"))
    done = run_to_end([sys.executable, HERE.parent / "tools" / "replay-launch", *cases])
    assert done.stdout.endswith(f"\n{len(cases)} passed, 0 failed\n"), done.stdout + done.stderr
