"""register_hook on plain DDP, where single gradients are easy to look at."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cgx_utils import CGXState, cgx_hook
from lightning_cgx import register_hook
from support.hosts import run_on_hosts
from support.ranks import run_ranks
from support.small_fit import (
    Layers,
    assert_identical,
    backward,
    own_batches,
    ratio,
    sgd,
    squared_error,
    weights,
)


def compare_errors(rank):
    for arguments in {}, {"bits": 2}, {"bits": 8}, {"codec": "minmax"}:
        ours, exact = DistributedDataParallel(Layers()), DistributedDataParallel(Layers())
        compression = register_hook(ours, **arguments)
        assert compression.stats()["parameters"]["head.weight"]["error"] is None
        for model in ours, exact:
            backward(model, own_batches(rank)[0])
        reported = compression.stats()["parameters"]
        for (name, mine), theirs in zip(ours.module.named_parameters(), exact.parameters(), strict=True):
            assert reported[name]["bits"] == (32 if "bias" in name else arguments.get("bits", 4))
            assert reported[name]["error"] == pytest.approx(
                squared_error(mine.grad, theirs.grad), rel=0.35, abs=1e-12
            )
    return torch.cat([each.grad.flatten() for each in ours.parameters()])


@pytest.mark.smoke
def test_the_reported_error_is_the_true_one():
    assert_identical(run_ranks(compare_errors, 3))


def compare_errors_of_patterns(rank):
    noise = torch.randn(509, generator=torch.Generator().manual_seed(0))
    # Each gradient is the product of a column and a row.
    for column, row in [
        (torch.ones(64), torch.ones(64)),
        (torch.ones(200), torch.ones(512)),
        (torch.ones(30), noise),
        (noise, torch.ones(128)),
        (torch.ones(64), torch.tensor([1.0, -1.0]).repeat(32)),
    ]:
        model = DistributedDataParallel(nn.Linear(len(row), len(column), bias=False))
        compression = register_hook(model)
        model((1 + 2 * rank) * row).backward(column)
        true = squared_error(model.module.weight.grad, 2 * column.outer(row))
        assert compression.stats()["parameters"]["weight"]["error"] == pytest.approx(true, rel=0.35)


def test_the_reported_error_is_the_true_one_whatever_the_gradients_pattern():
    run_ranks(compare_errors_of_patterns, 2)


class Table(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = nn.Parameter(table)

    def forward(self, rows):
        return self.table[rows]


def tables():
    for width in 1, 3, 48, 100, 256, 300, 512:
        yield nn.Embedding(1100, width), {}
    yield nn.Embedding(1100, 100, dtype=torch.bfloat16), {}
    yield nn.Embedding(1100, 100, dtype=torch.float16), {"bits": 1}
    yield nn.Embedding(1100, 256), {"codec": "minmax"}
    yield nn.Embedding(1100, 512), {"codec": "minmax"}
    yield nn.EmbeddingBag(1100, 20), {"block_size": 32}
    yield nn.Embedding(1100, 256, _weight=torch.ones(256, 1100).t()), {}
    yield Table(torch.ones(1100, 50)), {}


def look_up_rows(rank):
    for module, arguments in tables():
        model = DistributedDataParallel(module)
        compression = register_hook(model, **arguments)
        (table,) = module.parameters()
        for step in range(2):
            rows = torch.randint(1100, (3, 40, 1), generator=torch.Generator().manual_seed(step))
            model.zero_grad()
            found = model(rows[rank])
            found.backward(torch.rand_like(found) + 1)
            assert table.grad.any(1).nonzero().flatten().tolist() == rows.unique().tolist(), (
                module,
                arguments,
            )
        assert 0 < next(iter(compression.stats()["parameters"].values()))["error"] < 2

        found = model(rows[rank])
        found.backward(torch.full_like(found, torch.nan if rank == 1 else 1))
        assert table.grad[rows[1]].isnan().all()


def test_exactly_the_rows_that_some_rank_used_get_a_gradient():
    run_on_hosts(look_up_rows, [2, 1])


def train_on_uneven_inputs(rank):
    updates = []
    for compressed in True, False:
        model = DistributedDataParallel(Layers(), bucket_cap_mb=0.03)
        start, optimizer = weights(model), sgd(model.parameters())
        compression = register_hook(model, bits=8) if compressed else None
        with model.join():
            for batch in own_batches(rank)[: 1 + 3 * rank]:
                backward(model, batch)
                optimizer.step()
        updates.append(weights(model) - start)
        assert not compression or compression.stats()["steps"] == 4
    assert 0 < squared_error(*updates) < 1e-3
    return updates[0]


def test_ranks_that_run_out_of_data_join():
    assert_identical(run_ranks(train_on_uneven_inputs, 2))


def noise_of_steps(rank):
    ours, exact = DistributedDataParallel(Layers()), DistributedDataParallel(Layers())
    compression = register_hook(ours)
    batch, random_state = own_batches(rank)[0], torch.get_rng_state()
    backward(exact, batch)
    gradients = []
    for _ in range(16):
        backward(ours, batch)
        gradients.append(ours.module.head.weight.grad.clone())
    truth = exact.module.head.weight.grad
    assert squared_error(sum(gradients) / 16, truth) < squared_error(gradients[0], truth) / 10
    assert torch.equal(torch.get_rng_state(), random_state)
    assert ratio(compression.stats()) > 6.5

    parameter = weakref.ref(ours.module.head.weight)
    del ours
    gc.collect()
    assert parameter() is None
    assert compression.stats()["steps"] == 16


def test_noise_averages_out_over_steps_and_the_statistics_outlive_the_model():
    run_ranks(noise_of_steps, 2)


def in_subgroups(rank):
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    module = Layers()
    exact = DistributedDataParallel(copy.deepcopy(module), process_group=group)
    model = DistributedDataParallel(module, process_group=group)
    register_hook(model)
    for each in model, exact:
        backward(each, own_batches(rank)[0])
    assert 0 < squared_error(module.head.weight.grad, exact.module.head.weight.grad) < 0.03
    return module.head.weight.grad


def test_a_model_reduces_over_its_own_group():
    gradients = run_ranks(in_subgroups, 4)
    assert_identical(gradients[0::2])
    assert_identical(gradients[1::2])


def misuse(rank):
    with pytest.raises(TypeError, match="ddp_model must be DistributedDataParallel"):
        register_hook(Layers())
    model = DistributedDataParallel(Layers())
    with pytest.raises(TypeError, match="unexpected keyword argument 'bitz'"):
        register_hook(model, bitz=4)
    with pytest.raises(ValueError, match=r"'haed\.\*'.* nearest names are 'head\.weight'"):
        register_hook(model, layers={"haed.*": 8})
    register_hook(model, bits=4 + rank)
    with pytest.raises(RuntimeError, match=r"(?s)4 bits.*5 bits|5 bits.*4 bits"):
        backward(model, own_batches(rank)[0])


def test_misuse_is_refused_on_every_rank():
    run_ranks(misuse, 2)


def sum_metrics(rank):
    def is_exact(group=None):
        metrics = torch.linspace(0, 1, 1000).square()
        dist.all_reduce(total := metrics.clone(), group=group)
        return torch.equal(total, 2 * metrics)

    def error_of(model):
        exact = Layers()
        for batch in own_batches(0)[0], own_batches(1)[0]:
            (exact.loss(batch) / 2).backward()
        backward(model, own_batches(rank)[0])
        return squared_error(model.module.head.weight.grad, exact.head.weight.grad)

    earlier = dist.new_group()
    theirs = DistributedDataParallel(Layers())
    theirs.register_comm_hook(CGXState(None), cgx_hook)
    with pytest.raises(ValueError, match="matches no parameter"):
        register_hook(DistributedDataParallel(Layers()), layers={"nothing": 8})
    assert error_of(theirs) > 1e-4 and not is_exact()  # as torch_cgx has it

    ours = DistributedDataParallel(Layers())
    compression = register_hook(ours)
    assert is_exact() and is_exact(earlier) and is_exact(dist.new_group())
    assert error_of(ours) > 1e-4 and error_of(theirs) > 1e-4
    assert compression.stats()["parameters"]["head.weight"]["bits"] == 3


def test_with_the_hook_the_variable_sets_the_gradients_bits_and_leaves_metrics_exact():
    run_ranks(sum_metrics, 2, env={"CGX_COMPRESSION_QUANTIZATION_BITS": "3"})
