"""Launches that must not train. Each process that can be reached gives the cause."""

import contextlib
import json
import logging
import os
import re
import signal
import socket
import sys
import threading
import time
from io import StringIO

import pytest
import torch.distributed as dist
from recorded_fit import Recorder, make_trainer

import lightning_cgx
from lightning_cgx.__main__ import main as command
from support.hosts import run_on_hosts
from support.ranks import free_port, run_ranks


def outcome_of_fit(timeout):
    try:
        environment = lightning_cgx.CgxEnvironment(timeout=timeout)
        make_trainer(lightning_cgx.CgxStrategy(cluster_environment=environment)).fit(Recorder())
    except RuntimeError as error:
        return str(error)
    return "trained"


def doctor(_rank, *arguments):
    sys.argv[1:] = ["doctor", *arguments]
    with contextlib.redirect_stdout(StringIO()) as output, contextlib.redirect_stderr(StringIO()) as errors:
        return command(), output.getvalue(), errors.getvalue()


def briefly(_rank=None):
    return outcome_of_fit(4)


def patiently():
    return outcome_of_fit(30)


def by_doctor():
    """A fit whose roll is full goes ahead sooner than a busy machine may bring a surplus process."""
    return doctor(None)[2]


# Each process is (RANK, WORLD_SIZE), on a host of its own.
FAULTS = {
    "a rank is missing": (briefly, [(0, 3), (1, 3)], r"rank 2 of 3 \(present: ranks 0-1 on node"),
    "rank 0 is missing": (briefly, [(1, 3), (2, 3)], r"no roll call at 127.0.0.1:\d+ .*rank 0 never started"),
    "a rank twice": (patiently, [(0, 3), (1, 3), (1, 3)], r"Rank 1 is claimed twice: .*node[12] .*node[12]"),
    "two rank 0s": (patiently, [(0, 2), (0, 2)], r"Rank 0 is claimed twice"),
    "a surplus process": (by_doctor, [(0, 2), (1, 2), (1, 2)], r"Rank 1 is claimed twice"),
    "sizes 2, 3": (briefly, [(0, 2), (1, 3)], r"differ: 2 for rank 0 on node0; 3 for rank 1 on node1"),
    "sizes 2, 2, 3": (by_doctor, [(0, 2), (1, 2), (2, 3)], r"sizes differ: .*3 for rank 2 on node2"),
    "a malformed rank": (patiently, [(0, 2), ("one", 2)], r"RANK is 'one', but must be a whole number"),
    "an absurd size": (patiently, [(0, 2), (1, 10**12)], r"WORLD_SIZE is '1000000000000'"),
}


def attend_all(index, ports):
    together = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 3, is_master=index == 0)
    del os.environ["LOCAL_RANK"]
    outcomes = {}
    for (name, (attend, processes, _)), port in zip(FAULTS.items(), ports, strict=True):
        together.set(f"{name}{index}", "")
        together.wait([f"{name}{other}" for other in range(3)])
        if index < len(processes):
            rank, world_size = processes[index]
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_PORT=str(port))
            outcomes[name] = attend()
    return outcomes


@pytest.fixture(scope="module")
def outcomes():
    return run_on_hosts(attend_all, [1, 1, 1], [free_port() for _ in FAULTS], backend=None)


@pytest.mark.parametrize("fault", FAULTS)
def test_every_process_names_the_fault(outcomes, fault):
    _, processes, pattern = FAULTS[fault]
    for outcome in outcomes[: len(processes)]:
        assert re.search(pattern, outcome[fault])


def fit_or_intrude(index, mark):
    if index < 2:
        model, stray = Recorder(), []
        model.on_train_start = lambda: (mark.touch(), wait_for(mark.with_suffix(".done")))
        # A connection that says nothing, and one that talks nonsense.
        model.on_fit_start = lambda: stray.extend(
            connect_and_send(data) for data in (b"", b"GET / HTTP/1.1\r\n")
        )
        make_trainer().fit(model)
        return "trained"
    wait_for(mark)
    os.environ.update(RANK="1")
    late = patiently()
    os.environ.update(OMPI_COMM_WORLD_RANK="1", OMPI_COMM_WORLD_SIZE="2", PMIX_NAMESPACE="77")
    foreign = patiently()
    mark.with_suffix(".done").touch()
    return late, foreign


def connect_and_send(data):
    connection = socket.create_connection(("127.0.0.1", int(os.environ["MASTER_PORT"])))
    connection.sendall(data)
    return connection


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_latecomers_and_strangers_leave_a_running_job_alone(tmp_path):
    *ranks, (late, foreign) = run_ranks(
        fit_or_intrude, 3, tmp_path / "on", backend=None, env={"WORLD_SIZE": "2"}
    )
    assert ranks == ["trained", "trained"]
    assert "Rank 1 is claimed twice" in late
    assert re.search("turned away: .* another job .* this is Open MPI 77", foreign)


def test_a_port_that_is_held_and_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        for outcome in run_ranks(briefly, 2, backend=None, env={"MASTER_PORT": str(port)}):
            assert f"Port {port} of 127.0.0.1 is in use by something other" in outcome


def hold_the_port(rank, seconds):
    """Without listening, so nobody answers there. That is also so when two processes try at one moment."""
    with socket.socket() as holder:
        if rank == 0:
            holder.bind(("", int(os.environ["MASTER_PORT"])))
        if seconds:
            threading.Timer(seconds, holder.close).start()
        return outcome_of_fit(30 if seconds else 10)


def test_a_port_that_is_bound_for_a_moment_is_tried_again():
    assert run_ranks(hold_the_port, 2, 0.5, backend=None) == ["trained"] * 2
    [outcome] = run_ranks(hold_the_port, 1, None, backend=None, env={"WORLD_SIZE": "2"})
    assert re.search("cannot listen on port .* Set MASTER_PORT", outcome)


def interrupt_at_first_reminder(_rank):
    lines = []

    class Interrupt(logging.Handler):
        def emit(self, record):
            lines.append(record.getMessage())
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()

    logging.getLogger("lightning_cgx").addHandler(Interrupt())
    with pytest.raises(SystemExit):  # which is what Lightning makes of Ctrl-C
        make_trainer().fit(Recorder())
    return lines


@pytest.mark.slow
def test_a_long_wait_is_logged_and_ctrl_c_ends_it():
    [lines] = run_ranks(interrupt_at_first_reminder, 1, backend=None, env={"WORLD_SIZE": "4"}, deadline=60)
    assert lines[0].startswith("Waiting for ranks 1-3 of 4 (present: rank 0 on ")


@pytest.mark.smoke
def test_doctor_prints_the_layout():
    (status, table, _), other = run_on_hosts(doctor, [1, 1], "--assume-gpus=2", "--num-nodes=2", backend=None)
    assert (status, other) == (0, (0, "", ""))
    assert re.search(r"2 processes on 2 nodes.*\n.*\n +0 +node0 +0 +GPU 0\n +1 +node1 +1 +GPU 0\n", table)


@pytest.mark.slow
def test_doctor_measures_the_links():
    (status, output, errors), other = run_on_hosts(doctor, [1, 1], "--bandwidth", "--json", backend=None)
    assert (status, other[0], other[2]) == (0, 0, "")
    assert json.loads(output)["world_size"] == 2
    assert re.search(r"on 2 ranks:\n +exact +[\d.]+ ms.*\n +4 bits +[\d.]+ ms", errors)


ALONE = {"WORLD_SIZE": "1"}
MPICH = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MASTER_ADDR": ""}


@pytest.mark.parametrize(
    ("variables", "arguments", "cause"),
    [
        (ALONE, ["--devices=2", "--assume-gpus=1"], "Leave `devices` out"),
        (ALONE, ["--timeout=nan"], "timeout is nan"),
        (ALONE, ["--num-nodes=2"], "no launcher started this process on several"),
        (MPICH, [], "Export MASTER_ADDR"),
    ],
)
def test_doctor_refuses_with_a_message(variables, arguments, cause):
    [(status, output, errors)] = run_ranks(doctor, 1, "--json", *arguments, backend=None, env=variables)
    assert (status, output) == (1, "")
    assert cause in errors


def test_doctor_of_a_lone_process():
    [(status, output, _)] = run_ranks(doctor, 1, "--json", "--assume-gpus=0", backend=None)
    expected = {"global_rank": 0, "world_size": 1, "local_world_size": 1, "device_index": None}
    assert status == 0
    assert expected.items() <= json.loads(output).items()
