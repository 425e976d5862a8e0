"""min_ranks under real launchers, and on a network that is cut."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from faults.jobs import QUICK
from faults.test_networks import require_a_firewall
from quorum import lasting_fit
from support.mpirun import run_to_end
from support.regression import assert_close
from support.slurm import run_script

TESTS = Path(__file__).parents[1]
PATH = {"PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])}
SCRIPT = shlex.join([sys.executable, lasting_fit.__file__])

pytestmark = pytest.mark.slow


def check(directory, ranks):
    results = list(directory.glob("result-*.pt"))
    assert len(results) == ranks
    for each in results:
        assert_close(torch.load(each)["weights"], lasting_fit.expected_weights())


def test_a_script_that_starts_its_own_processes_goes_on_and_exits_with_0(tmp_path):
    done = run_script(f"{SCRIPT} self", tmp_path, env=PATH)
    assert "lost rank 1" in done.stderr
    check(tmp_path, 2)


def test_under_srun_a_task_that_is_started_again_returns(login, tmp_path):
    [line] = re.findall(r"^srun (.*)", (TESTS.parent / "docs" / "regrouping.md").read_text(), re.MULTILINE)
    line = line.replace("python train.py", f"{SCRIPT} srun")
    done = login(f"PYTHONPATH={shlex.quote(PATH['PYTHONPATH'])} srun -N3 -n3 {line}")
    assert "lost rank 1" in done.stderr and "took back rank 1" in done.stderr
    check(tmp_path, 3)


def test_under_torchrun_it_points_to_rescue_dir(tmp_path):
    torchrun = (
        f"{shlex.quote(sys.executable)} -m torch.distributed.run --standalone --nproc-per-node=2 --no-python"
    )
    done = run_script(f"{torchrun} {SCRIPT} whole", tmp_path, env=PATH)
    assert (
        "min_ranks has no effect, as this launcher (torchrun)" in done.stderr and "rescue_dir" in done.stderr
    )
    check(tmp_path, 2)


def test_of_two_halves_of_a_cut_network_only_that_with_the_first_rank_goes_on(tmp_path):
    require_a_firewall()
    command = [
        TESTS / "tools" / "slow-link",
        "none",
        "2,2",
        "bash",
        "-c",
        f"{SCRIPT} cut || echo failed $RANK",
    ]
    done = run_to_end(command, env=PATH | QUICK, cwd=tmp_path)
    assert sorted(done.stdout.splitlines()) == ["failed 2", "failed 3"], done.stderr
    assert "only 2 of the 4 ranks can be reached" in done.stderr
    check(tmp_path, 2)
