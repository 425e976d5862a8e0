"""``doctor --bandwidth``: times the job's own links, exact and compressed."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from lightning_cgx._collectives import all_reduce

_PROBE_BYTES = 1 << 20
_BUCKET_BYTES = 25 << 20  # DDP's default
_SECONDS_PER_RUN = 1.0
_RUNS = 5
_EXAMPLE_PARAMETERS = 100_000_000
_WORTHWHILE_SPEEDUP = 1.2


def report(device: torch.device) -> str:
    """Every rank of the default group must call this. All get the same text."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return "There is one process, so there is no link to measure."
    # A slow link gets a smaller tensor, so that the answer comes within seconds.
    probe = _time([dist.all_reduce], _PROBE_BYTES, device)[0]
    size = min(_BUCKET_BYTES, _PROBE_BYTES * max(1, int(_SECONDS_PER_RUN / probe)))
    exact, compressed = _time([dist.all_reduce, functools.partial(all_reduce, bits=4)], size, device)

    link = 2 * (ranks - 1) / ranks * size * 8 / exact
    per_step = 4 * _EXAMPLE_PARAMETERS / size
    verdict = (
        f"Compression pays here, unless a step computes for much longer than {exact * per_step:.2g} s."
        if exact > _WORTHWHILE_SPEEDUP * compressed
        else "Compression does not pay here. Use CgxStrategy(bits=32)."
    )
    return (
        f"All-reduce of {size >> 20} MiB of float32 on {ranks} ranks:\n"
        f"  exact   {exact * 1e3:8.1f} ms  ({link / 1e9:.3g} Gbit/s per rank)\n"
        f"  4 bits  {compressed * 1e3:8.1f} ms  ({exact / compressed:.1f}x as fast)\n"
        f"With {_EXAMPLE_PARAMETERS // 10**6} M parameters, a step's gradients would take "
        f"{exact * per_step:.2g} s exact and {compressed * per_step:.2g} s at 4 bits.\n{verdict}"
    )


def _time(
    all_reduces: list[Callable[[torch.Tensor], object]], size: int, device: torch.device
) -> list[float]:
    """Returns each one's median time on the slowest rank. They take turns, after one run to warm up."""
    values = torch.randn(size // 4, device=device)
    seconds = torch.zeros(len(all_reduces), 1 + _RUNS, dtype=torch.float64)
    for run in range(1 + _RUNS):
        for row, reduce in enumerate(all_reduces):
            tensor = values.clone()
            tensor[0].item()  # waits for a GPU
            dist.barrier()
            start = time.perf_counter()
            reduce(tensor)
            tensor[0].item()
            seconds[row, run] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return [statistics.median(row[1:]) for row in seconds.tolist()]
