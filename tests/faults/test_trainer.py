"""Faults and signals in the middle of a fit under CgxStrategy."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from faults.fits import BATCHES, Model, make_trainer
from faults.jobs import QUICK, await_marks, mark, suffer
from lightning_cgx import CgxStrategy, fabric
from support.mpirun import run_to_end
from support.ranks import run_ranks

SCRIPTS = Path(__file__).parent / "scripts"


def fit_until_sigterm(rank, cases):
    steps = []
    for number, signals in enumerate(cases):

        def strike(*moment, signals=signals):
            if signals.get(rank) == moment:
                os.kill(os.getpid(), signal.SIGTERM)

        trainer = make_trainer(OnExceptionCheckpoint(f"case{number}"))
        trainer.strategy.remove_checkpoint = lambda _path: None
        with pytest.raises(SystemExit) as caught:
            trainer.fit(Model(strike))
        assert caught.typename == "SIGTERMException" and trainer.received_sigterm
        assert torch.load(f"case{number}/on_exception.ckpt")["global_step"] == trainer.global_step
        steps.append(trainer.global_step)
    return steps


@pytest.mark.smoke
def test_sigterm_on_any_rank_at_any_moment_stops_all_at_one_step(start):
    cases = [
        ({0: ("forward", 2)}, 3),
        ({1: ("backward", 2)}, 4),  # after its ballot, and the other rank does not wait for the next
        ({0: ("backward", 1), 1: ("forward", 1)}, 2),
        ({1: ("validation", BATCHES)}, BATCHES),
        ({1: ("forward", 2 * BATCHES - 1)}, 2 * BATCHES),
    ]
    job = start(fit_until_sigterm, [2], [signals for signals, _ in cases], backend=None)
    assert job.values() == [[step for _, step in cases]] * 2


def fit_until_a_fault(rank, fault):
    def strike(*moment):
        if rank == 1 and moment == ("backward", 2):
            if fault == "exception":
                raise ValueError("bad batch")
            dist.barrier() if fault == "extra call" else fault == "bits" or suffer(fault)

    make_trainer(strategy=CgxStrategy(bits=4 + rank * (fault == "bits"))).fit(Model(strike))


def test_faults_in_a_fit_are_named(start):
    causes = {
        signal.SIGKILL: "rank 1 (node0) died",
        signal.SIGSTOP: "rank 1 (node0) is frozen",
        "exception": "rank 1 (node0) ended with ValueError: bad batch",
        "extra call": "rank 1 (node0): barrier()",
        "bits": "5 bits",
    }
    jobs = {fault: start(fit_until_a_fault, [2], fault, backend=None, env=QUICK) for fault in causes}
    for fault, job in jobs.items():
        assert causes[fault] in job.error(0), job.outcome(0).log


def fit_twice_and_wait(rank):
    def strike(*moment):
        if moment == ("forward", 1):
            mark("waiting") if rank == 0 else await_marks("over")

    make_trainer().fit(Model(lambda *_: None))
    make_trainer().fit(Model(strike))


def test_ctrl_c_ends_a_wait_in_a_second_fit(start):
    job = start(fit_twice_and_wait, [2], backend=None)
    job.await_marks("waiting")
    time.sleep(0.5)
    job.signal(signal.SIGINT, 0)
    assert job.error(0) == "SystemExit: 1"  # Lightning's answer to KeyboardInterrupt
    mark(job.directory / "over")
    assert "rank 0 (node0)" in job.error(1)


def die_while_saving(rank):
    def copy_half(source, target, **_):
        """How a file crosses from the temporary directory to another file system, cut short."""
        contents = Path(source).read_bytes()
        if trainer.global_step == 3:
            Path(target).write_bytes(contents[: len(contents) // 2])
            os.remove(source)
            suffer(signal.SIGKILL)
        move(source, target)

    move, shutil.move = shutil.move, copy_half
    trainer = make_trainer(ModelCheckpoint(".", every_n_train_steps=1, save_top_k=0, save_last=True))
    trainer.fit(Model(lambda *_: None))


def test_the_last_checkpoint_is_whole(start):
    job = start(die_while_saving, [2], backend=None)
    assert "rank 0 (node0) died" in job.error(1)
    assert torch.load(job.directory / "last.ckpt")["global_step"] == 2


class OwnLoading(TorchCheckpointIO):
    def load_checkpoint(self, path, **_):
        return torch.load(path)


class OwnSaving(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.path = path
        super().save_checkpoint(checkpoint, path, storage_options)


def saver(flavour, plugin):
    """Returns a function that saves a checkpoint at a path."""
    if flavour == "fabric":
        runner = Fabric(accelerator="cpu", devices=1, strategy=fabric.CgxStrategy(), plugins=plugin)
        runner.launch()
        return lambda path: runner.save(path, {"global_step": 0})
    trainer = make_trainer(devices=1, plugins=plugin)
    trainer.strategy.connect(Model(None))
    return trainer.save_checkpoint


def save_in_every_way(rank, flavour, folder):
    def copy_half(source, target, **_):
        Path(target).write_bytes(Path(source).read_bytes()[:100])
        raise InterruptedError

    os.chdir(folder)
    os.environ["HOME"] = str(folder)
    spellings = {
        "plain.ckpt": "plain.ckpt",
        folder / "run-12:30" / "last.ckpt": "run-12:30/last.ckpt",
        "loss:0.5.ckpt": "loss:0.5.ckpt",
        f"file://{folder}/url/last.ckpt": "url/last.ckpt",
        f"local://{folder}/alias.ckpt": "alias.ckpt",
        "~/home.ckpt": "home.ckpt",
    }
    for plugin in None, OwnLoading():
        save = saver(flavour, plugin)
        for spelling, file in spellings.items():
            save(spelling)
            with mock.patch("shutil.move", copy_half), pytest.raises(InterruptedError):
                save(spelling)
            assert torch.load(file)["global_step"] == 0, spelling
            save(spelling)
    assert {str(path) for path in Path().rglob("*") if path.is_file()} == {*spellings.values()}

    save("memory://remote/last.ckpt")
    assert fsspec.filesystem("memory").find("/") == ["/remote/last.ckpt"]
    saver(flavour, plugin := OwnSaving())("own.ckpt")
    assert plugin.path == "own.ckpt"  # it may do anything with the path, so it gets the true one


@pytest.mark.parametrize("flavour", ["trainer", "fabric"])
def test_a_save_that_is_cut_short_spoils_no_local_checkpoint_however_its_path_is_written(flavour, tmp_path):
    run_ranks(save_in_every_way, 1, flavour, tmp_path, backend=None)


def run_script(name, *launcher, cwd):
    paths = [str(SCRIPTS.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**QUICK, "PYTHONPATH": os.pathsep.join(paths)}
    return run_to_end([sys.executable, *launcher, SCRIPTS / name], env=env, cwd=cwd)


@pytest.mark.slow
def test_torchrun_restarts_a_fit_that_has_lost_a_rank(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    result = run_script("restarted_fit.py", *torchrun, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"took steps {list(range(3, 2 * BATCHES))}" in result.stdout


@pytest.mark.slow
def test_a_frozen_child_does_not_outlive_the_script(tmp_path):
    result = run_script("frozen_child.py", cwd=tmp_path)  # returns once nobody holds its output open
    assert result.returncode == 1 and "is frozen or cut off" in result.stderr, result.stderr


REWORDS_A_FAULT = """
import atexit, os, signal

from faults.fits import Model, make_trainer

class Rewording(Model):
    def backward(self, loss):
        if self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            loss.backward()
        except RuntimeError:
            raise RuntimeError("the backward pass failed") from None

trainer = make_trainer()
atexit.register(lambda: print("the child ended with", trainer.strategy.launcher.procs[0].wait(5)))
trainer.fit(Rewording(lambda *_: None))
"""


@pytest.mark.slow
def test_a_frozen_child_is_ended_even_if_the_program_rewords_the_fault(tmp_path):
    (tmp_path / "fit.py").write_text(REWORDS_A_FAULT)
    result = run_script(tmp_path / "fit.py", cwd=tmp_path)
    assert f"the child ended with {-signal.SIGKILL}" in result.stdout, result.stderr
