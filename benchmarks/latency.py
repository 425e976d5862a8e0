"""Times small collectives: cgx with and without the agreement check, against Gloo in the same processes.

A layout gives the ranks on each simulated host, as in 2,1, or hosts times ranks, as in 8x8. These hosts share
one network stack and have no rate limit.
"""

import argparse
import json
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
    "dist.barrier": lambda _tensor, group: dist.barrier(group),
    "lightning_cgx.all_reduce": lightning_cgx.all_reduce,
}
# Each kind of group, with its backend and its CGX_CHECK_AGREEMENT.
KINDS = {"gloo": ("gloo", "1"), "checked": ("cgx", "1"), "unchecked": ("cgx", "0")}

# By call and kind. In place of a call, "descriptors" has how many a group keeps open.
Figures = dict[str, dict[str, float]]


def measure(_rank: int, names: list[str], size: int, calls: int, rounds: int) -> Figures:
    """Returns the median seconds per call. The candidates take turns, so that noise hits them alike."""
    groups, descriptors = {}, {}
    for kind, (backend, check) in KINDS.items():
        os.environ["CGX_CHECK_AGREEMENT"] = check
        before = len(os.listdir("/proc/self/fd"))
        groups[kind] = dist.new_group(backend=backend)
        dist.barrier(groups[kind])
        descriptors[kind] = len(os.listdir("/proc/self/fd")) - before

    tensor = torch.zeros(size // 4)
    samples: dict[str, dict[str, list[float]]] = {name: {kind: [] for kind in KINDS} for name in names}
    for _ in range(rounds):
        for name in names:
            for kind, group in groups.items():
                is_exact = kind == "gloo" and CALLS[name] is lightning_cgx.all_reduce
                call = dist.all_reduce if is_exact else CALLS[name]
                dist.barrier(group)
                start = time.perf_counter()
                for _ in range(calls):
                    call(tensor, group=group)
                samples[name][kind].append((time.perf_counter() - start) / calls)
    medians = {name: {kind: statistics.median(samples[name][kind]) for kind in KINDS} for name in names}
    return medians | {"descriptors": descriptors}


def measure_layout(layout: str, options: argparse.Namespace) -> Figures:
    """Each figure is that of the rank with the highest."""
    count, _, each = layout.rpartition("x")
    hosts = [int(ranks) for ranks in each.split(",")] * int(count or 1)
    calls = max(1, 2 * options.calls // sum(hosts))
    ranks = run_on_hosts(measure, hosts, options.only, options.bytes, calls, options.rounds, deadline=600)
    return {name: {kind: max(rank[name][kind] for rank in ranks) for kind in KINDS} for name in ranks[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layouts", nargs="+", default=["2", "1,1"])
    parser.add_argument("--only", nargs="+", choices=CALLS, default=list(CALLS), help="the calls to time")
    parser.add_argument("--bytes", type=int, default=4, help="of float32")
    parser.add_argument("--calls", type=int, default=200, help="in a round of two ranks; more make fewer")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", action="store_true", help="print seconds and descriptors, and no table")
    options = parser.parse_args()
    results = {layout: measure_layout(layout, options) for layout in options.layouts}
    if options.json:
        print(json.dumps(results))
        return
    print("| Layout | Call | Gloo, µs | cgx, µs | Unchecked, µs | cgx / Gloo | Checked / unchecked |")
    print("|---|---|---|---|---|---|---|")
    for layout, times in results.items():
        for name in options.only:
            gloo, checked, unchecked = (1e6 * times[name][kind] for kind in KINDS)
            print(
                f"| {layout} | `{name}` | {gloo:.0f} | {checked:.0f} | {unchecked:.0f} "
                f"| {checked / gloo:.2f} | {checked / unchecked:.2f} |"
            )


if __name__ == "__main__":
    main()
