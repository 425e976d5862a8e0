"""Launches that NCCL cannot take as they are: ranks locked out of each other's GPUs, and MIG instances."""

import contextlib
import os
import sys
from io import StringIO
from types import SimpleNamespace
from unittest import mock

import pytest

from lightning_cgx.__main__ import main
from support.hosts import run_on_hosts
from support.ranks import free_port

P2P, MULTI_RANK = "NCCL_P2P_DISABLE", "NCCL_MULTI_RANK_GPU_ENABLE"


def run_doctor(port, visible, uuid=None, nccl=(2, 28, 9), model="A100", **variables):
    """Runs `doctor` with one GPU of a stand-in for CUDA. Returns its output and its settings for NCCL."""
    sys.argv[1:] = ["doctor"] if uuid else ["doctor", "--assume-gpus=1"]
    with (
        mock.patch.dict(os.environ, MASTER_PORT=str(port), CUDA_VISIBLE_DEVICES=str(visible), **variables),
        mock.patch("lightning_cgx._launch.doctor._SETTLE_SECONDS", 0),
        mock.patch("torch.cuda.device_count", return_value=1),
        mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(uuid=uuid, name=model)),
        mock.patch("torch.cuda.nccl.version", return_value=nccl),
        mock.patch("torch.cuda.set_device"),
        mock.patch("lightning_cgx._launch.doctor._try_links") as rehearsal,
        contextlib.redirect_stdout(StringIO()) as output,
        contextlib.redirect_stderr(output),
    ):
        status = main()
        settings = {name: os.environ[name] for name in (P2P, MULTI_RANK) if name in os.environ}
    assert [str(call.args[1]) for call in rehearsal.mock_calls] == (["cuda:0"] if uuid and not status else [])
    return output.getvalue(), "refused" if status else settings


def run_launches(rank, launches, ports):
    """Each has a port of its own, since the store of one that was refused lingers for a moment."""
    return launches(rank, lambda *arguments, **options: run_doctor(ports.pop(), *arguments, **options))


def outcomes_of(launches):
    """Ranks 0 and 1 share a host. All three ranks must get the same settings."""
    ranks = run_on_hosts(run_launches, [2, 1], launches, list({free_port() for _ in range(12)}), backend=None)
    for name, (_, settings) in ranks[0].items():
        assert [rank[name][1] for rank in ranks] == [settings] * 3, name
    return {name: each[0] for name, each in ranks[0].items()}, {
        name: each[1] for name, each in ranks[0].items()
    }


def with_own_gpus(rank, launch):
    return {
        "hidden": launch(rank, f"uuid{rank}"),
        "hidden by Slurm": launch(rank, SLURM_STEP_GPUS=str(rank), SLURM_GPUS_PER_TASK="1"),
        "hidden in the job's control group": launch(rank, SLURM_STEP_GPUS=str(rank + 4)),
        "locked out": launch(0, f"uuid{rank}"),
        "locked out in a plan": launch(0, SLURM_STEP_GPUS=str(rank), SLURM_GPUS_PER_TASK="1"),
        "the user's choice": launch(0, f"uuid{rank}", NCCL_P2P_DISABLE="0"),
        "no NCCL": launch(0, f"uuid{rank}", CGX_SHARE_GPU="1"),
    }


def test_peer_to_peer_is_turned_off_where_ranks_are_locked_out_of_each_others_gpus():
    printed, settings = outcomes_of(with_own_gpus)
    assert settings == {
        "hidden": {},
        "hidden by Slurm": {},
        "hidden in the job's control group": {},
        "locked out": {P2P: "1"},
        "locked out in a plan": {P2P: "1"},
        "the user's choice": {P2P: "0"},
        "no NCCL": {},
    }
    for phrase in ("ranks 0-1 on node0 are locked out", f"{P2P}=1 is set", "--gpus-per-node"):
        assert phrase in printed["locked out"]
    assert f"{P2P} is set already" in printed["the user's choice"]
    assert "NCCL" not in printed["hidden"]


def with_instances(rank, launch):
    instance = f"MIG-{rank}"
    return {
        "old NCCL": launch(instance, "parent"),
        "old NCCL, in a plan": launch(instance),
        "old NCCL, by number": launch(rank, f"instance{rank}", model="A100 MIG 1g.5gb"),
        "old NCCL on one rank": launch(instance, "parent", nccl=(2, 31, 2) if rank else (2, 30, 7)),
        "new NCCL": launch(instance, "parent", nccl=(2, 31, 2)),
        "preloaded NCCL": launch(instance, "parent", NCCL_MULTI_RANK_GPU_ENABLE="1"),
        "one a GPU": launch(instance, f"parent{rank}"),
        "one a host": launch(instance if rank else "3"),
    }


@pytest.mark.slow
def test_mig_instances_of_one_gpu_are_enabled_or_refused():
    printed, settings = outcomes_of(with_instances)
    refused = {name for name in settings if name.startswith("old NCCL")}
    assert settings == dict.fromkeys(refused, "refused") | {
        "new NCCL": {MULTI_RANK: "1"},
        "preloaded NCCL": {MULTI_RANK: "1"},
        "one a GPU": {},
        "one a host": {},
    }
    for name in refused:
        assert "MIG instances" in printed[name] and "ranks 0-1 on node0" in printed[name]
        assert "NCCL 2.31" in printed[name]
    assert f"{MULTI_RANK}=1 is set" in printed["new NCCL"]
