"""The figures of `make gpu-check`: host time a bucket, memory over many steps, and GPT-2's step.

With several GPUs it uses them all. With one, two ranks share it over NCCL's sockets.
"""

import copy
import dataclasses
import statistics
import sys
import time

import torch
import torch.distributed as dist
from gpu_routes import CUDA_LOOPBACK, CUDA_NCCL, emulated, run_on_gpus, synchronize
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_cgx
from lightning_cgx._torch import hook

SCRATCH_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocabulary: int
    tokens: int
    steps: int


GPT2 = Size(layers=12, width=768, vocabulary=50257, tokens=1024, steps=6)
SMALL = Size(layers=10, width=128, vocabulary=1000, tokens=64, steps=200)


class Gpt(nn.Module):
    """GPT-2's shapes, with its head tied to its embedding."""

    def __init__(self, size):
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                size.width, size.width // 64, 4 * size.width, dropout=0, norm_first=True
            )
            for _ in range(size.layers)
        )

    def forward(self, tokens):
        hidden = self.tokens(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return nn.functional.cross_entropy(hidden @ self.tokens.weight.t() / 100, tokens)


def seconds_of_a_step(model, size, device):
    tokens = torch.randint(size.vocabulary, (size.tokens,)).to(device)
    model.zero_grad()
    synchronize(device)
    began = time.perf_counter()
    model(tokens).backward()
    synchronize(device)
    return time.perf_counter() - began


def bytes_held(device):
    """By tensors, and by torch's allocator with its cache."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    return (emulated.take_memory_usage()[0],) * 2


def memory_over_steps(device, size):
    """Runs first, while the group has yet to take its scratch memory."""
    model = DistributedDataParallel(Gpt(size).to(device), bucket_cap_mb=0.3)
    before = bytes_held(device)[0]
    lightning_cgx.register_hook(model)
    ours, held = bytes_held(device)[0] - before, []
    for _ in range(size.steps):
        seconds_of_a_step(model, size, device)
        dist.barrier()
        held.append(bytes_held(device))
    used, cached = (max(column) - column[0] for column in zip(*held[1:], strict=True))
    yield f"memory: {ours / 2**20:.1f} MiB taken before step 1"
    yield f"growth from step 2 to {size.steps}: {used >> 10} KiB in use, {cached >> 10} KiB with the cache"
    # A probe of the error keeps its sketches for a step, and torch reserves 2 MiB at a time for a stream.
    assert ours <= SCRATCH_BYTES and used < 1 << 20 and cached <= 8 << 20, (ours, used, cached)


def step_beside_stock_ddp(device, size):
    network = Gpt(size).to(device)
    stock = DistributedDataParallel(
        copy.deepcopy(network), process_group=dist.new_group(backend=peer_of(device))
    )
    ours, host_seconds, reduce = DistributedDataParallel(network), [], hook._REDUCE

    def timed(state, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        began = time.perf_counter()
        future = reduce(state, bucket)
        host_seconds.append(time.perf_counter() - began)
        return future

    hook._REDUCE = timed
    summary = hook.GradientCompression()._attach(ours)
    steps = [[seconds_of_a_step(model, size, device) for model in (ours, stock)] for _ in range(size.steps)]
    our_step, stock_step = (1e3 * statistics.median(column) for column in zip(*steps[2:], strict=True))
    yield from (line.strip() for line in summary.splitlines()[-2:])
    yield f"host time a bucket: {1e6 * statistics.median(host_seconds):.0f} us (target: under 500)"
    yield f"GPT-2, {size.tokens} tokens a rank: {our_step:.1f} ms a step; stock DDP {stock_step:.1f} ms"


def peer_of(device):
    return "nccl" if device.type == "cuda" else "cgx"  # the stand-in for NCCL is no backend of torch's


def measure(rank, device, small, large):
    torch.manual_seed(rank)
    figures = []
    for part, size in [(memory_over_steps, small), (step_beside_stock_ddp, large)]:
        for figure in part(device, size):
            figures.append(figure)
            if rank == 0:
                sys.stdout.write(f"figure: {figure}\n")  # at once, in case the rest runs out of time
    return figures


if __name__ == "__main__":
    route = CUDA_NCCL if torch.cuda.device_count() > 1 else CUDA_LOOPBACK
    print(f"figure: measured on the route {route}")
    run_on_gpus(route, measure, SMALL, GPT2)
