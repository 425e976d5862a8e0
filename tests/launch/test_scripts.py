"""Whole programs: LightningCLI with each start method, and a GPT on a slow link."""

import json
import os
import sys
from pathlib import Path

import pytest

from support.hosts import require_namespaces
from support.mpirun import run_to_end

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]
CONFIG = """
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 2
  enable_progress_bar: false
  strategy:
    class_path: lightning_cgx.CgxStrategy
    init_args:
      bits: 3
      layers:
        "head.*": 8
        "*.weight": 5
      start_method: {start_method}
      find_unused_parameters: true
      timeout: "0:02:00"
"""


def last_line_of(command, **options):
    done = run_to_end(command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_lightning_cli_gives_one_result_with_every_start_method(tmp_path):
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))}
    results = []
    for start_method in "popen", "fork", "spawn":
        (tmp_path / "fit.yaml").write_text(CONFIG.format(start_method=start_method))
        command = [sys.executable, TESTS / "launch" / "start_methods.py", "fit", "--config", "fit.yaml"]
        results.append(last_line_of(command, env=env, cwd=tmp_path))
        assert len(results[-1].pop("ranks")) == 2
    assert results[0] == results[1] == results[2]
    assert results[0]["steps"] == 8
    assert [each["bits"] for each in results[0]["parameters"].values()] == [5, 5, 32, 5, 32, 8]
    assert "lightning_cgx.CgxStrategy" in (tmp_path / "lightning_logs/version_0/config.yaml").read_text()


def test_a_gpt_puts_six_times_fewer_bytes_on_the_wire_and_learns_as_much():
    require_namespaces()
    script = [sys.executable, TESTS.parent / "benchmarks" / "accuracy" / "link.py"]
    options = ["--tasks", "gpt", "--methods", "ddp", "cgx-4", "--steps", "120"]
    results = last_line_of([TESTS / "tools" / "slow-link", "1gbit", "1,1", *script, *options])["gpt"]
    stock, ours = results["ddp"], results["cgx-4"]
    assert stock["bytes"] >= 6 * ours["bytes"]
    assert stock["loss"] < 2.8  # from 4.85
    assert ours["loss"] == pytest.approx(stock["loss"], rel=0.015)
