"""The backend over MPI, under real launchers."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lightning_cgx
from support.mpirun import mpirun, require_mpi4py, require_mpi_transport
from support.ranks import run_ranks

SAME_BITS = shlex.join([sys.executable, str(Path(__file__).with_name("same_bits.py"))])

FIT = """
import torch, lightning.pytorch as pl
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning_cgx import CgxStrategy

def fit(transport):
    pl.seed_everything(0)
    model = BoringModel()
    model.layer = torch.nn.Linear(32, 8192)
    options = {"accelerator": "cpu", "max_steps": 8, "limit_val_batches": 0, "barebones": True}
    strategy = CgxStrategy(transport=transport)
    strategy.on_train_end = lambda: None  # which would send more, to time the link
    pl.Trainer(strategy=strategy, **options).fit(model)
    return model.layer.weight

assert torch.equal(fit("auto"), fit("mpi"))
"""


@pytest.fixture(autouse=True)
def _built_with_mpi():
    require_mpi_transport()


def counting_into(directory):
    """Variables that make Open MPI write down how many bytes each rank sent."""
    return {
        "OMPI_MCA_pml": "ob1,monitoring",
        "OMPI_MCA_pml_monitoring_enable": "1",
        "OMPI_MCA_pml_monitoring_enable_output": "3",
        "OMPI_MCA_pml_monitoring_filename": str(directory / "sent"),
    }


def bytes_sent(directory):
    return [
        sum(map(int, re.findall(r"^E\t\d+\t\d+\t(\d+) bytes", report.read_text(), re.MULTILINE)))
        for report in sorted(directory.glob("sent.*.prof"))
    ]


@pytest.mark.slow
def test_the_strategy_trains_to_the_same_bits_over_mpi(tmp_path):
    job = mpirun(2, "-c", FIT, env=counting_into(tmp_path), cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    weight_at_four_bits, exact_bias = 32 * 8192 * 4.125 / 8, 8192 * 4
    assert bytes_sent(tmp_path) == pytest.approx([8 * (weight_at_four_bits + exact_bias)] * 2, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "starter"),
    [("srun {} --mpi=pmix", "library"), ("salloc {} mpirun.openmpi --bind-to none", "program")],
    ids=["srun", "mpirun beside mpi4py"],
)
def test_gloo_and_mpi_give_the_same_bits_between_hosts(login, tmp_path, launcher, starter):
    require_mpi4py()
    variables = " ".join(f"{name}={value}" for name, value in counting_into(tmp_path).items())
    launch = launcher.format("-w node1,node2,node3 -n3")
    job = login(f"{variables} MASTER_ADDR=node1 MASTER_PORT=29500 {launch} {SAME_BITS} {starter}")
    assert job.stdout.count("finished") == 3
    assert [sent > 2_000_000 for sent in bytes_sent(tmp_path)] == [True] * 3


def ask_for_mpi(rank):
    with pytest.raises(RuntimeError, match="not started by an MPI launcher"):
        if dist.is_initialized():
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
            lightning_cgx.register_hook(model, transport="mpi")
        else:
            dist.init_process_group("cgx")


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": None, "env": {"CGX_CROSS_COMMUNICATOR_TYPE": "MPI"}}],
    ids=["hook", "variable"],
)
def test_without_an_mpi_launcher_every_rank_is_refused_before_training(options):
    run_ranks(ask_for_mpi, 2, **options)
