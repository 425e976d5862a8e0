"""Runs a function on several real processes.

The processes are forked from a server that has imported torch and Lightning once, so they start at once.
"""

import contextlib
import datetime
import itertools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import signal
import socket
import time
import traceback

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.algorithms.ddp_comm_hooks",
        "lightning_cgx._pytorch",
        "lightning_cgx.fabric",
        "pytest",
    ]
)


# Not the kernel's choice, which it may give to another job's socket before rank 0 listens there. For the same
# reason each of pytest-xdist's workers has ports of its own.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN_PORTS = range(10_000 + _WORKER, 15_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
_PORTS = itertools.cycle(random.SystemRandom().sample(_OWN_PORTS, len(_OWN_PORTS)))


def free_port():
    for port in itertools.islice(_PORTS, 5000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port
    raise RuntimeError("no port from 10000 to 14999 is free")


def _rank_main(function, args, backend, variables, pipe):
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
    torch.set_num_threads(1)
    try:
        if backend:
            dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
        outcome = ("returned", function(int(variables["RANK"]), *args))
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        outcome = ("raised", traceback.format_exc())
    pipe.send_bytes(pickle.dumps(outcome))  # by value: a shared tensor would die with this process


def run_ranks(function, world_size, *args, backend="cgx", env=None, deadline=120):
    """Calls `function(rank, *args)` on each rank and returns the results in rank order.

    Ranks get RANK, WORLD_SIZE and their kin, and `env`: a dict, or a function from the rank to one.
    With `backend=None` they make no process group.
    """
    shared = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes, pending, results = [], {}, [None] * world_size
    try:
        for rank in range(world_size):
            own = env(rank) if callable(env) else env or {}
            variables = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank), **own}
            ours, theirs = CONTEXT.Pipe(duplex=False)
            process = CONTEXT.Process(target=_rank_main, args=(function, args, backend, variables, theirs))
            process.start()
            theirs.close()
            processes.append(process)
            pending[ours] = rank
        end = time.monotonic() + deadline
        while pending:
            ready = multiprocessing.connection.wait(pending, end - time.monotonic())
            assert ready, f"ranks {sorted(pending.values())} did not finish in {deadline} s"
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    ending, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    processes[rank].join(5)
                    ending, results[rank] = "died", f"exit code {processes[rank].exitcode}"
                assert ending == "returned", f"rank {rank} {ending}:\n{results[rank]}"
        for rank, process in enumerate(processes):
            process.join(max(1, end - time.monotonic()))
            assert process.exitcode == 0, f"rank {rank} ended with {process.exitcode}"
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()
