"""A sharded fit with a rescue_dir goes on after a fault, and never from shards of different moments."""

import os
import random
import shutil
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from lightning_cgx import CgxShardedStrategy
from rescue.test_sweep import HOOKS, Data, Fault, Student
from sharded.blocks import needs_custom_collectives, whole
from support.regression import Model, assert_close, global_steps, listed, plain
from support.small_fit import QUIET, launch
from support.timing import listen

pytestmark = needs_custom_collectives

SAMPLES, SIZE, EPOCHS = 20, 7, 3
STEPS = global_steps(SAMPLES, SIZE, EPOCHS)


class Struck(Model):
    """Calls `strike` once it has the gradients of a step."""

    def __init__(self, step=None, strike=None):
        super().__init__()
        self.step, self.strike = step, strike

    def on_before_optimizer_step(self, _optimizer):
        if self.global_step == self.step:
            self.strike()

    def validation_step(self, samples):
        self.log("held_out", self(samples), sync_dist=True)


def fit(model, ckpt_path=None, **arguments):
    """Returns the step that it has started at."""
    arguments = {"bits": 32, "global_batch_size": SIZE, "rescue_dir": "rescue", **arguments}
    options = {**QUIET, "max_epochs": EPOCHS, "num_sanity_val_steps": 0}
    trainer = pl.Trainer(strategy=CgxShardedStrategy(**arguments), **options)
    trainer.fit(model, DataLoader(range(SAMPLES), shuffle=True), listed([[0], [1]]), ckpt_path=ckpt_path)
    assert_close(whole(model), plain(STEPS))
    return len(STEPS) - len(model.seen)


def _suffer(rank, directory, step, number):
    """Each host has a disk of its own."""
    model = Struck(step if rank == 3 else None, lambda: os.kill(os.getpid(), number))
    return fit(model, rescue_dir=directory / os.uname().nodename)


def steps_in(directory):
    return sorted(int(each.name.partition("-")[0]) for each in Path(directory, "rescue.ckpt").glob("[0-9]*"))


def test_a_surviving_replica_saves_the_step_and_fewer_replicas_go_on(start, tmp_path):
    job = start(_suffer, [2, 2], tmp_path, 4, signal.SIGKILL, backend=None)
    assert all("rank 3 (node1)" in job.error(rank) for rank in range(3))
    assert (steps_in(tmp_path / "node0"), steps_in(tmp_path / "node1")) == ([4, 4], [4])
    job = start(_suffer, [2, 2], tmp_path, 6, signal.SIGTERM, backend=None)
    assert [job.outcome(rank).exit_code for rank in range(4)] == [143] * 4
    assert "at step 4 " in job.outcome(0).log and steps_in(tmp_path / "node1") in ([7, 7], [8, 8])
    assert start(_suffer, [2], tmp_path, None, None, backend=None).value(0) in (7, 8)
    assert not list((tmp_path / "node0").iterdir())


def _fail(rank, step, make=Struck, **arguments):
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        fit(make(step if rank == 1 else None, lambda: 1 / 0), **arguments)
    _meet()


def _meet():
    dist.destroy_process_group()
    dist.init_process_group("cgx")
    dist.barrier()


def _lay_out(rank, *files):
    """Makes those the rescue's files."""
    dist.barrier()
    if rank == 0:
        shutil.rmtree("rescue", ignore_errors=True)
        os.makedirs("rescue/rescue.ckpt")
        for name, contents in files:
            Path("rescue/rescue.ckpt", name).write_bytes(contents)
    dist.barrier()


def _files():
    return [(each.name, each.read_bytes()) for each in sorted(Path("rescue/rescue.ckpt").glob("[0-9]*"))]


def _choose(rank, directory):
    os.chdir(directory)
    heard = listen()
    _fail(rank, 2)
    early = _files()
    _fail(rank, 5)
    late = _files()
    assert steps_in("rescue") == [5, 5] and (rank or "there is one replica" in heard())
    with pytest.raises(ValueError, match=r"holds the shards of shard_size=2 .* this fit has 1 "):
        fit(Struck(), shard_size=1)
    assert fit(Struck(), ckpt_path="rescue/rescue.ckpt", rescue_dir=None) == 5

    torn = late[1][0], late[1][1][:-100]
    for files, first_step in ([*early, late[0]], 2), ([*early, late[0], torn], 2), ([early[0], late[1]], 0):
        _lay_out(rank, *files)
        assert fit(Struck(), rescue_dir=_new_name(rank)) == first_step
    assert rank or "lacks some shards of step 5" in heard()
    for files, message in ([late[0], torn], "cannot be read"), ([("meta.pt", b"")], "not a sharded fit's"):
        _lay_out(rank, *files)
        with pytest.raises(ValueError, match=message):
            fit(Struck())
    with pytest.raises(ValueError, match="the ranks of a replica do not all see it"):
        fit(Struck(), rescue_dir=f"disk-{rank}")


def _new_name(rank):
    """A later fit with the same directory would look for a rescue of its own."""
    name = f"rescue-{len(os.listdir())}"
    dist.barrier()
    if rank == 0:
        os.rename("rescue", name)
    dist.barrier()
    return name


def test_only_a_whole_rescue_of_the_same_layout_is_taken(tmp_path):
    launch(_choose, 2, tmp_path)


class Parallel(Struck):
    def configure_model(self):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(self.layers, self.device_mesh["tensor_parallel"], plan)


def _lose_all(_rank, directory, is_lost):
    """Each rank is killed amid a step, by when it has finished a rescue in the background."""
    model = Parallel(8 if is_lost else None, lambda: os.kill(os.getpid(), signal.SIGKILL))
    return fit(model, rescue_dir=directory, rescue_every=1e-9, tensor_parallel_size=2)


def test_a_job_that_is_lost_at_once_goes_on_from_the_periodic_rescue(start, tmp_path):
    job = start(_lose_all, [2], tmp_path, True, backend=None)
    assert -signal.SIGKILL in [job.outcome(rank).exit_code for rank in range(2)]
    assert 0 < start(_lose_all, [2], tmp_path, False, backend=None).value(0) <= 8


def _sweep_fit(directory, fault, variant):
    pl.seed_everything(1, verbose=False)
    model, best = Student(), pl.callbacks.ModelCheckpoint(directory, monitor="held_out")
    torch.manual_seed(int(os.environ["RANK"]))
    trainer = pl.Trainer(
        strategy=CgxShardedStrategy(layer_min_size=1, shard_size=2, rescue_dir=directory / "rescue"),
        callbacks=[fault, best],
        max_epochs=3,
        limit_train_batches=4,
        accumulate_grad_batches=1 + variant // 2,
        **QUIET | {"enable_checkpointing": True, "num_sanity_val_steps": 0},
    )
    trainer.fit(model, Data(is_stream=variant % 2, ballast=0))
    return whole(model).tolist(), trainer.optimizers[0].param_groups[0]["lr"], best.best_model_score.item()


def _sweep(rank, directory, variant, hooks):
    draw, unbroken = random.Random(variant), Fault()
    expected = _sweep_fit(directory / "unbroken", unbroken, variant)
    for hook in hooks:
        victim, call = draw.randrange(4), draw.randint(1 + unbroken.counts[hook] // 2, unbroken.counts[hook])
        with pytest.raises((ZeroDivisionError, RuntimeError), match=r"^$|ZeroDivisionError"):
            _sweep_fit(directory / hook, Fault(hook, call * (rank == victim)), variant)
        dist.destroy_process_group()
        assert _sweep_fit(directory / hook, Fault(), variant) == expected, (hook, call, victim)


@pytest.mark.slow
def test_a_fault_amid_accumulated_batches_and_a_teacher_that_follows(tmp_path):
    launch(_sweep, 4, tmp_path, 3, ["on_train_batch_end"])


@pytest.mark.slow
@pytest.mark.parametrize("variant", [0, 3])
def test_after_a_fault_in_any_hook_the_fit_is_the_unbroken_one(tmp_path, variant):
    launch(_sweep, 4, tmp_path, variant, HOOKS, deadline=480)
