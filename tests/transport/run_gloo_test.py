"""Runs the tests of gloo_test.cpp, in the library that the argument names. The ranks are threads."""

import datetime
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

RANKS = 3
# Longer than the test may take, so that a wait that only times out is a failure.
TIMEOUT = datetime.timedelta(hours=1)


def connect(store, rank):
    group = dist.ProcessGroup(store, rank, RANKS)
    gloo = dist.ProcessGroupGloo(store, rank, RANKS, TIMEOUT)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return group


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.ops.load_library(sys.argv[1])
    with ThreadPoolExecutor(RANKS) as pool:
        groups = list(pool.map(connect, [dist.HashStore()] * RANKS, range(RANKS)))
    sys.exit(torch.ops.cgx_test.run([group.boxed() for group in groups]))
