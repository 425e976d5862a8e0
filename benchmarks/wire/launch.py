"""Starts the rank programs on simulated hosts, and returns what they measured."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SLOW_LINK = HERE.parents[1] / "tests" / "tools" / "slow-link"
# Where `make benchmark` puts mpi4py: any Trainer that could import it would start MPI.
OPTIONAL_PACKAGES = Path(sys.prefix) / "optional"
DEADLINE_SECONDS = 1200

Seconds = dict[str, float]


def time_all_reduce(
    mbit: int | None, layout: str, contenders: list[str], sizes: list[int], round_trip_ms: int = 0
) -> dict[int, Seconds]:
    launcher = [HERE / "mpirun-on-hosts", layout] if "mpi" in contenders else []
    program = [sys.executable, HERE / "time_all_reduce.py", "--contenders", *contenders, "--sizes", *sizes]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(OPTIONAL_PACKAGES)]))
    if round_trip_ms:
        program += ["--runs", 3]  # the delay sets the time, and does not vary
    results = _run(mbit, layout, [*launcher, *program], {"PYTHONPATH": path, **_delay(round_trip_ms)})
    return {int(size): seconds for size, seconds in results.items()}


def time_training(mbit: int | None, model: str, contenders: list[str], tokens: int = 128) -> Seconds:
    options = ["--model", model, "--contenders", *contenders, "--tokens", str(tokens)]
    return run_program("time_training.py", mbit, *options)


def run_program(
    name: str, mbit: int | None, *options: str, round_trip_ms: int = 0, layout: str = "1,1"
) -> Any:
    """Runs a program of this directory on hosts, or with no rate on two ranks of one host."""
    # The simulated hosts have no way out, so a model must be in the cache by now.
    variables = {"HF_HUB_OFFLINE": "1", **_delay(round_trip_ms)}
    return _run(mbit, layout if mbit else "2", [sys.executable, HERE / name, *options], variables)


def time_calls(layouts: list[str], *options: object) -> dict[str, dict[str, Seconds]]:
    """By layout and call; see latency.py. Its hosts have no rate limit, and many start quickly."""
    words = [sys.executable, HERE.parent / "latency.py", "--json", "--layouts", *layouts, *options]
    return json.loads(subprocess.check_output([*map(str, words)], text=True, timeout=DEADLINE_SECONDS))


def _delay(round_trip_ms: int) -> dict[str, str]:
    return {"ROUND_TRIP_MS": str(round_trip_ms or "")}


def _run(mbit: int | None, layout: str, command: list[Any], variables: dict[str, str]) -> Any:
    words = [str(word) for word in [SLOW_LINK, f"{mbit}mbit" if mbit else "none", layout, *command]]
    output = subprocess.check_output(words, env=os.environ | variables, text=True, timeout=DEADLINE_SECONDS)
    return json.loads(output.splitlines()[-1])
