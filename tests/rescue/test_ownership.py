"""A rescue belongs to one fit, which alone goes on from it and deletes it."""

import ctypes
import errno
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Subset

from faults.jobs import DEADLINE, await_marks, mark
from support.regression import Model, assert_close, make_trainer, shard, streamed
from support.small_fit import launch, weights


class Tuned(Model):
    """`act` is called in each step."""

    def __init__(self, act=lambda _model: None, rate=0.1, smoothing=0.0):
        super().__init__()
        self.save_hyperparameters("rate", "smoothing")
        self.act = act

    def training_step(self, samples):
        self.act(self)
        return super().training_step(samples)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.rate, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.hparams.rate, total_steps=max(steps, 4)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def at(step, act):
    return lambda model: act(model) if model.global_step == step else None


def fail(_model):
    raise ZeroDivisionError


def interrupt(_model):
    os.kill(os.getpid(), signal.SIGINT)


def fit(directory, model, samples=range(24), strategy=None, **options):
    loader = samples if isinstance(samples, DataLoader) else DataLoader(samples, batch_size=2, shuffle=True)
    trainer = make_trainer({"rescue_dir": directory, **(strategy or {})}, **options)
    try:
        trainer.fit(model, loader)
    except BaseException:
        dist.destroy_process_group()
        raise
    return model


def crash(directory, step=5, act=fail, **options):
    with pytest.raises((ZeroDivisionError, SystemExit, RuntimeError)):
        fit(directory, Tuned(at(step, act)), **options)


def step_in(directory, name="rescue.ckpt"):
    return torch.load(directory / name)["global_step"]


def _try_things_out(_rank, directory):
    crash(directory, act=interrupt)
    saved = (directory / "rescue.ckpt").read_bytes()
    assert len(fit(directory, Tuned(), fast_dev_run=2).seen) == 2
    tuner = Tuner(make_trainer({"rescue_dir": directory}, default_root_dir=directory.parent))
    tuner.lr_find(Tuned(), DataLoader(range(24)), num_training=3, attr_name="rate", update_attr=False)
    with pytest.raises(ValueError, match=r"smoothing is 0\.0 there and 0\.1 here"):
        fit(directory, Tuned(smoothing=0.1))
    with pytest.raises(ValueError, match="gradient_clip_val"):
        fit(directory, Tuned(), gradient_clip_val=1)
    assert (directory / "rescue.ckpt").read_bytes() == saved

    def diverge(model):
        model.layers[0].weight.data.fill_(torch.nan)
        at(9, fail)(model)

    with pytest.raises(ZeroDivisionError):
        fit(directory, Tuned(diverge))
    assert (directory / "rescue.ckpt").read_bytes() == saved

    (directory / "rescue.ckpt").write_bytes(saved.replace(saved[2000:2008], b"damaged!", 1))
    with pytest.raises(ValueError, match=r"checksum|cannot be read"):
        fit(directory, Tuned())
    (directory / "rescue.ckpt").write_bytes(saved)
    assert len(fit(directory, Tuned()).seen) == 24 - 5


def test_trial_runs_other_runs_and_diverged_ones_leave_it_alone(tmp_path):
    launch(_try_things_out, 1, tmp_path / "rescue")


def _cross_validate(_rank, directory, failing_fold):
    counts = []
    for fold in range(3):
        model = Tuned(at(5, fail) if fold == failing_fold else lambda _: None)
        try:
            counts.append(len(fit(directory, model, Subset(range(99), range(fold, fold + 8))).seen))
        except ZeroDivisionError:
            break
    return counts


def test_a_script_with_several_fits_goes_on_in_the_right_one(tmp_path):
    assert launch(_cross_validate, 1, tmp_path, 1) == [[8]]
    assert launch(_cross_validate, 1, tmp_path, None) == [[8, 3, 8]]
    assert not list(tmp_path.iterdir())


def _occupy(_rank, directory):
    def stay_busy(_model):
        """As a long call into an extension does, which keeps the GIL."""
        wait = f"timeout {DEADLINE} sh -c 'until [ -e out ]; do sleep 0.1; done'"
        ctypes.PyDLL(None).system(f"cd '{directory.parent}'; touch in; {wait}".encode())

    fit(directory, Tuned(at(2, stay_busy)))


def _intrude(_rank, directory):
    await_marks(directory.parent / "in")
    with pytest.raises(ValueError, match="another job is using it"):
        fit(directory, Tuned())
    mark(directory.parent / "out")


def test_a_second_job_is_refused_however_busy_the_first_is(start, tmp_path):
    for job in [start(each, [1], tmp_path / "rescue", backend=None) for each in (_occupy, _intrude)]:
        job.values()


def _lose_everything(_rank, directory):
    def act(model):
        time.sleep(0.05)
        if model.global_step >= 4 and (directory / "rescue.ckpt").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    fit(directory, Tuned(act), strategy={"rescue_every": 0.1}, max_epochs=20)


def _finish(_rank, directory, options):
    model = fit(directory, Tuned(), **options)
    return weights(model), len(model.seen)


@pytest.mark.slow
def test_a_job_that_is_lost_at_once_goes_on_from_the_periodic_one(start, tmp_path):
    job = start(_lose_everything, [2], tmp_path / "lost", backend=None)
    assert job.outcome(0).exit_code == -signal.SIGKILL and job.outcome(1).exit_code != 0
    step = step_in(tmp_path / "lost")
    (resumed, count), (unbroken, _) = (
        launch(_finish, 2, tmp_path / each, {"max_epochs": 20})[0] for each in ("lost", "whole")
    )
    assert torch.equal(resumed, unbroken) and count == 120 - step < 120


def _fill_the_disk(_rank, directory):
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        return len(fit(directory, Tuned(lambda _: time.sleep(0.02)), strategy={"rescue_every": 0.01}).seen)


def test_a_full_disk_warns_and_the_fit_goes_on(start, tmp_path):
    job = start(_fill_the_disk, [1], tmp_path, backend=None)
    assert job.values() == [24] and "No space left on device" in job.outcome(0).log


def _crash(rank, directory):
    crash(directory / "indexed")
    crash(directory / "stream", samples=streamed(shard(rank, 9)), max_steps=9)


def _go_on_with_fewer(rank, directory):
    with pytest.raises(ValueError, match=r"of a fit on 3 ranks.*IterableDataset.*Start on 3 ranks"):
        fit(directory / "stream", Tuned(), streamed(shard(rank, 9)), max_steps=9)
    return _finish(rank, directory / "indexed", {})


@pytest.mark.slow
def test_fewer_ranks_keep_the_steps_and_their_schedule_or_are_refused_with_the_way_out(tmp_path):
    launch(_crash, 3, tmp_path)
    resumed, count = launch(_go_on_with_fewer, 2, tmp_path)[0]
    assert_close(resumed, launch(_finish, 3, tmp_path / "whole", {})[0][0])
    assert count == 8 - 5 and step_in(tmp_path / "stream") == 5


def _be_terminated(rank, directory):
    trainer = make_trainer({"rescue_dir": directory})
    act = at(3, lambda _: rank == 1 and os.kill(os.getpid(), signal.SIGTERM))
    trainer.fit(Tuned(act), DataLoader(range(24)))


@pytest.mark.parametrize("rescues", [False, True])
def test_sigterm_gives_143(start, tmp_path, rescues):
    job = start(_be_terminated, [1, 1], tmp_path if rescues else None, backend=None)
    assert [job.outcome(rank).exit_code for rank in range(2)] == [143, 143]
    assert not rescues or step_in(tmp_path) in (4, 5)


def _train_apart(rank, directory):
    options = {"strategy": {"sync_every": 4, "sync_warmup": 0}}
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        fit(directory, Tuned(at(5, fail) if rank else lambda _: None), **options)
    step = step_in(directory)
    model = fit(directory, Tuned(), **options)
    return weights(model), step + len(model.seen)


def test_hosts_that_train_apart_go_on_too(tmp_path):
    (first, steps), (second, _) = launch(_train_apart, 2, tmp_path)
    assert torch.equal(first, second) and steps == 12
