"""Uses every name that has been released. A name may be added here, but none may be changed or removed."""

import contextlib
import datetime
import importlib
import inspect
import io
import json
import os
import runpy
import signal
import socket
import sys
import warnings
import zipfile

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import cgx_utils
import lightning_cgx
import lightning_cgx.fabric
import torch_cgx
from sharded.blocks import needs_custom_collectives
from support.ranks import free_port, run_ranks
from support.small_fit import QUIET

TRAINERS = {"lightning.pytorch": "lightning_cgx", "pytorch_lightning": "lightning_cgx.pytorch_lightning"}
FLAVOURS = {**TRAINERS, "lightning.fabric": "lightning_cgx.fabric"}

DEFAULTS = {
    "bits": None,
    "codec": "hadamard",
    "block_size": None,
    "layer_min_size": 1024,
    "layers": None,
    "transport": "auto",
}
ARGUMENTS = {
    "bits": 3,
    "codec": "minmax",
    "block_size": 100,
    "layer_min_size": 2000,
    "layers": {"head.bias": 8},
    "transport": "auto",
}
BITS = {"body.weight": 3, "body.bias": 32, "head.weight": 32, "head.bias": 8}
STEPS = 3
TIMES = {f"cgx/{part}_seconds" for part in ("data", "compute", "link", "straggler")}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(100, 50), nn.Linear(50, 30)

    def forward(self, batch):
        return self.head(self.body(batch)).square().mean()

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def squared_error(values, exact):
    return ((values - exact).square().sum() / exact.square().sum()).item()


def check_stats(stats):
    assert stats["steps"] == STEPS
    assert stats["raw_bytes"] == STEPS * 4 * 6580
    # 5000 values at 3 bits with 8 bytes for each 100, and 1550 exact ones. The rest is padding and checks.
    assert STEPS * 8475 < stats["sent_bytes"] < STEPS * 11_000
    assert {name: each["bits"] for name, each in stats["parameters"].items()} == BITS
    assert stats["parameters"]["head.weight"]["error"] == 0
    assert 0.01 < stats["parameters"]["body.weight"]["error"] < 0.3


def test_the_modules_export_their_names():
    for module, names in {
        "lightning_cgx": {"CgxEnvironment", "CgxStrategy", "all_reduce", "library_path", "register_hook"},
        "lightning_cgx.fabric": {"CgxEnvironment", "CgxStrategy"},
        "lightning_cgx.pytorch_lightning": {"CgxEnvironment", "CgxStrategy"},
        "torch_cgx": {"register_layer", "set_quantization_bits", "set_quantization_bucket_size"},
        "cgx_utils": {"CGXState", "cgx_hook"},
    }.items():
        assert names <= set(importlib.import_module(module).__all__)
    assert all("CgxShardedStrategy" in importlib.import_module(each).__all__ for each in FLAVOURS.values())
    assert os.path.realpath(lightning_cgx.library_path()) in torch.ops.loaded_libraries


@pytest.mark.parametrize(("codec", "extra_bytes"), [("hadamard", 4), ("minmax", 8)])
def test_the_ops(codec, extra_bytes):
    values = noise(0, 64, 256)
    packed = torch.ops.cgx.quantize(x=values, bits=4, block_size=256, codec=codec, seed=7)
    assert packed.dtype == torch.uint8 and 0 <= packed.numel() - 64 * (128 + extra_bytes) <= 64
    decoded = torch.ops.cgx.dequantize(packed=packed, numel=values.numel(), dtype=torch.float32)
    assert 0.005 < squared_error(decoded, values.flatten()) < 0.02


def all_reduce(rank):
    total = noise(0, 4096) + noise(1, 4096)
    assert lightning_cgx.all_reduce(values := noise(rank, 4096)) is None
    assert 0.005 < squared_error(values, total) < 0.03
    lightning_cgx.all_reduce(values := noise(rank, 4096), dist.ReduceOp.SUM, None, False, bits=32)
    assert torch.equal(values, total)
    errors = []
    for block_size in 10, 4096:
        options = {"op": dist.ReduceOp.AVG, "group": dist.new_group(), "async_op": True, "codec": "minmax"}
        values = noise(rank, 4096)
        lightning_cgx.all_reduce(tensor=values, bits=8, block_size=block_size, **options).wait()
        errors.append(squared_error(values, total / 2))
    assert 0 < 2 * errors[0] < errors[1] < 1e-3


def register_hook(rank):
    model = DistributedDataParallel(Layers())
    compression = lightning_cgx.register_hook(ddp_model=model, **ARGUMENTS)
    for step in range(STEPS):
        model(noise(2 * step + rank, 8, 100)).backward()
    check_stats(compression.stats())


def hook_of_torch_cgx(rank):
    def error(**compression_params):
        model = DistributedDataParallel(nn.Linear(4096, 1, bias=False))
        state = cgx_utils.CGXState(
            process_group=None, layer_min_size=1024, compression_params=compression_params
        )
        assert state.process_group is None
        model.register_comm_hook(state, cgx_utils.cgx_hook)
        model(noise(rank, 4096)).backward()
        return squared_error(model.module.weight.grad[0], (noise(0, 4096) + noise(1, 4096)) / 2)

    assert error() == 0
    assert 0 < 2 * error(bits=4, bucket_size=10) < error(bits=4) < 0.05
    at_six_bits = error(bits=6, bucket_size=64), error(bits=6, bucket_size=512)
    torch_cgx.register_layer(bucket_index=0, layer_index=0, numel=4096, bits=6, bucket_size=64)
    assert error() == at_six_bits[0]
    torch_cgx.set_quantization_bucket_size(bucket_index=0, layer_index=0, size=512)
    assert error() == at_six_bits[1]
    torch_cgx.set_quantization_bits(bucket_index=0, layer_index=0, bits=32)
    assert error(bits=4) == 0


def compression_variables(rank):
    def errors():
        dist.all_reduce(values := noise(rank, 1100))
        return (values - (noise(0, 1100) + noise(1, 1100))).abs()

    assert not errors().any()
    os.environ["CGX_COMPRESSION_QUANTIZATION_BITS"] = "4"
    coarse = errors()
    os.environ["CGX_COMPRESSION_BUCKET_SIZE"] = "8"
    assert 0 < errors().sum() < 0.7 * coarse.sum()
    os.environ["CGX_COMPRESSION_SKIP_INCOMPLETE_BUCKETS"] = "1"
    assert errors()[:1096].any() and not errors()[1096:].any()
    os.environ["CGX_COMPRESSION_MINIMAL_SIZE"] = "1101"
    assert not errors().any()


@pytest.mark.parametrize("use", [all_reduce, register_hook, hook_of_torch_cgx, compression_variables])
def test_plain_pytorch(use):
    run_ranks(use, 2)


GROUP_VARIABLES = {
    "CGX_FUSION_BUFFER_SIZE_MB": "16",
    "CGX_INTRA_BROADCAST": "0",
    "CGX_INTRA_COMPRESS": "0",
    "CGX_INNER_COMMUNICATOR_TYPE": "SHM",
    "CGX_CROSS_COMMUNICATOR_TYPE": "NCCL",
    "CGX_SHARE_GPU": "1",
    "CGX_CHECK_AGREEMENT": "0",
    "CGX_LIVENESS_TIMEOUT": "100",
}


def group_variables(rank):
    os.environ.update(GROUP_VARIABLES, CGX_CUDA="AUTO", CGX_MPI="AUTO")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*not a variable")
        group = dist.new_group()
    lightning_cgx.all_reduce(values := noise(rank, 4096), group=group)
    assert torch.equal(values, noise(0, 4096) + noise(1, 4096))  # by CGX_INTRA_COMPRESS

    # The ranks compare what they have read, so a variable that only one of them has shows that it is read.
    for name in GROUP_VARIABLES if rank == 1 else ():
        del os.environ[name]
    with pytest.raises((RuntimeError, ValueError)) as refusal:
        dist.new_group()
    return str(refusal.value)


def test_the_variables_of_a_group():
    for refusal in run_ranks(group_variables, 2):
        assert all(f"{name}={value}" in refusal for name, value in GROUP_VARIABLES.items()), refusal


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_the_strategys_signature_can_be_read(flavour):
    strategy = importlib.import_module(FLAVOURS[flavour]).CgxStrategy
    assert issubclass(strategy, importlib.import_module(f"{flavour}.strategies").DDPStrategy)
    parameters = inspect.signature(strategy).parameters
    assert {name: parameters[name].default for name in DEFAULTS} == DEFAULTS
    assert all(parameters[name].kind is inspect.Parameter.KEYWORD_ONLY for name in DEFAULTS)
    assert all(f"{name}: " in inspect.getdoc(strategy.__init__) for name in DEFAULTS)
    assert strategy(transport="mpi").stats()["steps"] == 0


def fit(rank, flavour, folder):
    package, ours = importlib.import_module(flavour), importlib.import_module(TRAINERS[flavour])
    logger = package.loggers.CSVLogger(folder)
    logged = {}
    logger.log_metrics = lambda metrics, step: logged.setdefault(step, {}).update(metrics)
    timeout = datetime.timedelta(seconds=77)
    strategy = ours.CgxStrategy(**ARGUMENTS, timeout=timeout, find_unused_parameters=True)
    options = {**QUIET, "logger": logger, "log_every_n_steps": 1}
    trainer = package.Trainer(strategy=strategy, devices=2, max_epochs=1, **options)
    model = type("Model", (Layers, package.LightningModule), {})()
    trainer.fit(model, DataLoader(noise(0, 16 * STEPS, 100), batch_size=8))
    trainer.save_checkpoint(folder / "trainer.ckpt")

    check_stats(strategy.stats())
    assert isinstance(strategy.cluster_environment, ours.CgxEnvironment)
    assert dist.get_backend() == strategy.process_group_backend == "cgx"
    assert [*logged] == ([*range(STEPS)] if rank == 0 else [])
    for metrics in logged.values():
        assert 1.7 < metrics["cgx/compression_ratio"] < 3.2  # the first step sends digests too
        assert 0.01 < metrics["cgx/error"] < 0.3
        assert all(0 <= metrics[name] < 77 for name in metrics.keys() & TIMES)


@pytest.mark.parametrize("flavour", TRAINERS)
def test_a_trainer_fits_logs_and_saves_no_class_of_ours(flavour, tmp_path):
    run_ranks(fit, 2, flavour, tmp_path, backend=None)
    assert torch.load(tmp_path / "trainer.ckpt", weights_only=True)["global_step"] == STEPS
    with zipfile.ZipFile(tmp_path / "trainer.ckpt") as archive:
        (pickled,) = [name for name in archive.namelist() if name.endswith("data.pkl")]
        assert b"lightning_cgx." not in archive.read(pickled)


def train_with_fabric(rank, folder):
    fabric = Fabric(strategy=lightning_cgx.fabric.CgxStrategy(**ARGUMENTS), accelerator="cpu", devices=2)
    fabric.launch()
    model, optimizer = fabric.setup(module := Layers(), module.configure_optimizers())
    assert fabric.load(folder / "released.ckpt", {"model": model}) == {"note": "kept"}
    for step in range(STEPS):
        fabric.backward(model(noise(2 * step + rank, 8, 100)))
        optimizer.step()
    check_stats(fabric.strategy.stats())
    fabric.save(folder / "new.ckpt", {"note": "mine"})


def test_fabric_trains_and_reads_version_1_of_its_checkpoint_entry(tmp_path):
    released = {"model": Layers().state_dict(), "note": "kept", "lightning_cgx": {"version": 1, "step": 40}}
    torch.save(released, tmp_path / "released.ckpt")
    run_ranks(train_with_fabric, 2, tmp_path, backend=None)
    saved = torch.load(tmp_path / "new.ckpt", weights_only=True)
    assert saved == {"note": "mine", "lightning_cgx": {"version": 3, "step": 40 + STEPS}}


class Module(Layers, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.trained = []

    def training_step(self, batch):
        self.trained.append(len(batch))
        self.trainer.strategy.set_batch_weight(weight=len(batch))
        return self(batch)

    def validation_step(self, samples):
        self.log("mean", samples.float().mean(), batch_size=len(samples), sync_dist=True)


def uneven_work(rank, folder):
    logger, logged = pl.loggers.CSVLogger(folder), {}
    logger.log_metrics = lambda metrics, step: logged.update(metrics)
    strategy = lightning_cgx.CgxStrategy(
        bits="auto", global_batch_size=6, balance=True, exact_evaluation=True, rescue_dir=folder / "rescue"
    )
    trainer = pl.Trainer(strategy=strategy, max_epochs=1, log_every_n_steps=1, **{**QUIET, "logger": logger})
    trainer.fit(model := Module(), DataLoader(noise(0, 6 * 20, 100)), DataLoader(range(5)))
    assert trainer.global_step == 20 and trainer.callback_metrics["mean"] == 2
    assert strategy.reduce(torch.tensor(sum(model.trained)), reduce_op="sum") == 6 * 20
    assert (folder / "rescue").is_dir()
    if rank == 0:
        assert logged.keys() >= {*TIMES, "cgx/compression_ratio", "cgx/error"}
        assert logged["cgx/slowest_rank"] in (0, 1) and logged["cgx/bits"] in (2, 3, 4, 8, 32)
    for number, each in zip((0, 1), strategy.stats()["ranks"], strict=True):
        assert (each["rank"], each["host"]) == (number, socket.gethostname())
        assert all(each[f"{part}_seconds"] >= 0 for part in ("data", "compute", "link", "wait"))


def train_a_little(fabric, rank):
    fabric.launch()
    model, optimizer = fabric.setup(module := Layers(), module.configure_optimizers())
    for step in range(STEPS):
        optimizer.zero_grad()
        fabric.backward(model(noise(2 * step + rank, 8, 100)))
        optimizer.step()
    return model


def uneven_work_with_fabric(rank, _folder):
    strategy = lightning_cgx.fabric.CgxStrategy(global_batch_size=5, exact_evaluation=True)
    fabric = Fabric(strategy=strategy, accelerator="cpu")
    fabric.launch()
    model, optimizer = fabric.setup(module := Layers(), module.configure_optimizers())
    rows = 0
    for batch in fabric.setup_dataloaders(DataLoader(noise(0, 5 * STEPS, 100))):
        fabric.strategy.set_batch_weight(weight=torch.tensor(len(batch)))
        fabric.backward(model(batch))
        optimizer.step()
        rows += len(batch)
    assert strategy.stats()["steps"] == STEPS and fabric.all_reduce(rows, reduce_op="sum") == 5 * STEPS


def rare_synchronisation(rank, _folder):
    arguments = {
        "sync_every": 2,
        "sync_warmup": 0,
        "outer_lr": 1,
        "outer_momentum": 0.1,
        "outer_on_cpu": True,
    }
    trainer = pl.Trainer(strategy=lightning_cgx.CgxStrategy(**arguments), max_epochs=1, **QUIET)
    trainer.fit(model := Module(), DataLoader(noise(0, 16 * STEPS, 100), batch_size=8))
    trainer.strategy.synchronize()
    fabric = Fabric(strategy=lightning_cgx.fabric.CgxStrategy(**arguments), accelerator="cpu")
    module = train_a_little(fabric, rank)
    fabric.strategy.synchronize()
    for each in model, module:
        assert torch.equal(*fabric.all_gather(each.body.weight.detach()))


def sharding(rank, folder):
    arguments = {
        **ARGUMENTS,
        "shard_size": 1,
        "tensor_parallel_size": 1,
        "save_distributed_checkpoint": False,
    }
    arguments |= {"timeout": datetime.timedelta(seconds=77), "process_group_backend": "cgx"}
    for flavour, ours in TRAINERS.items():
        package = importlib.import_module(flavour)
        strategy = importlib.import_module(ours).CgxShardedStrategy(**arguments, start_method="popen")
        assert isinstance(strategy, package.strategies.ModelParallelStrategy)
        trainer = package.Trainer(strategy=strategy, max_epochs=1, **QUIET)
        model = type("Model", (Layers, package.LightningModule), {})()
        trainer.fit(model, DataLoader(noise(0, 16 * STEPS, 100), batch_size=8))
        trainer.save_checkpoint(folder / "whole.ckpt")
        assert model.device_mesh["replicate", "shard"].shape == (2, 1) and (folder / "whole.ckpt").is_file()
        check_stats(strategy.stats())

    def parallelize(model, device_mesh):
        return fully_shard(model, mesh=device_mesh["replicate", "shard"])

    strategy = lightning_cgx.fabric.CgxShardedStrategy(shard_size="auto", parallelize_fn=parallelize)
    module = train_a_little(Fabric(strategy=strategy, accelerator="cpu"), rank)
    assert module.body.weight.to_local().shape == (25, 100) and strategy.stats()["steps"] == STEPS

    compression = lightning_cgx.register_hook(model := parallelize(Layers(), strategy.device_mesh))
    model(noise(rank, 8, 100)).backward()
    assert compression.stats()["steps"] == 1


@pytest.mark.parametrize(
    "use",
    [
        uneven_work,
        uneven_work_with_fabric,
        rare_synchronisation,
        pytest.param(sharding, marks=needs_custom_collectives),
    ],
)
def test_the_strategies_features(use, tmp_path):
    run_ranks(use, 2, tmp_path, backend=None)


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_the_environment(flavour, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)  # which the arguments replace
    environment_class = importlib.import_module(FLAVOURS[flavour]).CgxEnvironment
    environment = environment_class(
        launcher="variables",
        global_rank=5,
        world_size=8,
        local_rank=1,
        device_index=3,
        main_address="127.0.0.1",
        main_port=12345,
        timeout=datetime.timedelta(seconds=30),
    )
    assert isinstance(environment, importlib.import_module(f"{flavour}.plugins").ClusterEnvironment)
    assert environment_class.detect() and environment.creates_processes_externally
    environment.validate_settings(num_devices=4, num_nodes=2)
    environment.set_world_size(size=8)
    environment.set_global_rank(rank=0)
    assert (environment.global_rank(), environment.world_size()) == (5, 8)
    assert (environment.node_rank(), environment.local_rank(), environment.device_index()) == (1, 1, 3)
    assert (environment.main_address, environment.main_port) == ("127.0.0.1", 12345)
    assert environment.requeue_signal == signal.SIGUSR1 and not environment.auto_requeue
    environment.auto_requeue = True
    assert environment.auto_requeue
    environment.teardown()


def command(_rank, line):
    sys.argv[1:] = line.split()
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        runpy.run_module("lightning_cgx", run_name="__main__")
    return ending.value.code, out.getvalue(), err.getvalue()


def test_the_info_command():
    [(status, text, _)] = run_ranks(command, 1, "info", backend=None)
    assert status == 0 and torch.__version__ in text and lightning_cgx.library_path() in text


def test_the_doctor_command():
    port = free_port()
    line = "doctor --json --devices 2 --num-nodes 1 --assume-gpus 4 --timeout 60 --bandwidth"
    outcomes = run_ranks(command, 2, line, backend=None, env={"MASTER_PORT": str(port)})
    for rank, (status, text, prose) in enumerate(outcomes):
        assert status == 0, prose
        facts = json.loads(text)
        expected = {"global_rank": rank, "local_rank": rank, "device_index": rank, "node_rank": 0}
        expected |= {"world_size": 2, "local_world_size": 2, "num_nodes": 1, "launcher": "variables"}
        expected |= {"main_address": "127.0.0.1", "main_port": port}
        assert expected.items() <= facts.items() and {"host", "interface"} <= facts.keys()
    assert "4 bits" in outcomes[0][2]
