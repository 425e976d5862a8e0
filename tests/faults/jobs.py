"""Runs ranks that are meant to fail, die or freeze, and reports how each one ended."""

import contextlib
import datetime
import os
import pickle
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.hosts import become_host, require_namespaces
from support.ranks import CONTEXT, free_port

# Short enough to wait for, long enough for a machine under load.
LIVENESS = 3
QUICK = {"CGX_LIVENESS_TIMEOUT": str(LIVENESS)}

# Ranks on each host. One host uses shared memory, and several use Gloo.
LAYOUTS = {"shared memory": [3], "gloo": [1, 1, 1], "both": [2, 1]}

DEADLINE = 90


@dataclass
class Outcome:
    exit_code: int
    log: str
    value: object = None
    error: str = ""  # "Type: message", if the function raised


def _rank_main(rank, function, args, backend, host, variables, directory):
    os.dup2(os.open(directory / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
    become_host(host)
    os.environ.update(variables)
    os.chdir(directory)
    torch.set_num_threads(1)
    try:
        if backend:
            dist.init_process_group(backend, timeout=datetime.timedelta(minutes=30))
        result = {"value": function(rank, *args)}
    except BaseException as error:
        result = {"error": f"{type(error).__name__}: {error}"}
        raise
    finally:
        (directory / f"{rank}.result").write_bytes(pickle.dumps(result))


class Job:
    """Calls `function(rank, *args)` with `layout[n]` ranks on the host "node<n>", in a directory of its own.

    Jobs mostly wait, so tests start several before they ask for the first one's outcomes.
    """

    def __init__(self, cleanup, function, layout, *args, backend="cgx", env=None):
        require_namespaces()
        self.directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.hosts = [f"node{host}" for host, ranks in enumerate(layout) for _ in range(ranks)]
        self.processes, self._arguments = [], []
        cleanup.callback(self._kill)
        shared = {"WORLD_SIZE": len(self.hosts), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for rank, host in enumerate(self.hosts):
            own = {"RANK": rank, "LOCAL_RANK": self.hosts[:rank].count(host)}
            own |= env(rank) if callable(env) else env or {}
            variables = {name: str(value) for name, value in (shared | own).items()}
            self._arguments.append((rank, function, args, backend, host, variables, self.directory))
            self.processes.append(self._start(rank))

    def _start(self, rank):
        process = CONTEXT.Process(target=_rank_main, args=self._arguments[rank])
        process.start()
        return process

    def restart(self, rank):
        """Once its process has ended."""
        self.outcome(rank)
        self.processes[rank] = self._start(rank)

    def name(self, rank):
        return f"rank {rank} ({self.hosts[rank]})"

    def signal(self, number, *ranks):
        for rank in ranks or range(len(self.hosts)):
            os.kill(self.processes[rank].pid, number)

    def await_marks(self, *names):
        try:
            await_marks(*(self.directory / name for name in names))
        except AssertionError as error:
            logs = [path.read_text() for path in sorted(self.directory.glob("*.log"))]
            raise AssertionError(f"{error}. The ranks wrote:\n" + "\n".join(logs)) from None

    def outcome(self, rank):
        process = self.processes[rank]
        process.join(DEADLINE)
        log = (self.directory / f"{rank}.log").read_text()
        assert process.exitcode is not None, f"rank {rank} hangs:\n{log}"
        path = self.directory / f"{rank}.result"
        return Outcome(process.exitcode, log, **(pickle.loads(path.read_bytes()) if path.exists() else {}))

    def value(self, rank):
        outcome = self.outcome(rank)
        assert outcome.exit_code == 0, f"rank {rank} ended with {outcome.exit_code}:\n{outcome.log}"
        return outcome.value

    def values(self):
        return [self.value(rank) for rank in range(len(self.hosts))]

    def error(self, rank):
        """The error of a rank that must have raised one, and not have crashed."""
        outcome = self.outcome(rank)
        assert outcome.exit_code == 1, f"rank {rank} ended with {outcome.exit_code}:\n{outcome.log}"
        return outcome.error

    def _kill(self):
        for process in self.processes:
            process.kill()
            process.join()


def mark(name):
    """Leaves the time in a file, for other ranks and for the test."""
    Path(f"{name}.new").write_text(str(time.monotonic()))
    os.rename(f"{name}.new", name)


def await_marks(*names):
    end = time.monotonic() + DEADLINE
    while not all(map(os.path.exists, names)):
        assert time.monotonic() < end, f"nobody has marked {names}"
        time.sleep(0.02)


def seconds_since(name):
    return time.monotonic() - float(Path(name).read_text())


def suffer(number):
    mark("fault")
    os.kill(os.getpid(), number)


def failure_of(call, *args, **kwargs):
    with pytest.raises(dist.DistBackendError) as caught:
        call(*args, **kwargs)
    return str(caught.value)


@contextlib.contextmanager
def job_starter():
    with contextlib.ExitStack() as cleanup:
        yield lambda *args, **options: Job(cleanup, *args, **options)


@pytest.fixture
def start():
    """Starts a Job, whose processes end with the test. conftest.py offers it to every test."""
    with job_starter() as starter:
        yield starter
