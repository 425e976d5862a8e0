"""With optimize_ddp="python_reducer", DDP calls its hook for each gradient, and has no buckets."""

import functools
import os
from unittest import mock

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from cgx_utils import CGXState, cgx_hook
from lightning_cgx import CgxStrategy, fabric, register_hook
from support.ranks import run_ranks
from support.small_fit import (
    BATCHES,
    Layers,
    Model,
    adam,
    assert_identical,
    backward,
    fabric_run,
    fit,
    launch,
    own_batches,
    ratio,
    squared_error,
    stock,
    weights,
)
from support.workflows import WORKFLOWS


def python_reducer():
    return torch._dynamo.config.patch(optimize_ddp="python_reducer")


def fit_each(rank, names):
    trained = []
    for name in names:
        workflow = WORKFLOWS[name]
        start = weights(workflow.model())
        with python_reducer():
            trainer = fit(CgxStrategy(**workflow.ddp), workflow.model(), **workflow.trainer)
        with mock.patch.dict(os.environ):  # Lightning's own environment ends by removing WORLD_SIZE
            update = weights(fit(stock(**workflow.ddp), workflow.model(), **workflow.trainer)) - start
        assert 1e-4 < squared_error(weights(trainer) - start, update) < 0.05, name
        stats = trainer.strategy.stats()
        assert ratio(stats) > workflow.least_ratio, name
        # In manual optimization Lightning runs the C++ reducer as well.
        assert stats["steps"] == workflow.steps or name == "two-optimizers", name
        trained.append(weights(trainer))
    return torch.cat(trained)


def test_a_trainer_trains_as_stock_ddp_does():
    names = ["accumulation", "two-optimizers", "frozen", "tied", "channels-last", "sparse"]
    names += ["complex"] * (torch.__version__ >= "2.8")  # which stock DDP cannot broadcast before
    assert_identical(launch(fit_each, 2, names))


@pytest.mark.slow
def test_a_trainer_trains_a_compiled_model():
    assert_identical(launch(fit_each, 2, ["compiled-part", "compiled"]))


def compare_with_buckets(rank):
    def train():
        trainer = fit(CgxStrategy(bits=2), Model(adam))
        return torch.cat([weights(trainer), fabric_run(fabric.CgxStrategy(bits=2), range(BATCHES))[0]])

    with python_reducer():
        alone = train()
    assert_identical([alone, train()])
    return alone


def test_the_trainer_and_fabric_get_the_bits_that_buckets_give():
    assert_identical(launch(compare_with_buckets, 2))


def compare_gradients(rank, compiles):
    exact = DistributedDataParallel(Layers())
    with python_reducer():
        model = DistributedDataParallel(Layers())
    compression = register_hook(model)
    step = functools.partial(backward, model)
    if compiles:
        torch._dynamo.config.optimize_ddp = "python_reducer"
        torch._dynamo.config.compiled_autograd = True
        step = torch.compile(step, backend="aot_eager")
    for batch in own_batches(rank):
        step(batch)
        backward(exact, batch)
        for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
            least, most = (0.005, 0.03) if ours.dim() > 1 else (0, 1e-12)
            assert least <= squared_error(ours.grad, theirs.grad) < most
            assert ours.dim() == 1 or torch.equal(ours.grad.any(1), theirs.grad.any(1))
    assert bool(torch._dynamo.utils.counters["compiled_autograd"]) == compiles
    assert compression.stats()["steps"] == BATCHES and ratio(compression.stats()) > 6
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.parametrize("compiled_autograd", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_register_hook_compresses_and_averages_each_gradient(compiled_autograd):
    assert_identical(run_ranks(compare_gradients, 2, compiled_autograd))


def misuse(rank):
    with python_reducer():
        theirs, ours = DistributedDataParallel(Layers()), DistributedDataParallel(Layers())
    theirs.register_comm_hook(CGXState(None), cgx_hook)
    with pytest.raises(ValueError, match=r"python_reducer.*register_hook"):
        backward(theirs, own_batches(rank)[0])
    register_hook(ours, bits=4 + rank)
    with pytest.raises(RuntimeError, match=r"(?s)4 bits.*5 bits|5 bits.*4 bits"):
        backward(ours, own_batches(rank)[0])


def test_errors_reach_the_backward_pass_on_every_rank():
    run_ranks(misuse, 2)
