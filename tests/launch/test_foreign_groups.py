"""Compression where the program's process groups have another backend."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lightning_cgx
from lightning_cgx import CgxStrategy
from support.ranks import run_ranks
from support.small_fit import Layers, assert_identical, fit, own_batches, ratio, weights


def train_beside_gloo(rank):
    trainer = fit(CgxStrategy())
    assert ratio(trainer.strategy.stats()) > 5

    pair = dist.new_group([0, 2])
    gradients = []
    for group in [None, pair] if rank != 1 else [None]:
        model = DistributedDataParallel(Layers(), process_group=group)
        compression = lightning_cgx.register_hook(model)
        model(own_batches(rank)[0][0]).square().mean().backward()
        assert ratio(compression.stats()) > 3
        gradients.append(model.module.head.weight.grad)
    assert dist.get_backend() == "gloo"
    return weights(trainer), gradients


def test_gradients_are_compressed_over_a_group_of_our_own():
    results = run_ranks(train_beside_gloo, 3, backend="gloo")
    assert_identical([fitted for fitted, _ in results])
    assert_identical([gradients[0] for _, gradients in results])
    assert_identical([results[0][1][1], results[2][1][1]])
    assert not torch.equal(*results[0][1])
