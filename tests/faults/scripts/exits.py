"""Forks two ranks for each way to end, which then go through the interpreter's real exit."""

import gc
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import lightning_cgx


def start_work(rank):
    time.sleep(0.2 * rank)
    return [lightning_cgx.all_reduce(torch.ones(1 << 18), async_op=True) for _ in range(4)] + [
        dist.broadcast(torch.ones(9), 0, async_op=True)
    ]


def destroy_with_work_in_flight(rank):
    start_work(rank)
    dist.destroy_process_group()


def exit_with_work_in_flight(rank):
    return dist.new_group(), start_work(rank)


def exit_with_callbacks_pending(rank):
    return [work.get_future().then(lambda _: time.sleep(0.05)) for work in start_work(rank)]


def exit_with_a_hooked_model(_rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    lightning_cgx.register_hook(model)
    model(torch.ones(1, 64)).sum().backward()
    return model


def exit_with_a_call_unanswered(rank):
    if rank == 0:
        dist.barrier(async_op=True)


def raise_with_a_call_unanswered(rank):
    group = dist.new_group()
    if rank == 0:
        dist.barrier(group, async_op=True)
        raise ValueError("bad batch")
    dist.recv(torch.ones(1), 0)


ENDINGS = [
    destroy_with_work_in_flight,
    exit_with_work_in_flight,
    exit_with_callbacks_pending,
    exit_with_a_hooked_model,
    exit_with_a_call_unanswered,
    raise_with_a_call_unanswered,
]

gc.freeze()  # spares each exit a walk over all of torch
children = {}
for ending in ENDINGS:
    descriptor, store = tempfile.mkstemp()
    for rank in range(2):
        if child := os.fork():
            children.setdefault((ending, store), []).append(child)
            continue
        dist.init_process_group("cgx", init_method=f"file://{store}", rank=rank, world_size=2)
        kept_until_the_exit = ending(rank)
        sys.exit(0)
for (ending, store), pair in children.items():
    print(ending.__name__, [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in pair])
    if os.path.exists(store):
        os.remove(store)
