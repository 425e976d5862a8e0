"""One rank of the all-reduce benchmark. Rank 0 prints the median seconds of each contender at each size."""

import argparse
import functools
import json
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import lightning_cgx

AllReduce = Callable[[torch.Tensor], object]

# Short calls are timed back to back, or the link's burst allowance would carry them for free.
BYTES_PER_TIMING = 8 << 20
MOST_CALLS_PER_TIMING = 32


def contender(name: str, gloo: dist.ProcessGroup) -> AllReduce:
    if name == "gloo":
        return functools.partial(dist.all_reduce, group=gloo)
    if name == "exact":
        return dist.all_reduce
    if name == "mpi":
        from mpi4py import MPI

        return lambda tensor: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, tensor.numpy())
    return functools.partial(lightning_cgx.all_reduce, bits=int(name.removeprefix("cgx")))


def measure(
    contenders: dict[str, AllReduce], size: int, runs: int, gloo: dist.ProcessGroup
) -> dict[str, float]:
    calls = max(1, min(MOST_CALLS_PER_TIMING, BYTES_PER_TIMING // size))
    values = torch.randn(size // 4)
    tensors = [torch.empty_like(values) for _ in range(calls)]
    seconds = torch.zeros(1 + runs, len(contenders), dtype=torch.float64)
    for run in range(1 + runs):
        for column, all_reduce in enumerate(contenders.values()):
            for tensor in tensors:
                tensor.copy_(values)
            dist.barrier(gloo)
            start = time.perf_counter()
            for tensor in tensors:
                all_reduce(tensor)
            seconds[run, column] = (time.perf_counter() - start) / calls
            dist.barrier(gloo)
    dist.all_reduce(seconds, dist.ReduceOp.MAX, gloo)  # a call lasts until its slowest rank is done
    return {name: statistics.median(seconds[1:, column].tolist()) for column, name in enumerate(contenders)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=["gloo", "cgx4"],
        help="gloo, mpi, cgx<bits>, or exact for torch's call on cgx",
    )
    parser.add_argument("--sizes", nargs="+", type=int, default=[25 << 20], help="in bytes of float32")
    parser.add_argument("--runs", type=int, default=21, help="fewer are made of sizes over 32 MiB")
    options = parser.parse_args()
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        os.environ.update(
            RANK=os.environ["OMPI_COMM_WORLD_RANK"], WORLD_SIZE=os.environ["OMPI_COMM_WORLD_SIZE"]
        )
    dist.init_process_group("cgx")
    gloo = dist.new_group(backend="gloo")
    contenders = {name: contender(name, gloo) for name in options.contenders}
    results = {
        size: measure(contenders, size, options.runs if size <= 32 << 20 else 3, gloo)
        for size in options.sizes
    }
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
