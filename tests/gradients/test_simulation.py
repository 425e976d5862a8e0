"""The simulated ranks of benchmarks/accuracy do what real ones do, so their figures hold for the library."""

import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_cgx
from lightning_cgx import fabric
from support.hosts import run_on_hosts
from support.small_fit import launch, squared_error

sys.path.append(str(Path(__file__).parents[2] / "benchmarks" / "accuracy"))
from simulated_ranks import average, side_by_side
from simulated_runs import Outer, outer_defaults

pytestmark = pytest.mark.slow


def gradients():
    """Of four ranks, with unlike rows and columns, and a row of zeros."""
    torch.manual_seed(0)
    rows = torch.randn(256, 1).exp().index_fill(0, torch.tensor(3), 0)
    return (torch.randn(256, 128) + 2 * torch.randn(4, 256, 128)) * rows * torch.randn(128).exp()


def reduce(rank):
    results = []
    for bits in 2, 4, 6:
        model = DistributedDataParallel(layer := nn.Linear(128, 256, bias=False))
        lightning_cgx.register_hook(model, bits=bits)
        (model(torch.eye(128)) * gradients()[rank].T).sum().backward()
        results.append(layer.weight.grad)
    return results


def test_the_noise_of_an_average_is_as_large_and_lies_in_the_same_places():
    exact = gradients().mean(0)
    sizes = gradients().square().mean(0).clamp(min=1e-30)
    weights = (sizes.mean(0) * sizes.mean(1, keepdim=True)).rsqrt()
    for bits, real in zip((2, 4, 6), run_on_hosts(reduce, [1] * 4)[0], strict=True):
        simulated = average(gradients(), bits, seed=0)
        assert not real[3].any() and not simulated[3].any()
        errors = [squared_error(each * weights, exact * weights) for each in (real, simulated)]
        assert errors[0] == pytest.approx(errors[1], rel=0.05)


def train_apart(rank, hosts, every):
    torch.manual_seed(0)
    net = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(6, 6), nn.LayerNorm(6))))
    copies = side_by_side(net, hosts)
    stacks = [each.detach() for each in copies.parameters()]
    outer = Outer(stacks, every, 32, *outer_defaults(hosts, every).values(), seed=0)
    runner = Fabric(accelerator="cpu", strategy=fabric.CgxStrategy(bits=32, sync_every=every, sync_warmup=0))
    runner.launch()
    model, optimizer = runner.setup(net, torch.optim.SGD(net.parameters(), 0.01))
    simulated_optimizer = torch.optim.SGD(copies.parameters(), 0.01)
    for batches in torch.randn(2 * every + 9, hosts, 8, 6):
        runner.backward((model(batches[rank]) - batches[rank]).square().mean())
        (hosts * (copies(batches) - batches).square().mean()).backward()
        for each in optimizer, simulated_optimizer:
            each.step()
            each.zero_grad()
        outer.end_step()
    runner.strategy.synchronize()
    torch.testing.assert_close([each.detach() for each in net.parameters()], outer.mean(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("hosts", "every"), [(2, 16), (4, 16), (4, 32)])
def test_a_round_that_is_spread_out_has_the_same_arithmetic_and_defaults(hosts, every):
    launch(train_apart, hosts, hosts, every)
