"""Cuts the network under running jobs for a while, and prints which of them survive.

Every length and number of groups gets a job in a private network, and all jobs run at once. In an outage all
packets are dropped. In a stall only those of the default group's connections are, which is how it looks when
TCP resumes the connections at different times. Needs user namespaces, iproute2 and nftables.
"""

import argparse
import ctypes
import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
import torch.distributed as dist

import lightning_cgx

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.hosts import become_host

FORK = multiprocessing.get_context("fork")
NEW_NETWORK, NEW_HOST_NAME = 0x40000000, 0x04000000
DEADLINE = 120


def unshare(flags: int) -> None:
    assert ctypes.CDLL(None).unshare(flags) == 0


def rank_main(rank: int, ranks: int, group_count: int, meeting: Barrier) -> None:
    unshare(NEW_HOST_NAME)
    socket.sethostname(f"node{rank}")
    torch.set_num_threads(1)
    dist.init_process_group("cgx", init_method="tcp://127.0.0.1:29500", rank=rank, world_size=ranks)
    meeting.wait(), meeting.wait()
    groups = [None, *(dist.new_group() for _ in range(group_count - 1))]
    dist.barrier()
    meeting.wait(), meeting.wait()
    for group in groups:
        compressed = lightning_cgx.all_reduce(torch.ones(4096), group=group, async_op=True)
        dist.all_reduce(exact := torch.ones(1), group=group)
        compressed.wait()
        assert exact.item() == ranks
    dist.destroy_process_group()


def job_main(kind: str, seconds: float, groups: int, ranks: int, all_jobs: Barrier) -> None:
    become_host("switch")
    unshare(NEW_NETWORK)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    meeting = FORK.Barrier(ranks + 1, timeout=DEADLINE)
    processes = [
        FORK.Process(target=rank_main, args=(rank, ranks, groups, meeting), daemon=True)
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    meeting.wait()
    sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    ports = ",".join({str(int(address[-4:], 16)) for _, address, _, state, *_ in sockets if state == "01"})
    packets = f"tcp dport {{{ports}}}" if kind == "stall" else ""
    meeting.wait(), meeting.wait()
    all_jobs.wait()
    rule = f"table inet cut {{ chain in {{ type filter hook input priority 0; {packets} drop; }}; }}"
    subprocess.run(["nft", rule], check=True)
    end = time.monotonic() + seconds
    meeting.wait()
    time.sleep(max(0, end - time.monotonic()))
    subprocess.run(["nft", "delete table inet cut"], check=True)
    for process in processes:
        process.join(max(0, end + DEADLINE - time.monotonic()))
    sys.exit(any(process.exitcode != 0 for process in processes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kinds", nargs="+", choices=["outage", "stall"], default=["outage"])
    parser.add_argument("--seconds", nargs="+", type=float, default=[3, 7, 13, 15, 20, 26, 28, 31, 35])
    parser.add_argument("--groups", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--ranks", type=int, default=2, help="each on a host of its own")
    options = parser.parse_args()
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    cases = list(itertools.product(options.kinds, options.seconds, options.groups))
    all_jobs = FORK.Barrier(len(cases), timeout=DEADLINE)
    jobs = {case: FORK.Process(target=job_main, args=(*case, options.ranks, all_jobs)) for case in cases}
    for job in jobs.values():
        job.start()
    for (kind, seconds, groups), job in jobs.items():
        job.join()
        print(f"{kind} of {seconds:g} s, {groups} groups: {'FAILED' if job.exitcode else 'survived'}")
    sys.exit(any(job.exitcode for job in jobs.values()))


if __name__ == "__main__":
    main()
