"""A fit within another program: a notebook, a script that goes on, or a framework that has made the group."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from recorded_fit import Recorder, check_reports, make_trainer, read_reports

import lightning_cgx.fabric
from lightning_cgx._backend import gloo
from support.hosts import run_on_hosts
from support.ranks import run_ranks
from support.slurm import run_script

LAUNCHERS_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")

NOTEBOOK = """
import os, pathlib, torch
from lightning.fabric import Fabric
from recorded_fit import Recorder, make_trainer
import lightning_cgx.fabric

before = dict(os.environ)
for devices in (1, 2):
    model, trainer = Recorder(pathlib.Path(str(devices))), make_trainer(devices=devices)
    untrained = model.layer.weight.clone()
    trainer.fit(model)
    assert not torch.equal(model.layer.weight, untrained)
stats = trainer.strategy.stats()
assert stats["raw_bytes"] > 4 * stats["sent_bytes"] > 0
fabric = Fabric(accelerator="cpu", devices=2, strategy=lightning_cgx.fabric.CgxStrategy())
assert fabric.launch(lambda fabric: fabric.all_reduce(torch.ones(1), reduce_op="sum").item()) == 2
assert os.environ == before, os.environ.items() ^ before.items()

try:
    make_trainer(lightning_cgx.CgxStrategy(start_method="spawn"), devices=2)
except ValueError as error:
    print(error)
"""


@pytest.mark.slow
def test_the_one_line_works_in_a_notebook(tmp_path):
    # sys.ps1 is how Lightning knows a notebook, and it looks as it is imported.
    prelude = f"import sys; sys.ps1 = '>>> '; sys.path.append({str(Path(__file__).parent)!r})"
    (tmp_path / "cells").write_text(prelude + NOTEBOOK)
    done = run_script(f"{sys.executable} - <cells", tmp_path)
    for devices in (1, 2):
        check_reports(read_reports(tmp_path / str(devices)), [socket.gethostname()] * devices)
    assert "start_method='spawn' cannot work in a notebook" in done.stdout


class Watcher(Recorder):
    def on_train_start(self):
        self.interface = os.environ["GLOO_SOCKET_IFNAME"]


class Failing(Recorder):
    def on_train_start(self):
        raise OSError("no luck")


def run_and_compare_variables(_rank):
    os.environ.pop("OMP_NUM_THREADS", None)  # Lightning's launcher sets it only where it is unset
    before = dict(os.environ)
    model = Watcher()
    for _ in range(2):
        make_trainer().fit(model)
        assert model.interface == "lo" and os.environ == before
    with pytest.raises(OSError, match="no luck"):
        make_trainer().fit(Failing())
    assert os.environ == before
    Fabric(accelerator="cpu", strategy=lightning_cgx.fabric.CgxStrategy()).launch()
    before["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for the work that follows
    assert os.environ == before

    # A later cgx group still gets the interface that the roll call chose.
    make_gloo, seen = gloo.make_gloo, []
    gloo.make_gloo = lambda *each: seen.append(os.getenv("GLOO_SOCKET_IFNAME")) or make_gloo(*each)
    dist.new_group()
    assert seen == ["lo"] and os.environ == before


def test_a_run_leaves_the_variables_as_it_found_them():
    run_ranks(run_and_compare_variables, 2, backend=None, env={"GLOO_SOCKET_IFNAME": " "})


def fit_in_a_frameworks_group(rank, store):
    """As Ray Train does it: on a thread, and in a group of Gloo's. No variable tells of the job."""
    for name in LAUNCHERS_VARIABLES:
        del os.environ[name]
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    reports = []
    for devices in ("auto", 2):
        model, trainer = Recorder(), make_trainer(devices=devices)
        with ThreadPoolExecutor() as thread:
            thread.submit(trainer.fit, model).result()
        stats = trainer.strategy.stats()
        assert stats["raw_bytes"] > 4 * stats["sent_bytes"] > 0
        reports.append(model.report())
    assert dist.get_backend() == "gloo"
    return reports


def test_ranks_come_from_a_group_that_a_framework_has_made(tmp_path):
    for reports in zip(
        *run_on_hosts(fit_in_a_frameworks_group, [2, 1], tmp_path / "store", backend=None), strict=True
    ):
        check_reports(reports, ["node0", "node0", "node1"])


def fit_in_a_group_of_the_programs(rank, directory):
    make_trainer(devices=2).fit(Recorder(directory))


@pytest.mark.smoke
@pytest.mark.parametrize("use_libuv", ["0", "1"])
def test_the_roll_call_works_with_either_server_of_torchs_store(use_libuv, tmp_path):
    """A rank that the server did not wake would wait for half a minute."""
    run_ranks(fit_in_a_group_of_the_programs, 2, tmp_path, env={"USE_LIBUV": use_libuv}, deadline=25)
    check_reports(read_reports(tmp_path), [socket.gethostname()] * 2)
