"""On a GPU, autograd makes DDP's calls from a thread of its own. They still count as the program's."""

import threading

import pytest
import torch
import torch.distributed as dist
from gpu_routes import CUDA_SHARED, EMULATED_NCCL, EMULATED_SHARED, on_routes, run_on_gpus

QUICK = {"CGX_LIVENESS_TIMEOUT": "4"}


def in_backward(device, action):
    """Calls `action` where DDP's hook would be called."""
    threads = []

    def hook(_gradient):
        threads.append(threading.get_ident())
        action()

    weight = torch.ones(1, device=device, requires_grad=True)
    weight.register_hook(hook)
    weight.backward(torch.ones(1, device=device))
    assert len(threads) == 1 and threads[0] != threading.get_ident()


def deadlock(rank, device, wait_in_backward):
    groups = [dist.new_group(), dist.new_group()]
    dist.barrier()
    in_backward(device, lambda: dist.all_reduce(torch.ones(1, device=device)))

    def wait():
        dist.all_reduce(torch.ones(1), group=groups[min(rank, 1)])

    with pytest.raises(RuntimeError, match="the ranks wait for each other"):
        in_backward(device, wait) if wait_in_backward else wait()


@on_routes(EMULATED_NCCL, EMULATED_SHARED, CUDA_SHARED)
@pytest.mark.parametrize("wait_in_backward", [False, True])
def test_a_deadlock_is_found_after_and_within_a_backward_pass(route, wait_in_backward):
    run_on_gpus(route, deadlock, wait_in_backward, env=QUICK)


def swap_groups(rank, device):
    groups = [dist.new_group(), dist.new_group()]
    dist.barrier(groups[0])
    in_backward(device, lambda: dist.barrier(groups[0]))
    works = [
        dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in groups[:: -1 if rank else 1]
    ]
    with pytest.raises(dist.DistBackendError, match="same members in different orders"):
        for work in works:
            work.wait()


@on_routes(EMULATED_SHARED, CUDA_SHARED)
def test_swapped_groups_are_found_after_a_backward_pass(route):
    run_on_gpus(route, swap_groups)
