"""`make gpu-check` without a GPU: its stages around a stand-in for Python."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from gpu_routes import EMULATED_LOOPBACK, run_on_gpus

CHECKOUT = Path(__file__).parents[2]
SCRIPT = CHECKOUT / "tests/tools/gpu-check"
PYTHON = """#!/bin/bash
case $* in
-c*) echo "a machine" >"$3" ;;
*2/3*cuda-loopback*) echo "FAILED test_a_fit - assert"; exit 1 ;;
*cuda-2x2*) echo "so far so good"; sleep 100 ;;
*figures.py*) echo "figure: 7 us"; echo "from $PYTHONPATH" ;;
esac
"""


def gpu_check(directory, *arguments):
    (directory / "python").write_text(PYTHON)
    (directory / "python").chmod(0o755)
    variables = {"PYTHON": str(directory / "python"), "BUILD": str(directory), "LIMIT": "4"}
    return subprocess.run(
        [SCRIPT, *arguments], env=os.environ | variables, capture_output=True, text=True, timeout=60
    )


def test_named_stages_run_and_end_in_a_report(tmp_path):
    finished = gpu_check(tmp_path, "figures", "nccl")
    assert finished.returncode == 0 and f"{CHECKOUT}/python_shim" in finished.stdout
    lines = (tmp_path / "report.txt").read_text().splitlines()[1:]
    assert [(line.split()[0], line.split()[-1]) for line in lines] == [
        ("a", "machine"),
        ("nccl", "ok"),
        ("figures", "ok"),
        ("7", "us"),
    ]
    assert "The stages are: build" in gpu_check(tmp_path, "everything").stderr


def test_an_installed_package_is_checked_without_the_checkouts(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{CHECKOUT}/python_shim:/theirs")  # as under make
    finished = gpu_check(tmp_path, "--installed", "build", "figures")
    assert finished.returncode == 0 and "not run: the installed package" in finished.stdout
    assert ":/theirs" in finished.stdout and "python_shim" not in finished.stdout


def test_a_stage_that_fails_or_hangs_loses_no_output(tmp_path):
    finished = gpu_check(tmp_path, "loopback", "2x2", "benchmark")
    assert finished.returncode == 1 and "[2x2] so far so good" in finished.stdout
    for words in ["FAILED test_a_fit", "FAILED: out of time", "FAILED: no time was left"]:
        assert words in (tmp_path / "report.txt").read_text()


@pytest.mark.slow
def test_the_parts_of_a_stage_share_out_its_tests(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "".join(f"def test_{name}(): pass\n" for name in ("a", "no", "b", "c"))
    )

    def chosen(part):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "parts",
            "--part",
            part,
            "-k",
            "not test_no",
            "--collect-only",
            "-q",
        ]
        variables = os.environ | {
            "PYTHONPATH": str(Path(__file__).parent),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        return re.findall(
            r"::test_(\w+)",
            subprocess.check_output(command, cwd=tmp_path, env=variables, text=True, timeout=60),
        )

    assert (chosen("1/2"), chosen("2/2")) == (["a", "c"], ["b"])


def host_name(rank, device):
    return socket.gethostname()


@pytest.mark.slow
def test_ranks_start_as_they_would_on_a_gpu():
    assert run_on_gpus(EMULATED_LOOPBACK, host_name, spawn=True) == ["node0", "node1"]
