"""A whole fit under CgxStrategy, and plain DDP with the hook."""

import contextlib

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from gpu_routes import (
    CUDA_2X2,
    CUDA_LOOPBACK,
    CUDA_NCCL,
    CUDA_SHARED,
    EMULATED_2X2,
    EMULATED_LOOPBACK,
    EMULATED_NCCL,
    EMULATED_SHARED,
    accelerator_for,
    on_routes,
    run_on_gpus,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_cgx
from lightning_cgx import fabric


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 8))


def examples(count, seed=0):
    inputs = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :8].clone()


def error_of(model, inputs, targets):
    return (model(inputs) - targets).square().mean()


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch):
        self.trained_on = batch[0].device
        loss = error_of(self.network, *batch)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, foreach=False)


def fit(rank, device, directory):
    strategy, model = lightning_cgx.CgxStrategy(), Regression()
    trainer = pl.Trainer(
        accelerator=accelerator_for(device),
        devices=1,  # the launcher's count prevails
        strategy=strategy,
        max_epochs=3,
        default_root_dir=directory,
        enable_checkpointing=device.type == "cuda",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(*examples(256 * trainer.world_size)), batch_size=32))
    assert model.trained_on == device
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    return weights, error_of(model.network, *examples(256, seed=1)).item(), strategy.stats()


@on_routes(EMULATED_SHARED, EMULATED_LOOPBACK, CUDA_SHARED, CUDA_NCCL, CUDA_LOOPBACK)
def test_a_fit_learns_and_its_replicas_stay_identical(route, tmp_path):
    results = run_on_gpus(route, fit, tmp_path, backend=None)
    weights, error, stats = results[0]
    assert all(each[0] == weights for each in results)
    assert error < 0.1 * error_of(network(), *examples(256, seed=1))
    assert stats["steps"] == 24
    if len(results) == 1:  # one process has nothing to send
        assert stats["sent_bytes"] == stats["raw_bytes"]
    else:
        assert stats["sent_bytes"] < stats["raw_bytes"] / 5.8


def compare_gradients(rank, device):
    models = [
        nn.parallel.DistributedDataParallel(network().to(device), bucket_cap_mb=0.005) for _ in range(2)
    ]
    lightning_cgx.register_hook(models[1], bits=8)
    for step in range(3):  # the buckets are rebuilt after the first
        gradients = []
        for model in models:
            model.zero_grad()
            error_of(model, *(each.to(device) for each in examples(32, 10 * step + rank))).backward()
            gradients.append(torch.cat([each.grad.cpu().flatten() for each in model.parameters()]))
        exact, compressed = gradients
        assert (compressed - exact).norm() < 0.03 * exact.norm()
        assert dist.get_world_size() == 1 or not torch.equal(compressed, exact)
    return compressed.tolist()


@on_routes(EMULATED_NCCL, CUDA_NCCL, CUDA_LOOPBACK)
def test_ddp_with_and_without_the_hook(route):
    results = run_on_gpus(route, compare_gradients)
    assert all(each == results[0] for each in results)


class Lookup(nn.Module):
    """Its gradients involve no arithmetic, so they are the same bits on every device."""

    def __init__(self):
        super().__init__()
        self.table, self.matrix = nn.Embedding(2500, 40), nn.Parameter(torch.zeros(90, 16))

    def forward(self, rows, upstream):
        return (torch.cat([self.table(rows).flatten(), self.matrix.flatten()]) * upstream).sum()


def reduce_an_embedding(rank, device):
    rows = torch.arange(rank, 2200, 7)
    upstream = torch.randn(len(rows) * 40 + 90 * 16, generator=torch.Generator().manual_seed(rank))
    upstream[-90 * 16 :].view(90, 16)[:, :3] *= torch.tensor([1000, 1e-3, 0])  # unlike columns
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        gradients, errors = [], []
        for place in ("cpu", device):
            model = nn.parallel.DistributedDataParallel(Lookup().to(place, dtype))
            compression = lightning_cgx.register_hook(model)
            model(rows.to(place), upstream.to(place, dtype)).backward()
            gradients.append([each.grad.cpu() for each in (model.module.table.weight, model.module.matrix)])
            errors.append([each["error"] for each in compression.stats()["parameters"].values()])
        torch.testing.assert_close(*gradients, rtol=0, atol=0)
        assert errors[1] == pytest.approx(errors[0], rel=1e-3) and min(errors[1]) > 0
        assert not gradients[1][1][:, 2].any() and gradients[1][1][:, 1].abs().max() < 0.01
        used = gradients[1][0].any(1).nonzero().flatten().tolist()
        assert used == [row for row in range(2200) if row % 7 < dist.get_world_size()]


@on_routes(EMULATED_2X2, CUDA_SHARED, CUDA_LOOPBACK, CUDA_2X2)
def test_embeddings_and_half_precision_get_the_cpus_gradients(route):
    run_on_gpus(route, reduce_an_embedding)


def save_around_a_fault(rank, device, directory):
    strategies = {"trainer": lightning_cgx.CgxStrategy(), "fabric": fabric.CgxStrategy()}
    for strategy in strategies.values():
        strategy.cluster_environment = pl.plugins.environments.LightningEnvironment()

    def save(name, suffix):
        path = directory / f"{name}-{rank}.{suffix}"
        strategies[name].save_checkpoint(*(({}, path) if name == "trainer" else (path, {})))

    tensor = torch.ones(1000).to(device)
    dist.all_reduce(tensor)
    for name in strategies:
        save(name, "good")
    dist.barrier()
    with contextlib.suppress(dist.DistBackendError):  # the verdict usually comes after the call has returned
        dist.all_reduce(tensor, dist.ReduceOp.MAX if rank == 0 else dist.ReduceOp.SUM)
    for name in strategies:
        with pytest.raises(dist.DistBackendError, match=r"saving a checkpoint failed.*different calls"):
            save(name, "bad")


@on_routes(EMULATED_NCCL, CUDA_LOOPBACK)
def test_no_checkpoint_is_written_from_results_that_a_fault_has_spoilt(route, tmp_path):
    run_on_gpus(route, save_around_a_fault, tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".good"}


def train_with(rank, device, arguments):
    strategy, model = lightning_cgx.CgxStrategy(**arguments), Regression()
    trainer = pl.Trainer(
        accelerator=accelerator_for(device), devices=1, strategy=strategy, max_epochs=3, barebones=True
    )
    trainer.fit(model, DataLoader(TensorDataset(*examples(512 * trainer.world_size)), batch_size=32))
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    return weights, error_of(model.network, *examples(256, seed=1)).item(), strategy.stats()


@on_routes(EMULATED_LOOPBACK, CUDA_LOOPBACK)
@pytest.mark.parametrize(
    "arguments",
    [
        {"bits": "auto"},
        {"sync_every": 16, "sync_warmup": 2},
        {"sync_every": 4, "sync_warmup": 2, "outer_on_cpu": True},
    ],
    ids=str,
)
def test_chosen_bits_and_hosts_apart_learn_one_model_and_account_for_their_time(route, arguments):
    results = run_on_gpus(route, train_with, arguments, backend=None)
    weights, error, stats = results[0]
    assert all(each[0] == weights and each[2]["ranks"] == stats["ranks"] for each in results)
    assert error < 0.1 * error_of(network(), *examples(256, seed=1))
    assert all(rank["compute_seconds"] > 0 for rank in stats["ranks"])
    assert "bits" in arguments or stats["raw_bytes"] > 15 * stats["sent_bytes"]
