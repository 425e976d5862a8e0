"""Runs ranks on simulated hosts, which have names of their own but share the network."""

import ctypes
import datetime
import functools
import os
import socket
import subprocess
from pathlib import Path

import torch.distributed as dist

from support.ranks import run_ranks
from support.requirements import require

_NEW_MOUNTS, _NEW_HOST_NAME, _NEW_USERS = 0x00020000, 0x04000000, 0x10000000
_libc = ctypes.CDLL(None, use_errno=True)


@functools.cache
def _has_namespaces():
    return (
        subprocess.run(["unshare", "--map-root-user", "--uts", "true"], capture_output=True).returncode == 0
    )


def require_namespaces():
    require(_has_namespaces(), "user namespaces")


def _check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def become_host(name):
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(_NEW_USERS | _NEW_MOUNTS | _NEW_HOST_NAME))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    socket.sethostname(name)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # torch's store looks up each client's name, and stalls for 5 s if the name server drops the question.
    os.environ["RES_OPTIONS"] = "attempts:0"


def mount_private_shared_memory(size):
    """After `become_host`: gives this process a /dev/shm of its own, of a size such as "64m"."""
    _check(_libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, f"size={size}".encode()))


def _host_main(rank, names, backend, function, args):
    become_host(names[rank])
    os.environ["LOCAL_RANK"] = str(names[:rank].count(names[rank]))
    if backend:
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
    return function(rank, *args)


def run_on_hosts(function, layout, *args, backend="cgx", **options):
    """As `run_ranks`, with `layout[n]` ranks on the host "node<n>"."""
    require_namespaces()
    names = [f"node{host}" for host, ranks in enumerate(layout) for _ in range(ranks)]
    return run_ranks(_host_main, len(names), names, backend, function, args, backend=None, **options)
