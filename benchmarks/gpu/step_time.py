"""Times a training step with one way of averaging gradients, and finds where the GPU's time goes in ours."""

import collections
import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from gpt import Gpt, Shape
from gpu_routes import synchronize
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import lightning_cgx

OURS, STOCK, BFLOAT16, POWER_SGD, ALONE = CONTENDERS = (
    "cgx, 4 bits",
    "stock DDP",
    "bfloat16 hook",
    "PowerSGD, rank 4",
    "no communication",
)
# What each kernel's name contains.
KERNELS = {
    "combine_kernel": "Encode, sum and decode",
    "MeasureRows": "Scales: rows",
    "SumBands": "Scales: bands",
    "MeasureColumns": "Scales: columns",
    "nccl": "NCCL, with its waits for other ranks",
}
# DDP rebuilds its buckets in the second step, and PowerSGD begins in the third.
UNTIMED_STEPS, TIMED_STEPS = 4, 5
# These end before the sixteenth, after which the replicas are compared.
PROFILED_STEPS = 3


@dataclasses.dataclass
class Timing:
    seconds: float
    host_seconds: float | None = None  # for a bucket
    kernels: dict[str, tuple[int, float]] = dataclasses.field(
        default_factory=dict
    )  # launches and seconds a step


def wrap(network: Gpt, contender: str, device: torch.device) -> DistributedDataParallel:
    # The emulated GPU's stand-in for NCCL is no backend of torch's.
    group = dist.new_group(backend="nccl") if contender != OURS and device.type == "cuda" else None
    model = DistributedDataParallel(network, process_group=group, gradient_as_bucket_view=True)
    if contender == OURS:
        lightning_cgx.register_hook(model, bits=4)
    elif contender == BFLOAT16:
        model.register_comm_hook(group, default_hooks.bf16_compress_hook)
    elif contender == POWER_SGD:
        state = powerSGD_hook.PowerSGDState(group, matrix_approximation_rank=4, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def kernels_of_a_step(launches: Iterable[tuple[str, float]], steps: int) -> dict[str, tuple[int, float]]:
    """Takes names and seconds in order.

    Each launch counts with its least time over the steps, as ranks that share a GPU interrupt each other.
    """
    times = collections.defaultdict(list)
    for name, seconds in launches:
        for sign in filter(name.__contains__, KERNELS):
            times[KERNELS[sign]].append(seconds)
    counts = {label: len(times[label]) // steps for label in KERNELS.values() if times[label]}
    return {
        label: (count, sum(min(times[label][i::count]) for i in range(count)))
        for label, count in counts.items()
    }


def profile_steps(step: Callable[[], float], activity: ProfilerActivity) -> list:
    with profile(activities=[activity]) as profiler:
        for _ in range(PROFILED_STEPS):
            step()
    return sorted(profiler.events(), key=lambda event: event.time_range.start)


def time_steps(rank: int, device: torch.device, contender: str, shape: Shape, batch: int) -> Timing:
    torch.manual_seed(rank)
    with device if device.type == "cuda" else contextlib.nullcontext():  # where drawing the weights is quick
        network = Gpt(shape)
    model = wrap(network.to(device), contender, device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=device.type == "cuda")
    rows = torch.randint(shape.vocabulary, (batch, shape.length + 1)).to(device)

    def step() -> float:
        synchronize(device)
        began = time.perf_counter()
        with model.no_sync() if contender == ALONE else contextlib.nullcontext():
            model(rows).backward()
        optimizer.step()
        optimizer.zero_grad()
        synchronize(device)
        return time.perf_counter() - began

    timing = Timing(statistics.median([step() for _ in range(UNTIMED_STEPS + TIMED_STEPS)][UNTIMED_STEPS:]))
    if contender != OURS:
        return timing
    buckets = [event for event in profile_steps(step, ProfilerActivity.CPU) if event.name == "cgx:bucket"]
    timing.host_seconds = statistics.median(event.cpu_time_total for event in buckets) / 1e6
    if device.type == "cuda":
        events = profile_steps(step, ProfilerActivity.CUDA)
        on_gpu = (event for event in events if event.device_type == torch.autograd.DeviceType.CUDA)
        launches = (
            (event.name, event.time_range.elapsed_us() / 1e6)
            for event in on_gpu
            if not event.is_user_annotation
        )
        timing.kernels = kernels_of_a_step(launches, PROFILED_STEPS)
    return timing
