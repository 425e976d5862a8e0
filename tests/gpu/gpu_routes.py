"""The ways in which a GPU's tensors can travel. The same checks run on real GPUs and on an emulated one."""

import contextlib
import dataclasses
import datetime
import multiprocessing
import os
import subprocess
import tempfile
import types
from pathlib import Path
from unittest import mock

import emulated_batch_norm
import lightning as L
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

import lightning_cgx
import lightning_cgx.fabric
from support import ranks
from support.hosts import run_on_hosts
from support.requirements import require

EMULATION = Path(lightning_cgx.library_path()).with_name("libemulated_gpu.so")
emulated = torch.ops.emulated
COMMUNICATORS = []  # the emulated ones that this process has made: their ranks and their limit on channels


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    real: bool
    nccl: bool
    ranks: int | None  # by default, one for each GPU
    variables: tuple = ()
    ranks_per_host: int | None = None  # by default, all are on one
    gpus: int = 1  # among which a given number of real ranks is dealt

    def __str__(self):
        return self.name


SHARING = (("CGX_SHARE_GPU", "1"),)
# The CPU's default differs between hosts, and NVLink would leave nothing to test.
COMPRESSING = (("CGX_INTRA_COMPRESS", "1"),)
# NCCL lets ranks use one GPU if it takes them for different hosts. That is slow, and good only for a test.
LOOPBACK = (
    *COMPRESSING,
    ("NCCL_HOSTID", "host{rank}"),
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_IB_DISABLE", "1"),
)

EMULATED_NCCL = Route("emulated-nccl", real=False, nccl=True, ranks=3)
EMULATED_SHARED = Route("emulated-shared", real=False, nccl=False, ranks=2, variables=SHARING)
EMULATED_LOOPBACK = Route("emulated-loopback", real=False, nccl=True, ranks=2, ranks_per_host=1)
EMULATED_2X2 = Route("emulated-2x2", real=False, nccl=True, ranks=4, variables=COMPRESSING, ranks_per_host=2)
CUDA_NCCL = Route("cuda-nccl", real=True, nccl=True, ranks=None, variables=COMPRESSING)
CUDA_SHARED = Route("cuda-shared", real=True, nccl=False, ranks=3, variables=SHARING)
CUDA_LOOPBACK = Route("cuda-loopback", real=True, nccl=True, ranks=2, variables=LOOPBACK, ranks_per_host=1)
CUDA_2X2 = Route("cuda-2x2", real=True, nccl=True, ranks=4, variables=LOOPBACK, ranks_per_host=2)


def on_routes(*routes):
    return pytest.mark.parametrize("route", routes, ids=str)


def require_emulation():
    require(EMULATION.exists(), "the emulated GPU, which `make test` builds")


def run_on_gpus(route, function, *args, env=None, backend="cgx", spawn=False, main=None, **options):
    """Calls `function(rank, device, *args)` on the ranks of `route`, as `run_ranks` does.

    `main` stands in for `rank_main`.
    """
    main = main or rank_main
    if not route.real:
        require_emulation()
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    size, per_host = route.ranks or torch.cuda.device_count(), route.ranks_per_host

    def variables(rank):
        own = {name: value.format(rank=rank) for name, value in route.variables}
        if route.real:  # some containers turn TF32 on, which the CPU's arithmetic would not match
            own["NVIDIA_TF32_OVERRIDE"] = "0"
        elif route.nccl:  # or a strategy would refuse the ranks for sharing a GPU
            own["CUDA_VISIBLE_DEVICES"] = f"{2 * rank},{2 * rank + 1}"
        if per_host:
            own |= {
                "TEST_HOST_NAME": f"node{rank // per_host}",
                "LOCAL_RANK": str(rank % per_host),
                "GLOO_SOCKET_IFNAME": "lo",
            }
        return own | (env or {})

    arguments, options = (route, backend, function, *args), {"backend": None, "env": variables, **options}
    if not (route.real or spawn):
        if per_host:
            return run_on_hosts(main, [per_host] * (size // per_host), *arguments, **options)
        return ranks.run_ranks(main, size, *arguments, **options)

    # Forking is safe only if none of the modules that the fork server imports has touched CUDA.
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(ranks, "CONTEXT", multiprocessing.get_context("spawn")),
    ):
        library = f"{directory}/host_name.so"
        subprocess.run(
            ["c++", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("host_name.cpp")],
            check=True,
            timeout=60,
        )
        with mock.patch.dict(os.environ, LD_PRELOAD=f"{library} {os.environ.get('LD_PRELOAD', '')}"):
            return ranks.run_ranks(main, size, *arguments, **options)


def rank_main(rank, route, backend, function, *args):
    if route.real:
        device = torch.device("cuda", rank % route.gpus if route.ranks else rank)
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
        # For FSDP, and its checkpointed blocks.
        get_amp_supported_dtype=lambda: [torch.half, torch.bfloat16],
        set_device=lambda index: None,
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: stream,
        Stream=lambda priority=0: torch.Stream("emulated"),
        Event=lambda: torch.Event("emulated"),
        batch_norm=emulated_batch_norm.register(),
    )
    torch._register_device_module("emulated", module)
    dist.Backend.backend_capability["cgx"].append("emulated")

    make_nccl.Options = dist.ProcessGroupNCCL.Options if dist.is_nccl_available() else make_options
    dist.ProcessGroupNCCL, dist.is_nccl_available = make_nccl, lambda: True
    return torch.device("emulated", 1)


def make_options():
    return types.SimpleNamespace(config=types.SimpleNamespace(max_ctas=-1))


def make_nccl(store, rank, size, options):
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert options.config.blocking == 1
    assert options.global_ranks_in_group[rank] == dist.get_rank()
    COMMUNICATORS.append((options.global_ranks_in_group, options.config.max_ctas))
    carrier = dist.ProcessGroup(store, rank, size)
    gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
    carrier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    emulated.add_nccl(carrier.boxed())
    return carrier._get_backend(torch.device("emulated"))


class EmulatedAccelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("emulated", 1)]

    @staticmethod
    def auto_device_count():
        return 2


def accelerator_for(device):
    if device.type == "cuda":
        return "cuda"
    # Lightning builds DDP under a CUDA stream on any accelerator.
    torch.cuda.Stream, torch.cuda.stream = lambda: None, contextlib.nullcontext
    return EmulatedAccelerator()


def fabric_on(device, **arguments):
    strategy = lightning_cgx.fabric.CgxStrategy(**arguments)
    fabric = L.Fabric(accelerator=accelerator_for(device), devices=1, strategy=strategy)
    fabric.launch()
    return fabric


def keep_busy(device, seconds=0.05):
    """Delays what is queued next on the current stream. The emulated streams put everything off anyway."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * 2e9))


def synchronize(device):
    torch.cuda.synchronize(device) if device.type == "cuda" else emulated.run_everything()
