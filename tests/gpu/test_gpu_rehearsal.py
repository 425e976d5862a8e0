"""What happens before a GPU's first gradient, and when NCCL cannot start or cannot be stopped."""

import argparse
import contextlib
import io
import logging
import os
import re
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gpu_routes import (
    COMMUNICATORS,
    CUDA_LOOPBACK,
    CUDA_SHARED,
    EMULATED_NCCL,
    EMULATED_SHARED,
    emulated,
    fabric_on,
    on_routes,
    run_on_gpus,
)
from lightning.fabric.utilities.rank_zero import rank_zero_only
from torch import nn

import lightning_cgx
from lightning_cgx._launch import doctor

pytestmark = pytest.mark.smoke
TIMES = r"[\d.]+ MiB take ([\d.]+) ms compressed and ([\d.]+) ms by (NCCL|Gloo)'s all-reduce"


def summary_for(device, layer=None, **arguments):
    """What setting a model up logs."""
    runner = fabric_on(device, **arguments)
    layer = nn.Linear(64, 64) if layer is None else layer
    logs = [logging.getLogger(name) for name in ("lightning.fabric", "lightning.pytorch", "lightning_cgx")]
    handler = logging.StreamHandler(io.StringIO())
    for log in logs:
        log.addHandler(handler)
    with mock.patch.object(rank_zero_only, "rank", 0):  # so that every rank has its say
        runner.setup(layer)
    for log in logs:
        log.removeHandler(handler)
    return handler.stream.getvalue().strip()


def rehearse(rank, device):
    layer = nn.Linear(64, 64, dtype=torch.bfloat16)
    state = torch.get_rng_state()
    summary = summary_for(device, layer)
    assert torch.equal(torch.get_rng_state(), state)
    return summary, len(COMMUNICATORS)


@on_routes(EMULATED_NCCL, EMULATED_SHARED, CUDA_LOOPBACK, CUDA_SHARED)
def test_the_summary_has_the_rehearsals_verdict_and_times(route):
    results = run_on_gpus(route, rehearse)
    summary = results[0][0]
    assert set(results) == {(summary, 2 if route == EMULATED_NCCL else 0)}
    assert "rehearsal: the GPUs give the CPU's bits" in summary
    compressed, exact, peer = re.search(TIMES, summary).groups()
    assert peer == ("NCCL" if route.nccl else "Gloo")
    assert compressed == exact or ("slower here" in summary) == (float(compressed) > float(exact))


def rehearse_in_other_places(rank, device):
    summaries = {"exact": summary_for(device, bits=32), "communicators": len(COMMUNICATORS)}
    emulated.delay_all_to_alls(300)
    with mock.patch.dict(os.environ, NCCL_MIN_NCHANNELS="32"):
        summaries["slow"] = summary_for(device)
    # A new server on the same port would race with the old one.
    store, size = dist.PrefixStore("again", dist.distributed_c10d._get_default_store()), dist.get_world_size()
    dist.destroy_process_group()
    emulated.set_gpu(1 + rank, [-1], False)
    dist.init_process_group("cgx", store=store, rank=rank, world_size=size)
    return summaries | {"nvlink": summary_for(device)}


def test_the_summary_says_when_compression_is_slower_or_needless():
    summaries = run_on_gpus(EMULATED_NCCL, rehearse_in_other_places)[0]
    assert summaries["exact"].endswith("give the CPU's bits") and summaries["communicators"] == 1
    assert re.search(f"compression is slower here: {TIMES}. Pass bits=32", summaries["slow"])
    assert "NCCL_MIN_NCHANNELS=32 lifts the limit of 4 channels" in summaries["slow"]
    assert "1.0x fewer bytes" in summaries["nvlink"] and "NVLink joins them" in summaries["nvlink"]


def rehearse_with_a_bad_gpu(rank, device):
    if rank == 1:
        emulated.corrupt_all_gathers()
    model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64).to(device), init_sync=False)
    with pytest.raises(dist.DistBackendError, match=r"4 bits.*wrong result on rank 1 \([^,]*\):.*bits=32"):
        lightning_cgx.register_hook(model)
    lightning_cgx.register_hook(model, bits=32)  # the way round


def test_a_wrong_result_stops_every_rank():
    run_on_gpus(EMULATED_NCCL, rehearse_with_a_bad_gpu)


def see_the_doctor(rank, device):
    place = types.SimpleNamespace(global_rank=rank)
    doctor.roll_call.make_group = lambda *_: None  # the group is there
    with contextlib.redirect_stdout(io.StringIO()) as output:
        doctor._try_links(place, device, argparse.Namespace(bandwidth=False, json=False))
    return output.getvalue()


def test_the_doctor_rehearses_too():
    first, *others = run_on_gpus(EMULATED_NCCL, see_the_doctor)
    assert "give the CPU's bits" in first and re.search(TIMES, first) and others == ["", ""]


# NCCL's own words.
ADVICE = {
    "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000": "CGX_SHARE_GPU=1",
    "Multiple Ranks are using the same GPU/Partition": "CGX_SHARE_GPU=1",
    "Cuda failure 2 'out of memory'": "no memory left",
    "Cuda failure 101 'invalid device ordinal'": "NCCL_P2P_DISABLE=1",
    "Error while creating shared memory segment /dev/shm/nccl-Xq (size 9637888)": "--shm-size",
    "Bootstrap : no socket interface found": "NCCL_SOCKET_IFNAME",
    "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'": "driver is too old",
    "socketStartConnect: Connect to 127.0.0.1<4711> failed : No route to host": "NCCL_SOCKET_IFNAME",
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed": "NCCL_DEBUG=INFO",
}


def fail_to_start(rank, device):
    for number, (cause, advice) in enumerate(ADVICE.items()):

        def refuse(cause=cause):
            raise RuntimeError(cause)

        dist.ProcessGroupNCCL.Options, group = refuse, dist.new_group()
        with pytest.raises(dist.DistBackendError, match="NCCL could not start") as raised:
            lightning_cgx.all_reduce(torch.ones(9).to(device), group=group, bits=[4, 32][number % 2])
        message = str(raised.value)
        assert cause in message
        assert {each for each in ADVICE.values() if each in message} == {advice}


def test_a_failed_start_gives_nccls_cause_and_the_advice_that_fits_it():
    run_on_gpus(EMULATED_NCCL, fail_to_start)


def use_one_gpu_together(rank, device):
    with pytest.raises(dist.DistBackendError, match=r"NCCL could not start on .*CGX_SHARE_GPU=1"):
        dist.all_reduce(torch.ones(1).to(device))


@on_routes(CUDA_SHARED)
def test_ranks_that_nccl_refuses_are_told_of_the_switch(route):
    run_on_gpus(route, use_one_gpu_together, env={"CGX_SHARE_GPU": "0"})


def take_another_branch(rank, device):
    dist.all_reduce(tensor := torch.ones(9).to(device))
    dist.barrier()
    if rank == 0:
        emulated.block_in_nccl()  # as NCCL does at its first use of an algorithm
    with pytest.raises(dist.DistBackendError, match="different calls"):
        dist.broadcast(tensor, 0) if rank == 0 else dist.barrier()


def test_a_new_kind_of_call_waits_for_agreement_before_it_enters_nccl():
    run_on_gpus(EMULATED_NCCL, take_another_branch)


def get_stuck_in_nccl(rank, device, log):
    dist.all_reduce(tensor := torch.ones(9).to(device))
    dist.barrier()
    if rank == 0:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        emulated.block_in_nccl()
        dist.all_reduce(tensor)
    with pytest.raises(dist.DistBackendError):
        dist.barrier()


@pytest.mark.slow
def test_a_rank_that_is_blocked_inside_nccl_exits_with_the_cause(tmp_path):
    with pytest.raises(AssertionError, match=r"rank 0 died:\s+exit code 1"):
        run_on_gpus(EMULATED_NCCL, get_stuck_in_nccl, tmp_path / "log")
    assert re.search(r"different calls.*blocked inside NCCL", (tmp_path / "log").read_text(), re.DOTALL)


def call_during_a_capture(rank, device):
    dist.all_reduce(tensor := torch.ones(9).to(device))
    dist.barrier()
    assert not [note for note in emulated.take_notes() if "spoilt" in note]
    emulated.set_capturing(True)
    with pytest.raises(RuntimeError, match="in a CUDA graph"):
        dist.all_reduce(tensor)
    emulated.set_capturing(False)


def test_a_graph_capture_is_neither_joined_nor_spoilt():
    run_on_gpus(EMULATED_NCCL, call_during_a_capture)
