"""`make gpu-check` without a GPU: its measurements, and its stages around a stand-in for Python."""

import os
import subprocess
from pathlib import Path

import measure
import pytest
from gpu_routes import EMULATED_LOOPBACK, run_on_gpus

SCRIPT = Path(__file__).parents[1] / "tools" / "gpu-check"
PYTHON = """#!/bin/bash
case $* in
-c*) echo "a machine" >"$3" ;;
*cuda-loopback*) echo "FAILED test_a_fit - assert"; exit 1 ;;
*cuda-2x2*) echo "so far so good"; sleep 100 ;;
*measure.py*) echo "figure: 7 us" ;;
esac
"""


@pytest.mark.slow
def test_the_measurements_run_on_the_emulated_gpu_as_they_would_be_started():
    tiny = measure.Size(layers=1, width=64, vocabulary=100, tokens=8, steps=4)
    figures = run_on_gpus(EMULATED_LOOPBACK, measure.measure, tiny, tiny, spawn=True)[0]
    for figure, words in zip(
        figures, ["taken", "step 2", "bits", "MiB take", "host time", "stock DDP"], strict=True
    ):
        assert words in figure


def gpu_check(directory, *stages):
    (directory / "python").write_text(PYTHON)
    (directory / "python").chmod(0o755)
    variables = {**os.environ, "PYTHON": str(directory / "python"), "BUILD": str(directory), "LIMIT": "4"}
    return subprocess.run([SCRIPT, *stages], env=variables, capture_output=True, text=True, timeout=60)


def test_named_stages_run_and_end_in_a_report(tmp_path):
    assert gpu_check(tmp_path, "measure", "nccl").returncode == 0
    lines = (tmp_path / "report.txt").read_text().splitlines()[1:]
    assert [(line.split()[0], line.split()[-1]) for line in lines] == [
        ("a", "machine"),
        ("nccl", "ok"),
        ("measure", "ok"),
        ("7", "us"),
    ]
    assert "The stages are: build" in gpu_check(tmp_path, "everything").stderr


def test_a_stage_that_fails_or_hangs_loses_no_output(tmp_path):
    finished = gpu_check(tmp_path, "loopback", "2x2", "measure")
    assert finished.returncode == 1 and "[2x2] so far so good" in finished.stdout
    for words in ["FAILED test_a_fit", "FAILED: out of time", "FAILED: no time was left"]:
        assert words in (tmp_path / "report.txt").read_text()
