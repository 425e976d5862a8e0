"""Goes through a launch as CgxStrategy would, but without Lightning, which is slow to import."""

import argparse
import json
import multiprocessing
import os
import socket
import sys
from typing import TextIO

import torch

from lightning_cgx._backend import groups, variables
from lightning_cgx._backend.collectives import boxed_group
from lightning_cgx._launch import roll_call
from lightning_cgx._launch.environment import Environment
from lightning_cgx._launch.roll_call import Gpus, Place

_REPORTED = (
    "global_rank",
    "world_size",
    "node_rank",
    "num_nodes",
    "local_rank",
    "local_world_size",
    "device_index",
    "launcher",
    "main_address",
    "main_port",
)

# A training keeps the port, and turns away a surplus process however late it is. A doctor must wait for one.
_SETTLE_SECONDS = 2.0


def run(options: argparse.Namespace) -> int:
    """Returns the exit status."""
    return _run_process(options, {})


def _run_process(options: argparse.Namespace, own_variables: dict[str, str]) -> int:
    os.environ.update(own_variables)
    children: list[multiprocessing.process.BaseProcess] = []
    try:
        visible = torch.cuda.device_count() if options.assume_gpus is None else options.assume_gpus
        devices = options.devices or visible or 1
        environment = Environment(timeout=options.timeout)
        environment._set_counts(devices, options.num_nodes)
        # Lightning would reject too many devices before it starts anything.
        if not environment._read().is_refused() and not 0 < visible < devices:
            _start_others(environment, options, children)
        uuids = roll_call.cuda_uuids(visible) if options.assume_gpus is None else [""] * visible
        gpus = Gpus(uuids, range(devices))
        place = environment._call_roll(gpus, roll_call.DEFAULT_TIMEOUT, settle=_SETTLE_SECONDS)
        os.environ.update(variables.unset_among(roll_call.job.library_variables))
        _report(place, options)
        if place.device_index is not None and options.assume_gpus is None:
            _try_links(place, torch.device("cuda", place.device_index), options)
        elif options.bandwidth:
            _try_links(place, torch.device("cpu"), options)
        status = 0
    except (RuntimeError, ValueError) as error:
        _write(sys.stderr, f"lightning-cgx: {error}")
        status = 1
    except KeyboardInterrupt:
        status = 130
    for child in children:
        child.join(None if status == 0 else 2)
        child.kill()
        status = status or int(child.exitcode != 0)
    return status


def _start_others(
    environment: Environment, options: argparse.Namespace, children: list[multiprocessing.process.BaseProcess]
) -> None:
    place = environment._place()
    if not place.starts_others:
        return
    environment._begin_self_launch()
    for local_rank in range(1, place.local_world_size):
        child = multiprocessing.get_context("fork").Process(target=_run_child, args=(options, local_rank))
        child.start()
        children.append(child)


def _run_child(options: argparse.Namespace, local_rank: int) -> None:
    sys.exit(_run_process(options, {"LOCAL_RANK": str(local_rank)}))


def _report(place: Place, options: argparse.Namespace) -> None:
    _write(_prose(options), place.summary)
    _write(_prose(options), place.warning)
    if options.json:
        facts = {name: getattr(place, name) for name in _REPORTED}
        facts |= {"host": socket.gethostname(), "interface": os.environ.get("GLOO_SOCKET_IFNAME")}
        _write(sys.stdout, json.dumps(facts))


def _try_links(place: Place, device: torch.device, options: argparse.Namespace) -> None:
    with roll_call.starting_up():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        roll_call.make_group(place, groups.NAME, None, device)
    checks = [torch.ops.cgx._rehearse] + [torch.ops.cgx._measure_bandwidth] * options.bandwidth
    for check in checks:
        text = check(boxed_group(None), torch.empty(0, device=device))
        _write(_prose(options), text if place.global_rank == 0 else "")
    if options.bandwidth:
        text = torch.ops.cgx._describe_slowest_link(boxed_group(None))
        _write(_prose(options), text if place.global_rank == 0 else "")
    torch.distributed.destroy_process_group()


def _prose(options: argparse.Namespace) -> TextIO:
    return sys.stderr if options.json else sys.stdout


def _write(stream: TextIO, text: str) -> None:
    if text:
        stream.write(text + "\n")  # in one piece, since the processes may share the stream
        stream.flush()
