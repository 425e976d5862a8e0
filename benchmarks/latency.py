"""Times 4-byte collectives: cgx with and without the agreement check, against Gloo in the same processes.

python benchmarks/latency.py [--layouts 2 1,1] [--calls 200] [--rounds 15]
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import lightning_cgx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.hosts import run_on_hosts

CALLS: dict[str, Callable[..., object]] = {
    "dist.all_reduce": dist.all_reduce,
    "dist.broadcast": partial(dist.broadcast, src=0),
    "lightning_cgx.all_reduce": lightning_cgx.all_reduce,
}


def measure(_rank: int, calls: int, rounds: int) -> dict[tuple[str, str], float]:
    """Returns the median microseconds per call. The candidates take turns, so that noise hits them alike."""
    groups = {"gloo": dist.new_group(backend="gloo"), "checked": dist.new_group()}
    os.environ["CGX_CHECK_AGREEMENT"] = "0"
    groups["unchecked"] = dist.new_group()
    tensor = torch.zeros(1)
    samples: dict[tuple[str, str], list[float]] = {}
    for _ in range(rounds):
        for name, call in CALLS.items():
            for kind, group in groups.items():
                run = dist.all_reduce if kind == "gloo" and call is lightning_cgx.all_reduce else call
                dist.barrier(group)
                start = time.perf_counter()
                for _ in range(calls):
                    run(tensor, group=group)
                dist.barrier(group)
                samples.setdefault((name, kind), []).append((time.perf_counter() - start) / calls * 1e6)
    return {key: statistics.median(times) for key, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layouts", nargs="+", default=["2", "1,1"], help="ranks on each simulated host")
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print("| Hosts | Call | Gloo, µs | cgx, µs | Unchecked, µs | cgx / Gloo | Checked / unchecked |")
    print("|---|---|---|---|---|---|---|")
    for layout in options.layouts:
        hosts = [int(ranks) for ranks in layout.split(",")]
        times = run_on_hosts(measure, hosts, options.calls, options.rounds)[0]
        for name in CALLS:
            gloo, checked, unchecked = (times[name, kind] for kind in ("gloo", "checked", "unchecked"))
            print(
                f"| {len(hosts)} | `{name}` | {gloo:.0f} | {checked:.0f} | {unchecked:.0f} "
                f"| {checked / gloo:.2f} | {checked / unchecked:.2f} |"
            )


if __name__ == "__main__":
    main()
