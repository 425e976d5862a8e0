"""FSDP on the GPU path, where its collectives run on streams of their own."""

import ctypes

import lightning as L
import pytest
import torch
import torch.distributed as dist
from gpu_routes import (
    CUDA_2X2,
    CUDA_LOOPBACK,
    EMULATED_2X2,
    EMULATED_LOOPBACK,
    accelerator_for,
    on_routes,
    run_on_gpus,
)
from torch.distributed.fsdp import fully_shard

import lightning_cgx
from sharded.blocks import STEPS, TEXT, Model, Net, distance, fit, needs_custom_collectives, plain, whole
from sharded.documented import follow
from support.small_fit import assert_identical, ratio

pytestmark = needs_custom_collectives


def moved(net, device):
    net.to(device)
    net.table.weight = net.head.weight  # a move to the emulated GPU unties them
    return net


def train_with_the_hook(rank, device):
    results = []
    for shape in (2, 2), (1, 4):
        mesh = dist.init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
        net = moved(Net(), device)
        for module in (*net.blocks, net):
            fully_shard(module, mesh=mesh)
        compression, optimizer = lightning_cgx.register_hook(net), net.configure_optimizers()
        for words in TEXT.split(8):
            optimizer.zero_grad()
            net(words[rank::4].to(device)).backward()
            optimizer.step()
        assert ratio(compression.stats()) > 1.1
        results.append(whole(net))
    return torch.stack(results)


@on_routes(EMULATED_2X2, CUDA_2X2)
@pytest.mark.slow
def test_shards_within_hosts_and_across_them_train_as_one_process_does(route):
    results = run_on_gpus(route, train_with_the_hook)
    assert_identical(results)
    assert all(1e-4 < distance(weights, plain()) < 0.2 for weights in results[0])


def fit_in_one_line(rank, device):
    strategy, model = lightning_cgx.CgxShardedStrategy(), moved(Model(), device)
    fit(strategy, model, ranks=2, accelerator=accelerator_for(device), devices=1)
    assert ratio(strategy.stats()) > 4
    return whole(model)


@on_routes(EMULATED_LOOPBACK, CUDA_LOOPBACK)
def test_the_sharded_strategy_fits(route):
    results = run_on_gpus(route, fit_in_one_line, backend=None)
    assert_identical(results)
    assert 1e-4 < distance(results[0], plain()) < 0.2


def fit_and_restart(rank, device, directory):
    def train(last_step):
        def fail(trainer, *_):
            assert rank == 0 or trainer.global_step < last_step, "planted"

        strategy, model = (
            lightning_cgx.CgxShardedStrategy(bits=32, rescue_dir=directory),
            moved(Model(), device),
        )
        callback = L.pytorch.callbacks.LambdaCallback(on_before_optimizer_step=fail)
        fit(strategy, model, ranks=2, accelerator=accelerator_for(device), devices=1, callbacks=callback)
        return whole(model), model.trainer.ckpt_path

    with pytest.raises((AssertionError, RuntimeError), match="planted"):
        train(4)
    dist.destroy_process_group()
    return train(STEPS)


@on_routes(EMULATED_LOOPBACK, CUDA_LOOPBACK)
@pytest.mark.slow
def test_a_sharded_fit_is_rescued(route, tmp_path):
    for weights, path in run_on_gpus(route, fit_and_restart, tmp_path, backend=None):
        assert path == str(tmp_path / "rescue.ckpt") and distance(weights, plain()) < 1e-4


def fit_offloaded(rank, device):
    strategy, model = lightning_cgx.CgxShardedStrategy(), follow("Offloading")["Offloaded"]()
    moved(model.net, device)  # which FSDP cannot do to the emulated GPU
    fit(strategy, model, ranks=2, accelerator=accelerator_for(device), devices=1)
    assert model.device.type == device.type
    weights = strategy.full_state_dict()
    assert all(each.to_local().is_cpu for each in model.parameters()) and ratio(strategy.stats()) > 4
    if rank == 0:
        assert 1e-4 < distance(torch.cat([each.flatten() for each in weights.values()]), plain()) < 0.2


@on_routes(EMULATED_LOOPBACK, CUDA_LOOPBACK)
@pytest.mark.slow
def test_offloaded_shards_stay_on_the_cpu(route):
    run_on_gpus(route, fit_offloaded, backend=None)


def fit_apart(rank, device):
    """The fit ends with the mean of the replicas, which after one step apart is one process's step."""
    apart, results = {"sync_every": 2, "sync_warmup": STEPS - 1}, []
    offloaded = follow("Offloading")["Offloaded"]()
    for model, net in (offloaded, offloaded.net), (own := Model(), own):
        moved(net, device)
        strategy = lightning_cgx.CgxShardedStrategy(**apart)
        fit(strategy, model, ranks=2, accelerator=accelerator_for(device), devices=1)
        results += (
            [torch.cat([each.flatten() for each in state.values()])]
            if (state := strategy.full_state_dict())
            else []
        )
    assert all(1e-4 < distance(each, plain()) < 0.2 for each in results) and len(results) == 2 * (rank == 0)
    return whole(own)


@on_routes(EMULATED_LOOPBACK, CUDA_LOOPBACK)
@pytest.mark.slow
def test_replicas_train_apart_also_if_they_are_offloaded(route):
    assert_identical(run_on_gpus(route, fit_apart, backend=None))


def launch_order_under(rank, device, shard_size):
    """As NCCL would read it."""
    strategy = lightning_cgx.fabric.CgxShardedStrategy(shard_size=shard_size)
    L.Fabric(accelerator=accelerator_for(device), devices=2, strategy=strategy).launch()
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return getenv(b"NCCL_LAUNCH_ORDER_IMPLICIT")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shard_size", "variables", "setting"),
    [(2, {}, b"1"), (4, {}, None), (2, {"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, b"0")],
)
def test_nccl_is_told_to_order_the_launches_of_groups_that_run_at_once(shard_size, variables, setting):
    results = run_on_gpus(EMULATED_2X2, launch_order_under, shard_size, env=variables, backend=None)
    assert results == [setting] * 4
