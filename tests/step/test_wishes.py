"""All ranks act at one step on what one learns alone, and a mismatch is told in Lightning's terms."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from torch.torch_version import TorchVersion

from faults.fits import BATCHES, Model, make_trainer
from lightning_cgx import CgxStrategy, fabric
from support.mpirun import run_to_end
from support.ranks import run_ranks


def stop_in(rank, hook, step, ranks, **options):
    def stop(trainer, *_):
        if rank in ranks and trainer.global_step == step:
            trainer.should_stop = True

    def strike(moment, _):
        if moment == hook:
            stop(trainer)

    callback = LambdaCallback(**{hook: stop} if hook.startswith("on_") else {})
    trainer = make_trainer(**options)
    trainer.callbacks.append(callback)
    trainer.fit(Model(strike))
    return trainer.global_step


STOPS = [
    (("forward", 2, [1]), {}, 3),
    (("on_train_batch_end", 2, [0]), {}, 3),
    (("on_train_batch_end", 2, [0, 1]), {}, 2),
    (("on_train_start", 0, [1]), {}, 0),
    (("on_train_epoch_start", BATCHES, [1]), {}, BATCHES),
    (("on_validation_end", 2, [0]), {"val_check_interval": 2}, 2),
    (("on_train_epoch_end", BATCHES, [1]), {}, BATCHES),
    (("forward", 0, [1]), {"accumulate_grad_batches": 3}, 1),
    (("forward", 0, [1]), {"min_steps": 8}, 8),
]


def stop_at_every_moment(rank):
    return [stop_in(rank, *moment, **options) for moment, options, _ in STOPS]


def test_should_stop_acts_on_all_ranks_at_one_step():
    assert run_ranks(stop_at_every_moment, 2, backend=None) == [[step for *_, step in STOPS]] * 2


def validate_by_the_clock(rank):
    def note_validation(moment, step):
        if moment == "validation":
            validated.add(step)
        elif moment == "forward" and rank == 1:
            time.sleep(0.02)

    validated = set()
    make_trainer(val_check_interval={"seconds": 0.05 if rank else 1000}).fit(Model(note_validation))
    return validated


@pytest.mark.skipif(TorchVersion(lightning.__version__) < "2.6", reason="older Lightning counts only batches")
def test_the_time_to_validate_comes_for_all_ranks_at_one_step():
    first, second = run_ranks(validate_by_the_clock, 2, backend=None)
    assert first and first == second


class Counting(Model):
    """Each weight is minus the number of steps taken, and the optimizer updates one at a time."""

    def __init__(self, strike, workers):
        super().__init__(strike)
        self.workers = workers
        self.layer.weight.data.zero_(), self.layer.bias.data.zero_()

    def optimizer_step(self, _epoch, _index, optimizer, closure):
        closure()
        self.layer.weight.data -= 1
        self.strike("optimizer", self.global_step)
        self.layer.bias.data -= 1
        optimizer.zero_grad()
        optimizer.step()

    def train_dataloader(self):
        rows = super().train_dataloader().dataset
        return torch.utils.data.DataLoader(
            rows, num_workers=self.workers, multiprocessing_context="fork" if self.workers else None
        )


REQUEUES = [
    (("optimizer", 2), [0, 1], {}, 3),
    (("optimizer", 2), [1], {}, 4),
    (("forward", 1), [0, 1], {"accumulate_grad_batches": 3}, 2),
    (("validation", BATCHES), [0, 1], {}, BATCHES),
    (("validation", BATCHES), [1], {}, BATCHES),
]


def requeue_at_every_moment(rank, folder):
    os.environ.update(SLURM_JOB_ID="7", PATH=f"{folder}:{os.environ['PATH']}")
    for number, (moment, ranks, options, _) in enumerate(REQUEUES):
        pending = [moment] * (rank in ranks)

        def strike(*now, pending=pending):
            if now in pending:
                pending.clear()
                # As Slurm may, to the loader's workers too.
                children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
                for process in [*map(int, children), os.getpid()]:
                    os.kill(process, signal.SIGUSR1)

        strategy = CgxStrategy()
        strategy.cluster_environment.auto_requeue = True
        trainer = make_trainer(strategy=strategy, default_root_dir=folder / str(number), **options)
        trainer.fit(Counting(strike, workers=int(number == 0)))


def test_a_requeue_saves_one_whole_step_whenever_and_wherever_its_signal_comes(tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/requeued\n')
    (tmp_path / "scontrol").chmod(0o755)
    run_ranks(requeue_at_every_moment, 2, tmp_path, backend=None)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n" * len(REQUEUES)
    for number, (*_, step) in enumerate(REQUEUES):
        [path] = (tmp_path / str(number)).iterdir()
        saved = torch.load(path)
        assert saved["global_step"] == step, number
        assert all((weights == -step).all() for weights in saved["state_dict"].values())


def raise_in_a_fit(rank, culprit):
    def strike(*moment):
        if moment == ("forward", 2) and rank in culprits:
            raise ValueError("corrupt sample")

    culprits = [0, 1, 2]
    with pytest.raises(ValueError):  # leaves the group usable
        make_trainer(devices=3).fit(Model(strike))
    culprits = [culprit]
    make_trainer(OnExceptionCheckpoint("."), devices=3).fit(Model(strike))


def test_the_first_exception_is_what_every_rank_reports(start):
    for culprit, job in enumerate([start(raise_in_a_fit, [3], culprit, backend=None) for culprit in (0, 1)]):
        for rank in range(3):
            ending = "" if rank == culprit else f"{job.name(culprit)} ended with "
            assert f"{ending}ValueError: corrupt sample" in job.error(rank)
            assert "different calls" not in job.error(rank)
        assert torch.load(job.directory / "on_exception.ckpt")["global_step"] == 2


FAILS_LATE = """
import sys, time
import lightning.fabric, lightning_cgx.fabric

runner = lightning.fabric.Fabric(accelerator="cpu", devices=2, strategy=lightning_cgx.fabric.CgxStrategy())
runner.launch()
runner.barrier()
if runner.global_rank == 1:
    time.sleep(1)
    sys.exit(3)
print("rank 0 is done")
"""


@pytest.mark.slow
def test_a_self_launched_job_fails_if_a_rank_does_after_its_last_collective(tmp_path):
    (tmp_path / "job.py").write_text(FAILS_LATE)
    result = run_to_end([sys.executable, "job.py"], cwd=tmp_path)
    assert result.returncode != 0 and "rank 0 is done" in result.stdout, result.stderr


class Mismatched(Model):
    def __init__(self, mistake):
        super().__init__(lambda *_: None)
        self.mistake = mistake

    def on_train_epoch_end(self):
        if self.mistake == "checkpoint" and self.global_rank == 0:
            self.trainer.save_checkpoint("epoch.ckpt")  # the line of checkpoint
        if self.mistake == "plain call" and self.global_rank == 1:
            dist.all_reduce(torch.zeros(2, 5, dtype=torch.float64))  # the line of plain call
        if self.mistake == "shape":
            self.all_gather(torch.zeros((2, 3) if self.global_rank else (3, 2)))  # the line of shape


def make_a_mistake(rank, mistake):
    if mistake == "fabric":
        runner = Fabric(accelerator="cpu", devices=2, strategy=fabric.CgxStrategy())
        runner.launch()
        runner.barrier() if rank else runner.all_gather(torch.zeros(1))  # the line of fabric
    make_trainer().fit(Mismatched(mistake))


def line_of(mistake):
    lines = Path(__file__).read_text().splitlines()
    return f"{__file__}:{1 + [line.endswith(f'# the line of {mistake}') for line in lines].index(True)}"


def test_a_mismatch_names_the_hooks_the_lines_and_the_cause(start):
    hook = "in Mismatched.on_train_epoch_end (epoch 0, step 6)"
    expected = {
        "checkpoint": [f"rank 0 (node0): {hook}", "only rank 0 (node0) called save_checkpoint at {}"],
        "plain call": [f"rank 1 (node0): {hook}", "records after an epoch", "called all_reduce at {}"],
        "shape": [
            f"rank 0 (node0), rank 1 (node0): {hook}, calling all_gather at {{}}",
            "arguments that differ",
        ],
        "fabric": ["for barrier() at {}", "for all_gather() at {}"],
    }
    jobs = {mistake: start(make_a_mistake, [2], mistake, backend=None) for mistake in expected}
    for mistake, job in jobs.items():
        for error in job.error(0), job.error(1):
            for part in ["different calls", *expected[mistake]]:
                assert part.format(line_of(mistake)) in error, error
            assert mistake == "plain call" or not re.search(r": all_reduce\([^)]*\)$", error, re.MULTILINE), (
                error
            )
