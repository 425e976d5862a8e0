"""Three ranks make the same compressed calls without MPI and over it, and compare the bits.

The argument says whether the "program" starts MPI, through mpi4py, or the "library" does.
"""

import itertools
import os
import sys

import torch
import torch.distributed as dist

import lightning_cgx

RANK = int(os.environ["PMIX_RANK"])
SIZE = 3
SUBGROUPS = [[0, 2], [1, 2], [0, 1]]
ASK_FOR_MPI = {"CGX_CROSS_COMMUNICATOR_TYPE": "MPI"}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(RANK))


def reduce_in_every_group():
    groups = [(members, dist.new_group(members)) for members in SUBGROUPS]
    ours = [None, *(group for members, group in groups if RANK in members)]
    settings = [
        (1_500_001, torch.float32, {}),
        (70_000, torch.bfloat16, {"bits": 3, "codec": "minmax"}),
        (2, torch.float16, {"bits": 8}),
        (70_000, torch.float32, {"bits": 32}),
    ]
    tensors, in_flight = [], []
    for (numel, dtype, options), group in itertools.product(settings, ours):
        tensors.append(noise(numel).to(dtype))
        in_flight.append(lightning_cgx.all_reduce(tensors[-1], group=group, async_op=True, **options))
    for work in in_flight:
        work.wait()
    dist.all_reduce(exact := noise(1_500_001))
    assert 0.005 < (tensors[0] - exact).square().sum() / exact.square().sum() < 0.025
    return tensors


def run(name, store):
    dist.init_process_group("cgx", store=dist.PrefixStore(name, store), rank=RANK, world_size=SIZE)
    tensors = reduce_in_every_group()
    dist.destroy_process_group()
    return tensors


def refuse_to_train_alone():
    try:
        dist.init_process_group("cgx", store=dist.HashStore(), rank=0, world_size=1)
    except RuntimeError as error:
        assert "its size is 3 and torch's is 1" in str(error), error
    else:
        raise AssertionError("not refused")


def main(starter):
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), SIZE, RANK == 0)
    expected = run("without", store)

    os.environ.update(ASK_FOR_MPI)
    if starter == "program":
        sys.path.append(f"{sys.prefix}/optional")
        from mpi4py import MPI

        from_anyone = MPI.COMM_WORLD.irecv()  # would take a message of ours that strayed
    refuse_to_train_alone()
    assert all(map(torch.equal, run("with", store), expected))
    if starter == "program":
        MPI.COMM_WORLD.Barrier()
        MPI.COMM_WORLD.send("the program's", dest=(RANK + 1) % SIZE)
        assert from_anyone.wait() == "the program's"
    os.write(1, b"finished\n")


if __name__ == "__main__":
    main(sys.argv[1])
