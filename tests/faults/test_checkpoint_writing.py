"""A checkpoint is whole or absent, however it is written and wherever a kill cuts that short."""

import contextlib
import errno
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.distributed.checkpoint import format_utils

import lightning_cgx
from faults.jobs import suffer
from lightning_cgx import fabric
from sharded.blocks import needs_custom_collectives
from support.hosts import mount_private_shared_memory, run_on_hosts
from support.regression import Model, listed
from support.small_fit import QUIET, launch

SHARDS = {".metadata", "__0_0.distcp", "__1_0.distcp", "meta.pt"}


def saver(flavour, kind, plugins=None):
    """Returns a function that saves a checkpoint in which a bias has the given number."""
    package, model = fabric if flavour == "fabric" else lightning_cgx, Model()
    if kind == "replicated":
        strategy = package.CgxStrategy()
    else:
        strategy = package.CgxShardedStrategy(save_distributed_checkpoint=kind == "shards")
    if flavour == "fabric":
        runner = Fabric(accelerator="cpu", strategy=strategy)
        runner.launch()
        state = {"state_dict": runner.setup_module(model)}
    else:
        runner = pl.Trainer(strategy=strategy, max_steps=1, plugins=plugins, **QUIET)
        # In Lightning 2.4, the end of a fit is the end of an AsyncCheckpointIO.
        strategy.connect(model) if plugins else runner.fit(model, listed([[0], [1]]))

    def save(path, number):
        with torch.no_grad():
            model.layers[0].bias.fill_(number)
        runner.save(path, state) if flavour == "fabric" else runner.save_checkpoint(path)

    return save


def number_in(path):
    """Reads it as a program without this package would."""
    with tempfile.NamedTemporaryFile() as whole:
        if os.path.isdir(path):
            torch.load(Path(path, "meta.pt"))
            format_utils.dcp_to_torch_save(path, whole.name)
        checkpoint = torch.load(whole.name if os.path.isdir(path) else path, weights_only=False)
    return checkpoint["state_dict"]["layers.0.bias"].unique().item()


def write_half(source, target, **_):
    """How Lightning's file crosses from the temporary directory to another file system, cut short."""
    Path(target).write_bytes(Path(source).read_bytes()[:100])
    os.remove(source)
    raise InterruptedError


def save_from_a_thread(_rank, folder):
    save = saver("trainer", "replicated", plugin := AsyncCheckpointIO())
    for number in 1, 2:
        save(folder / "last.ckpt", number)
    plugin.teardown()
    save = saver("trainer", "replicated", plugin := AsyncCheckpointIO())
    with mock.patch("shutil.move", write_half), pytest.raises(InterruptedError):
        save(folder / "last.ckpt", 3)
        plugin.teardown()
    assert number_in(folder / "last.ckpt") == 2 and os.listdir(folder) == ["last.ckpt"]


def test_an_asynchronous_save_that_is_cut_short_leaves_the_previous_checkpoint(tmp_path):
    launch(save_from_a_thread, 1, tmp_path)


def save_without_renaming(_rank, mount, code):
    def refuse(rename):
        def call(source, target, **options):
            inside = [os.path.abspath(each).startswith(str(mount)) for each in (source, target)]
            if any(inside):
                raise OSError(code if all(inside) else errno.EXDEV, "cannot rename")
            rename(source, target, **options)

        return call

    os.rename, os.replace = refuse(os.rename), refuse(os.replace)
    for flavour in "trainer", "fabric":
        save = saver(flavour, "replicated")
        for number in 1, 2:
            save(mount / flavour, number)
            assert number_in(mount / flavour) == number
    assert sorted(os.listdir(mount)) == ["fabric", "trainer"]


@pytest.mark.parametrize("code", [errno.ENOSYS, pytest.param(errno.EPERM, marks=pytest.mark.slow)])
def test_a_mount_that_cannot_rename_gets_its_checkpoints(code, tmp_path):
    launch(save_without_renaming, 1, tmp_path, code)


def die_while_overwriting(rank, flavour, kind, victim):
    def save_half(_contents, file, **_):
        if isinstance(file, str | Path):
            Path(file).write_bytes(b"half")
        suffer(signal.SIGKILL)

    save = saver(flavour, kind)
    save("last.ckpt", 1)
    if rank == victim:
        torch.save = save_half  # which writes each shard too
    save("last.ckpt", 2)


def save_again(_rank, flavour, kind, folder):
    saver(flavour, kind)(folder / "last.ckpt", 3)


@needs_custom_collectives
@pytest.mark.parametrize(
    ("flavour", "kind", "victim"),
    [
        ("trainer", "shards", 1),
        pytest.param("fabric", "shards", 0, marks=pytest.mark.slow),
        pytest.param("fabric", "whole", 0, marks=pytest.mark.slow),
    ],
)
def test_a_kill_leaves_the_previous_sharded_checkpoint(start, flavour, kind, victim):
    job = start(die_while_overwriting, [2], flavour, kind, victim, backend=None)
    assert job.outcome(victim).exit_code == -signal.SIGKILL and job.outcome(1 - victim).exit_code == 1
    assert number_in(job.directory / "last.ckpt") == 1
    launch(save_again, 2, flavour, kind, job.directory)
    assert number_in(job.directory / "last.ckpt") == 3 and not [*job.directory.glob(".*")]


def overwrite_whatever_is_there(rank, folder):
    os.chdir(folder)
    if rank == 0:
        Path("file").write_text("an earlier checkpoint")
        Path("scratch").mkdir()
        Path("link").symlink_to("scratch")
        Path("mine").mkdir()
        Path("mine/notes").write_text("mine")
    dist.barrier()
    for flavour, can_exchange in ("trainer", True), ("fabric", False):
        save = saver(flavour, "shards")
        for number, path in enumerate(2 * ["new/last", "file", "link", "mine"]):
            with contextlib.nullcontext() if can_exchange else mock.patch("ctypes.CDLL", return_value=None):
                save(path if rank == 0 else "unused", number)
            if rank == 0:
                assert number_in(path) == number, path
                assert set(os.listdir(path)) == SHARDS | ({"notes"} if path == "mine" else set())
    assert sorted(os.listdir()) == ["file", "link", "mine", "new", "scratch"] and os.path.islink("link")

    mount_private_shared_memory("16m")  # as a disk that each host has for itself
    for path in 2 * ["/dev/shm/last"] + ["/dev/shm"]:
        save(path, 0)
        assert set(os.listdir(path)) - {"last"} == (SHARDS - {"__1_0.distcp"}, {"__1_0.distcp"})[rank]
    if rank == 1:
        Path("/dev/shm/last/notes").write_text("mine")
    save("/dev/shm/last", 0)
    assert rank == 0 or set(os.listdir("/dev/shm/last")) == {"__1_0.distcp", "notes"}


@needs_custom_collectives
@pytest.mark.slow
def test_shards_replace_a_checkpoint_and_nothing_else_on_shared_and_own_disks(tmp_path):
    run_on_hosts(overwrite_whatever_is_there, [1, 1], tmp_path)
