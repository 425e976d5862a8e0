"""Calls that overlap each other and the end of their group. Beside this file, `run` runs them sanitized."""

import dataclasses
import datetime
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import lightning_cgx
from gpu.gpu_routes import EMULATED_2X2, EMULATED_NCCL, EMULATED_SHARED, emulated, on_routes, run_on_gpus
from support.hosts import run_on_hosts
from support.stress import stress

DEADLINE = 60


def test_mixed_calls_in_flight_on_the_host():
    run_on_hosts(stress, [3, 1], 200)


def stress_a_gpu(rank, device):
    stress(rank, 100, device)


@on_routes(EMULATED_2X2, dataclasses.replace(EMULATED_SHARED, ranks=4))
def test_mixed_calls_in_flight_on_a_gpu(route):
    run_on_gpus(route, stress_a_gpu)


def abort_during_calls(rank, device="cpu"):
    """One thread keeps calling, while another aborts the group or learns that a peer has."""

    def call_until_refused(group, futures, under_way):
        with pytest.raises(dist.DistBackendError, match=r"aborted the group|destroyed"):
            while True:
                compressed, exact = torch.ones(20_000).to(device), torch.ones(2000).to(device)
                works = [lightning_cgx.all_reduce(compressed, group=group, async_op=True)]
                works.append(group.allreduce([exact], dist.ReduceOp.MAX))
                futures += [work.get_future().then(lambda done: done.value()) for work in works]
                if len(futures) > 6:
                    under_way.set()
                    works[0].wait(datetime.timedelta(seconds=DEADLINE))

    for culprit in range(dist.get_world_size()):
        group, futures, under_way = dist.new_group(), [], threading.Event()
        with ThreadPoolExecutor(1) as thread:
            calling = thread.submit(call_until_refused, group, futures, under_way)
            assert under_way.wait(DEADLINE), calling.result(0)
            dist.barrier()
            if rank == culprit:
                group.abort()
            calling.result(DEADLINE)
        dist.destroy_process_group(group)
        assert all(future.done() for future in futures)


def test_a_group_is_aborted_during_calls_on_the_host():
    run_on_hosts(abort_during_calls, [2, 1])


@on_routes(EMULATED_NCCL, EMULATED_SHARED)
def test_a_group_is_aborted_during_calls_on_a_gpu(route):
    run_on_gpus(route, abort_during_calls)


def resume_after_the_end(rank, device, stuck_copying_to):
    stuck, released, threads = threading.Event(), threading.Event(), []

    def copy(target, source, non_blocking=False):
        if target.is_cpu == (stuck_copying_to == "host") and not stuck.is_set():
            threads.append(threading.get_native_id())
            stuck.set()
            released.wait(DEADLINE)
        torch.ops.aten._copy_from(source, target, non_blocking)
        return target

    group, tensor = dist.new_group(), torch.full((5000,), float(rank)).to(device)
    library = torch.library.Library("aten", "IMPL")
    library.impl("copy_", copy, "PrivateUse1")
    work = dist.all_reduce(tensor, dist.ReduceOp.MAX, group, async_op=True)
    assert stuck.wait(DEADLINE)
    dist.barrier()

    group.abort()
    with pytest.raises(dist.DistBackendError, match="aborted the group"):
        work.wait()
    dist.destroy_process_group(group)
    del group, work
    gc.collect()

    emulated.take_notes()
    released.set()
    end = time.monotonic() + DEADLINE
    while os.path.exists(f"/proc/self/task/{threads[0]}"):
        assert time.monotonic() < end, "the abandoned thread has not ended"
        time.sleep(0.01)
    return emulated.take_notes()


@pytest.mark.parametrize(
    ("stuck_copying_to", "sign_of_life"),
    [("host", "the host read a tensor"), ("gpu", "wait: host for side's copy")],
    ids=["before Gloo", "after Gloo"],
)
def test_a_staged_call_that_was_abandoned_resumes_after_its_group_is_gone(stuck_copying_to, sign_of_life):
    for notes in run_on_gpus(EMULATED_SHARED, resume_after_the_end, stuck_copying_to):
        assert sign_of_life in notes
