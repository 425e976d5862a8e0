"""`make gpu-figures` at a tiny size on the emulated GPU, and its plans for real ones."""

import dataclasses
import importlib
import re
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist
from gpu_routes import EMULATED_LOOPBACK, EMULATED_NCCL, EMULATED_SHARED

from support.requirements import require

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks/gpu")
    return importlib.import_module("figures")


@pytest.fixture
def tiny(figures, tmp_path):
    shape = figures.Shape(layers=1, width=64, vocabulary=200, length=8)
    recipe = figures.pretraining.Recipe(shape, batch=16, steps=30, warm_up=6, held_out=64)
    alone = dataclasses.replace(EMULATED_NCCL, ranks=1)
    plan = figures.Plan("no GPU", EMULATED_LOOPBACK, 2, shape, 2, EMULATED_SHARED, alone, recipe)
    return figures.Figures(plan, Path(shutil.copy(CHECKOUT / "docs/gpu.md", tmp_path)), seconds=600)


def rows_of(page, section):
    text = re.search(f"<!-- {section} -->(.*?)<!-- end -->", page.read_text(), re.DOTALL)[1]
    return {
        name: cells
        for name, *cells in (line[2:-2].split(" | ") for line in text.splitlines() if line[:1] == "|")
    }


@pytest.mark.parametrize(("gpus", "ranks"), [(1, 4), (2, 4), (3, 6), (4, 4), (8, 8)])
def test_the_plan_uses_every_gpu_and_models_of_the_promised_sizes(figures, gpus, ranks):
    plan = figures.plan_for(gpus, "a GPU")
    assert (plan.compressed_route.ranks, plan.compressed_route.gpus) == (ranks, gpus)
    assert plan.step_ranks == (plan.step_route.ranks or gpus) and plan.recipe.batch % ranks == 0
    assert figures.count_parameters(plan.step_shape) == 124_439_808
    assert figures.count_parameters(plan.recipe.shape) > 40e6


def test_a_launch_counts_with_its_least_time(figures):
    launches = [("combine_kernel(Job)", 3), ("ncclDevKernel", 9), ("combine_kernel(Job)", 50), ("gemm", 1)]
    launches += [("combine_kernel(Job)", 40), ("ncclDevKernel", 7), ("combine_kernel(Job)", 2)]
    assert [*figures.step_time.kernels_of_a_step(launches, 2).values()] == [(2, 5), (1, 7)]
    sources = "".join(path.read_text() for path in (CHECKOUT / "ops/codec/cuda").iterdir())
    assert all(name in sources for name in figures.step_time.KERNELS.keys() - {"nccl"})


@pytest.mark.slow
def test_every_contenders_step_is_timed(tiny, figures):
    require(dist.is_nccl_available(), "a torch with NCCL, for the bfloat16 hook")
    tiny.steps()
    rows = rows_of(tiny.page, "step")
    assert not tiny.has_failed and all(rows[name][0].endswith(" ms") for name in figures.step_time.CONTENDERS)
    assert "ms of the host's time" in tiny.page.read_text()


@pytest.mark.slow
def test_the_runs_of_a_pair_differ_less_than_seeds_do(tiny, tmp_path):
    tiny.accuracy(tmp_path / "rows.pt")
    rows = rows_of(tiny.page, "pretraining")
    exact, ours, other = (float(rows[name][1]) for name in ("Exact", "4 bits", "Exact, with another seed"))
    assert not tiny.has_failed and "30 steps of 128 tokens" in tiny.page.read_text()
    assert abs(ours - exact) < abs(other - exact) and exact < 5 and float(rows["4 bits"][3][:-1]) > 4


@pytest.mark.slow
def test_a_run_that_is_out_of_time_is_shown_as_failed(tiny, tmp_path):
    tiny.end = 0
    tiny.accuracy(tmp_path / "rows.pt")
    assert tiny.has_failed and "The pretraining failed." in tiny.page.read_text()
