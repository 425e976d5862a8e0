"""The all-reduce's results, bit for bit. A change that moves code must leave them as they are.

The rounding of a run is no promise to users, so a change to the algorithm may replace these digests.
"""

import hashlib

import pytest
import torch
from torch import nn
from torch.distributed import ReduceOp

import lightning_cgx
from support.hosts import run_on_hosts

CALLS = [
    (torch.float32, 1_300_001, ReduceOp.AVG, {}),
    (torch.float32, 5, ReduceOp.SUM, {"bits": 8}),
    (torch.float32, 90_001, ReduceOp.SUM, {"bits": 32}),
    (torch.bfloat16, 70_001, ReduceOp.AVG, {"bits": 2, "block_size": 64}),
    (torch.float16, 70_001, ReduceOp.SUM, {"bits": 3, "codec": "minmax", "block_size": 100}),
]
SHAPES = [(300, 200), (7,), (64, 33), (2000,), (5, 5)]


def noise(numel, seed):
    """From integer arithmetic, as torch's random numbers differ between processors."""
    index = torch.arange(numel)
    return ((index * index * 31 + index * (7919 + 2 * seed) + seed) % 4093 - 2046) / 1024


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)

    def forward(self, seed):
        return sum((each.flatten() * noise(each.numel(), seed)).sum() for each in self.weights)


def digest_of(tensors):
    return hashlib.sha256(b"".join(each.view(torch.uint8).numpy() for each in tensors)).hexdigest()[:16]


def digests_of_results(rank):
    """Of plain calls, and of the gradients under the hook."""
    results = []
    for dtype, numel, op, settings in CALLS:
        lightning_cgx.all_reduce(tensor := noise(numel, rank).to(dtype), op, **settings)
        results.append(tensor)

    model = nn.parallel.DistributedDataParallel(Weights(), bucket_cap_mb=0.01)
    lightning_cgx.register_hook(model, layers={"weights.2": 8})
    gradients = []
    for step in range(2):  # before and after DDP rebuilds its buckets
        model(10 * step + rank).backward()
        gradients += [each.grad.flatten().clone() for each in model.parameters()]
    return digest_of(results), digest_of(gradients)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("layout", "variables", "digests"),
    [
        ([3], {}, ("e40bc3e824260e0d", "f18394065361ea95")),
        ([1, 1], {}, ("795e0af454f3b06b", "0489fc436407d37c")),
        ([2, 2], {}, ("64b37cecaec74dce", "76aaba77eb4b95af")),
        ([3, 2], {}, ("70a6d34c1df2e521", "a65c0431550f683e")),
        ([1, 2, 2], {}, ("10e36d08204025ae", "22481003bba2dcd2")),
        ([2, 2], {"CGX_INTRA_COMPRESS": "1"}, ("5fde76111b0c1ecf", "25745d75a2a37cb1")),
        ([2, 1], {"CGX_INTRA_BROADCAST": "0"}, ("e40bc3e824260e0d", "f18394065361ea95")),
    ],
    ids=str,
)
def test_results_are_as_recorded(layout, variables, digests):
    assert set(run_on_hosts(digests_of_results, layout, env=variables)) == {digests}
