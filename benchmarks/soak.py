"""Checks that memory, threads and descriptors stay flat, with no false alarm, on an oversubscribed host.

python benchmarks/soak.py [--calls 100000] [--cycles 200] [--layout 2,1] [--cores 1]
"""

import argparse
import contextlib
import gc
import os
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import lightning_cgx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.hosts import run_on_hosts

LIVENESS_SECONDS = "5"  # an eighth of the default
ALLOWED_GROWTH_MIB = 4
CALLS_IN_FLIGHT = 4


class Usage(NamedTuple):
    mebibytes: float
    threads: int
    descriptors: int

    @classmethod
    def now(cls) -> "Usage":
        gc.collect()
        time.sleep(0.2)  # a joined thread takes a moment to leave /proc
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident = round(pages * os.sysconf("SC_PAGESIZE") / 2**20, 1)
        return cls(resident, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")))


def make_calls(count: int, group: dist.ProcessGroup | None = None) -> None:
    """Makes a seeded mix of calls, and checks every result. minmax packs constant blocks without loss."""
    size, choices, pending = dist.get_world_size(), random.Random(count), []
    kinds: list[tuple[Callable[..., dist.Work | None], int]] = [
        (partial(lightning_cgx.all_reduce, codec="minmax"), size * (size + 1) // 2),
        (partial(dist.all_reduce, op=dist.ReduceOp.MAX), size),
        (partial(dist.broadcast, src=1), 2),
    ]
    for number in range(count):
        call, expected = kinds[number % len(kinds)]
        tensor = torch.full((choices.choice([1, 100, 5000]),), dist.get_rank() + 1.0)
        pending.append((call(tensor, group=group, async_op=True), tensor, expected))
        while len(pending) > (choices.randrange(CALLS_IN_FLIGHT) if number < count - 1 else 0):
            work, tensor, expected = pending.pop(0)
            assert work and work.wait() and (tensor == expected).all(), f"a wrong result near call {number}"


def make_groups(cycles: int) -> None:
    for _ in range(cycles):
        group = dist.new_group()
        make_calls(3, group)
        dist.destroy_process_group(group)


def soak(_rank: int, calls: int, cycles: int, cores: int) -> list[tuple[str, Usage, Usage, float]]:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(int(thread), sorted(os.sched_getaffinity(0))[:cores])
    gc.freeze()
    rows = []
    for name, run, count in [("calls", make_calls, calls), ("groups", make_groups, cycles)]:
        run(count // 10)  # fills the allocators' pools
        before, start = Usage.now(), time.monotonic()
        run(count)
        rows.append((f"{count} {name}", before, Usage.now(), time.monotonic() - start))
        dist.barrier()
    return rows


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--cycles", type=int, default=200, help="of creating and destroying a group")
    parser.add_argument("--layout", default="2,1", help="ranks on each simulated host")
    parser.add_argument("--cores", type=int, default=1, help="that all ranks share")
    options = parser.parse_args(arguments)
    layout = [int(ranks) for ranks in options.layout.split(",")]
    env = {"CGX_LIVENESS_TIMEOUT": LIVENESS_SECONDS}
    results = run_on_hosts(soak, layout, options.calls, options.cycles, options.cores, env=env, deadline=7200)
    flat = True
    for rank, rows in enumerate(results):
        for name, before, after, seconds in rows:
            changes = (
                f"{field} {old} -> {new}"
                for field, old, new in zip(Usage._fields, before, after, strict=True)
            )
            print(f"rank {rank}, {name} in {seconds:.0f} s: {', '.join(changes)}")
            flat &= after.mebibytes - before.mebibytes <= ALLOWED_GROWTH_MIB
            flat &= after.threads <= before.threads and after.descriptors <= before.descriptors
    print("flat" if flat else "NOT FLAT")
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
