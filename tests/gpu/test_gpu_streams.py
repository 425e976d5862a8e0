"""The order of streams, what the host waits for, and what a fault does to NCCL."""

import itertools

import pytest
import torch
import torch.distributed as dist
from gpu_routes import (
    CUDA_LOOPBACK,
    CUDA_NCCL,
    CUDA_SHARED,
    EMULATED_NCCL,
    EMULATED_SHARED,
    emulated,
    keep_busy,
    on_routes,
    rank_main,
    require_emulation,
    run_on_gpus,
    synchronize,
)

import lightning_cgx
from support.hosts import run_on_hosts

NUMEL = 20_000


def late_tensor(device, value, step=1):
    """Returns zeros that become `value` when the current stream gets there."""
    tensor, source = (
        torch.zeros(NUMEL * step).to(device),
        torch.full((NUMEL * step,), float(value)).to(device),
    )
    synchronize(device)
    keep_busy(device)
    return tensor.copy_(source)[::step]


def holds_only(tensor, value):
    return bool((tensor.cpu() == value).all())


def compressed_sum(tensor):
    return lightning_cgx.all_reduce(tensor, async_op=True, codec="minmax")  # exact, on equal values


def sum_and_wait_on_another_stream(device, value):
    work = compressed_sum(tensor := late_tensor(device, value))
    with torch.Stream(device):
        work.wait()
        return holds_only(tensor, value * dist.get_world_size())


def sum_with_a_copy_at_the_end(device, value):
    compressed_sum(tensor := late_tensor(device, value, step=2)).wait()
    return holds_only(tensor, value * dist.get_world_size())


def sum_and_call_back(device, value):
    tensor = late_tensor(device, value)
    future = compressed_sum(tensor).get_future().then(lambda done: done.value()[0].clone())
    return holds_only(future.wait(), value * dist.get_world_size())


def gather_what_is_dropped(device, value):
    outputs = [torch.zeros(NUMEL).to(device) for _ in range(dist.get_world_size())]
    work = dist.all_gather(outputs, late_tensor(device, value), async_op=True)
    torch.zeros(NUMEL).to(device).cpu()  # reuses the input's memory, if the allocator may
    work.wait()
    return all([holds_only(each, value) for each in outputs])


SCENES = [
    sum_and_wait_on_another_stream,
    sum_with_a_copy_at_the_end,
    sum_and_call_back,
    gather_what_is_dropped,
]
VALUES = itertools.cycle(range(1, 62))  # so that what an earlier call left in a buffer is wrong


def play(device):
    """Returns whether all results were right."""
    right = []
    for scene in SCENES:
        if device.type == "emulated":
            emulated.hold(True)
        right.append(scene(device, next(VALUES)))
        if device.type == "emulated":
            emulated.hold(False)
        synchronize(device)
        dist.barrier()
    return all(right)


def play_on_several_streams(rank, device):
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream(priority=-1)):
        with torch.cuda.stream(stream):
            assert play(device)


@on_routes(CUDA_NCCL, CUDA_SHARED, CUDA_LOOPBACK)
def test_results_wait_for_a_busy_stream(route):
    run_on_gpus(route, play_on_several_streams)


def leave_out_each_wait(rank, device):
    assert play(device)
    emulated.take_notes()
    assert play(device)
    waits = sorted({note[6:] for note in emulated.take_notes() if note.startswith("wait: ")})
    dist.broadcast_object_list(waits := [waits])
    harmful = {}
    for wait in waits[0]:
        emulated.omit(wait)
        harmful[wait] = not play(device)
    emulated.omit("")
    assert play(device)
    return harmful


# torch's futures also tell the allocator of the streams that use them. No tensor here is dropped that early.
TORCHS_OWN = {"allocator for callback", "allocator for caller"}
WAITS = {
    EMULATED_NCCL: {
        "side for caller",
        "caller for side",
        "allocator for side",
        "callback for side",
        "caller for callback",
    },
    EMULATED_SHARED: {
        "side for caller",
        "host for side's kernel",
        "host for side's copy",
        "caller for callback",
    },
}


@on_routes(*WAITS)
def test_every_wait_is_there_and_is_needed(route):
    outcomes = run_on_gpus(route, leave_out_each_wait)
    # Through the host, a result is complete before its future is.
    idle = TORCHS_OWN | (set() if route.nccl else {"callback for side"})
    assert set(outcomes[0]) - idle == WAITS[route]
    assert {wait for wait in WAITS[route] if any(each[wait] for each in outcomes)} == WAITS[route]


def test_uneven_hosts_also_wait_for_nccls_own_stream():
    require_emulation()
    outcomes = run_on_hosts(rank_main, [2, 1], EMULATED_NCCL, "cgx", leave_out_each_wait, backend=None)
    assert any(each["side for nccl"] for each in outcomes)


def call_without_waiting(rank, device):
    tensor, counts = torch.ones(NUMEL).to(device), torch.ones(9, dtype=torch.int64).to(device)

    def calls():
        works = [compressed_sum(tensor), dist.all_reduce(counts, async_op=True)]
        for work in works:
            work.get_future().then(lambda done: done.value()[0]).wait()
            work.wait()
        dist.broadcast(tensor, 0)
        return works

    calls()  # connects, and loads the kernels
    dist.barrier()
    if device.type == "emulated":
        emulated.hold(True)
        emulated.take_notes()
    keep_busy(device, seconds=3)
    if rank == 0:
        works = calls()  # while the other ranks have yet to agree
        dist.distributed_c10d._get_default_store().set("called", "")
    else:
        dist.distributed_c10d._get_default_store().wait(["called"])
        works = calls()
    assert not any(work.is_completed() for work in works)

    if device.type == "emulated":
        assert not [note for note in emulated.take_notes() if "host" in note]
        assert emulated.pending_work() > 0
        emulated.hold(False)
    dist.barrier()
    assert all(work.is_completed() for work in works)
    assert emulated.pending_work() == 0 if device.type == "emulated" else torch.cuda.current_stream().query()
    assert holds_only(tensor, dist.get_world_size() ** 2)


@on_routes(EMULATED_NCCL, CUDA_NCCL, CUDA_LOOPBACK)
def test_only_a_barrier_makes_the_host_wait(route):
    run_on_gpus(route, call_without_waiting)


def disagree(rank, tensor):
    dist.broadcast(tensor, 1) if rank == 0 else dist.all_reduce(tensor)


def leave_before_a_sum(rank, tensor):
    if rank == 1:
        dist.destroy_process_group()
        return
    compressed_sum(tensor).wait()


def leave_a_receiver(rank, tensor):
    if rank == 0:
        dist.recv(tensor, 1)
    else:
        dist.destroy_process_group()


def meet_a_fault(rank, device, fault, cause):
    tensor = torch.ones(NUMEL).to(device)
    compressed_sum(tensor).wait()
    dist.all_reduce(tensor)
    dist.barrier()
    try:
        fault(rank, tensor)
        if not dist.is_initialized():
            return
        tensor.cpu()  # hangs unless NCCL is aborted
        dist.barrier()
    except dist.DistBackendError as error:
        assert cause in str(error)
    else:
        pytest.fail("no error")
    with pytest.raises(dist.DistBackendError, match=cause):
        dist.all_reduce(tensor)
    dist.destroy_process_group()
    if device.type == "emulated":
        assert [note for note in emulated.take_notes() if "abort" in note[:11] or "shutdown" in note] == [
            "nccl: abort"
        ] * 2


@pytest.mark.parametrize(
    ("route", "fault", "cause"),
    [
        (EMULATED_NCCL, disagree, "the ranks made different calls"),
        (EMULATED_NCCL, leave_before_a_sum, "without taking part"),
        (EMULATED_NCCL, leave_a_receiver, "without taking part"),
        (CUDA_LOOPBACK, leave_before_a_sum, "without taking part"),
    ],
    ids=lambda each: getattr(each, "__name__", str(each).split()[0]),
)
def test_a_fault_aborts_nccl_and_names_its_cause(route, fault, cause):
    run_on_gpus(route, meet_a_fault, fault, cause)
