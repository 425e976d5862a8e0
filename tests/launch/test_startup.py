"""A rank that fails between the roll call and the first step is named to the others."""

import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from recorded_fit import Recorder, make_trainer

from faults.jobs import DEADLINE, LIVENESS, QUICK, await_marks, job_starter, mark
from lightning_cgx import CgxStrategy

# What each step of a start calls, in order.
DEVICE = "lightning.pytorch.accelerators.CPUAccelerator.setup_device"
INIT = "torch.distributed.init_process_group"
HANDSHAKE = "lightning_cgx._backend.ending.watch_for_interrupts"  # just before it
GLOO = "torch.distributed.ProcessGroupGloo"
PREPARING = "recorded_fit.Recorder.prepare_data"
SETUP = "lightning.pytorch.trainer.call._call_configure_model"
WRAPPING = "lightning.pytorch.strategies.DDPStrategy.configure_ddp"

# How a rank fails, and what the others say of it.
FAILURES = {"raises": "OSError: no luck", "is killed": "died", "freezes": "frozen"}


@pytest.fixture
def start():
    with job_starter() as starter:
        yield starter


def fit():
    make_trainer().fit(Recorder())


def fit_on_gloo():
    make_trainer(CgxStrategy(process_group_backend="gloo")).fit(Recorder())


def plain():
    dist.init_process_group("cgx")


def beside_gloo():
    dist.init_process_group("gloo")
    dist.new_group(backend="cgx")


def fail_at(rank, program, victim, failure, step):
    def fail(*_arguments, **_options):
        if failure == "raises":
            raise OSError("no luck")
        time.sleep(0.5)  # without a roll call, a rank must be heard once before it can be missed
        os.kill(os.getpid(), signal.SIGKILL if failure == "is killed" else signal.SIGSTOP)

    if rank == victim:
        mock.patch(step, fail).start()
    try:
        program()
    except OSError:
        time.sleep(2 * DEADLINE)  # as a program does that catches the error and goes on
        raise


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([(fit, 0, DEVICE), (fit, 2, INIT), (fit_on_gloo, 1, INIT)], marks=pytest.mark.slow),
        [(fit, 0, PREPARING), (fit, 1, SETUP), (fit, 0, WRAPPING)],
        pytest.param(
            [(plain, 0, GLOO), (plain, 1, HANDSHAKE), (beside_gloo, 2, GLOO)], marks=pytest.mark.slow
        ),
    ],
    ids=["after a roll call", "in the group", "without one"],
)
def test_the_others_name_it(start, cases, failure):
    jobs = [
        start(fail_at, [2, 1], program, victim, failure, step, backend=None, env=QUICK)
        for program, victim, step in cases
    ]
    for job, case in zip(jobs, cases, strict=True):
        for rank in {0, 1, 2} - {case[1]}:
            error = job.error(rank)
            assert f"rank {case[1]}" in error and FAILURES[failure] in error, (case, error)


def run(_rank, program):
    program()


def test_one_ranks_bad_variable_is_told_to_the_others(start):
    jobs = {
        (program, name): start(
            run, [2], program, backend=None, env=lambda rank, n=name: {n: "bad"} if rank else {}
        )
        for program in (fit, plain)
        for name in ("GLOO_SOCKET_IFNAME", "CGX_LIVENESS_TIMEOUT")
    }
    for (_, name), job in jobs.items():
        assert f"{job.name(1)} failed with {job.error(1)}" in job.error(0)
        assert name in job.error(0)


def init_on_file(rank):
    dist.init_process_group("cgx", init_method=f"file://{os.path.abspath('store')}", rank=rank, world_size=2)


def come_after_a_failure(rank):
    if rank == 0:
        await_marks("gone")
        return init_on_file(rank)
    with mock.patch(HANDSHAKE, side_effect=OSError("no luck")), pytest.raises(OSError) as caught:
        init_on_file(rank)
    mark("gone")
    raise caught.value


def come_late(rank):
    time.sleep(rank * 1.5 * LIVENESS)
    init_on_file(rank)
    fit()  # which shows that neither the start nor a roll call has removed the store's file
    dist.all_reduce(total := torch.ones(1), group=dist.new_group())
    return total.item()


def be_slow_after_the_roll_call(rank):
    with mock.patch(DEVICE, lambda *_: time.sleep(rank * 1.5 * LIVENESS)):
        fit()
    return 2


@pytest.mark.slow
def test_lateness_is_no_fault_and_a_latecomer_learns_of_one(start):
    jobs = [start(each, [2], backend=None, env=QUICK) for each in (come_late, be_slow_after_the_roll_call)]
    failed = start(come_after_a_failure, [2], backend=None, env=QUICK)
    assert [job.values() for job in jobs] == [[2, 2]] * 2
    assert f"{failed.name(1)} failed with OSError: no luck" in failed.error(0)
