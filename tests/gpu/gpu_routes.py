"""The ways in which a GPU's tensors can travel. The same checks run on real GPUs and on an emulated one."""

import dataclasses
import datetime
import multiprocessing
import os
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lightning_cgx  # noqa: F401
from support import ranks
from support.requirements import require

EMULATION = Path(__file__).with_name("libemulated_gpu.so")
emulated = torch.ops.emulated


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    real: bool
    nccl: bool
    ranks: int | None  # by default, one for each GPU
    variables: tuple = ()

    def __str__(self):
        return self.name


SHARING = (("CGX_SHARE_GPU", "1"),)
EMULATED_NCCL = Route("emulated-nccl", real=False, nccl=True, ranks=3)
EMULATED_SHARED = Route("emulated-shared", real=False, nccl=False, ranks=2, variables=SHARING)
CUDA_NCCL = Route("cuda-nccl", real=True, nccl=True, ranks=None)
CUDA_SHARED = Route("cuda-shared", real=True, nccl=False, ranks=3, variables=SHARING)
# NCCL lets two ranks use one GPU if it takes them for two hosts. That is slow, and good only for a test.
CUDA_LOOPBACK = Route(
    "cuda-loopback",
    real=True,
    nccl=True,
    ranks=2,
    variables=(("NCCL_HOSTID", "host{rank}"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")),
)
ROUTES = [EMULATED_NCCL, EMULATED_SHARED, CUDA_NCCL, CUDA_SHARED, CUDA_LOOPBACK]


def on_routes(*routes):
    return pytest.mark.parametrize("route", routes, ids=str)


def require_emulation():
    require(EMULATION.exists(), "the emulated GPU, which `make test` builds")


def run_on_gpus(route, function, *args, env=None, backend="cgx", **options):
    """Calls `function(rank, device, *args)` on the ranks of `route`, as `run_ranks` does."""
    if not route.real:
        require_emulation()
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def variables(rank):
        return {name: value.format(rank=rank) for name, value in route.variables} | (env or {})

    # Forking is safe only if none of the modules that the fork server imports has touched CUDA.
    context = multiprocessing.get_context("spawn") if route.real else ranks.CONTEXT
    size = route.ranks or torch.cuda.device_count()
    with mock.patch.object(ranks, "CONTEXT", context):
        return ranks.run_ranks(
            rank_main, size, route, backend, function, *args, backend=None, env=variables, **options
        )


def rank_main(rank, route, backend, function, *args):
    if route.real:
        device = torch.device("cuda", 0 if route.ranks else rank)
        torch.cuda.set_device(device)
    else:
        device = start_emulation()
    if backend:
        dist.init_process_group(backend.format(gpu=device.type), timeout=datetime.timedelta(seconds=90))
    return function(rank, device, *args)


def start_emulation():
    torch.ops.load_library(EMULATION)
    emulated.start()
    torch.utils.rename_privateuse1_backend("emulated")
    module = types.ModuleType("emulated")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: 1,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    torch._register_device_module("emulated", module)
    dist.Backend.backend_capability["cgx"].append("emulated")

    make_nccl.Options = dist.ProcessGroupNCCL.Options if dist.is_nccl_available() else types.SimpleNamespace
    dist.ProcessGroupNCCL, dist.is_nccl_available = make_nccl, lambda: True
    return torch.device("emulated", 1)


def make_nccl(store, rank, size, options):
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert options.global_ranks_in_group[rank] == dist.get_rank()
    carrier = dist.ProcessGroup(store, rank, size)
    gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
    carrier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    emulated.add_nccl(carrier.boxed())
    return carrier._get_backend(torch.device("emulated"))


def keep_busy(device, seconds=0.05):
    """Delays what is queued next on the current stream. The emulated streams put everything off anyway."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * 2e9))


def synchronize(device):
    torch.cuda.synchronize(device) if device.type == "cuda" else emulated.run_everything()
