"""CgxShardedStrategy and register_hook after fully_shard, on simulated hosts."""

import math
import os
import re
import signal

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_cgx
from lightning_cgx import CgxShardedStrategy, CgxStrategy, fabric
from sharded.blocks import (
    STEPS,
    TEXT,
    Model,
    Net,
    Steps,
    distance,
    fit,
    needs_custom_collectives,
    plain,
    whole,
)
from support.hosts import run_on_hosts
from support.ranks import run_ranks
from support.small_fit import QUIET, assert_identical, launch, ratio
from support.timing import listen

pytestmark = needs_custom_collectives

EXACT, COMPRESSED = 1e-4, 0.2


def shards(module):
    return torch.cat([each.to_local().flatten() for each in module.state_dict().values()])


def assert_replicas_agree(results, size):
    for shard in range(size):
        assert_identical(results[shard::size])


def shard_by_itself(rank):
    heard = listen()
    trainer = fit(CgxShardedStrategy(bits=32), model := Model(seed=rank // 2), gradient_clip_val=0.5)
    assert distance(whole(model), plain(clip=0.5)) < EXACT
    assert [isinstance(each, FSDPModule) for each in (model, *model.blocks, model.table)] == [True] * 4 + [
        False
    ]
    held_out = trainer.callback_metrics["held_out"].item()
    assert trainer.validate(model, DataLoader(TEXT[:8]), verbose=False)[0]["held_out"] == pytest.approx(
        held_out
    )

    strategy = CgxShardedStrategy(layers={"blocks.2.down.weight": 8})
    fit(strategy, model := Model(), accumulate_grad_batches=2)
    assert EXACT < distance(whole(model), plain(2)) < COMPRESSED
    stats = strategy.stats()
    bits = {
        name: stats["parameters"][f"blocks.2.{name}"]["bits"]
        for name in ("up.weight", "up.bias", "down.weight")
    }
    assert (stats["steps"], [*bits.values()]) == (STEPS // 2, [4, 32, 8]) and ratio(stats) > 3
    assert (
        0 < stats["parameters"]["blocks.0.up.weight"]["error"] < 0.05
        and stats["ranks"][0]["compute_seconds"] > 0
    )
    assert rank > 0 or re.search(r"(?s)fewer bytes.*2 replicas of 2 shards.*a step took", heard())
    return shards(model)


def test_one_line_shards_within_hosts_and_compresses_between_them():
    assert_replicas_agree(run_on_hosts(shard_by_itself, [2, 2], backend=None), 2)


class ByHand(Model):
    def __init__(self, tensor_parallel=False, compiles=False, **options):
        super().__init__()
        self.tensor_parallel, self.compiles, self.options = tensor_parallel, compiles, options

    def configure_model(self):
        for block in self.blocks:
            if self.tensor_parallel:
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, self.device_mesh["tensor_parallel"], plan)
            if self.compiles:
                block.compile(backend="aot_eager")
            fully_shard(block, mesh=self.device_mesh["replicate", "shard"], **self.options)


class OnMeta(Net, Steps, pl.LightningModule):
    def __init__(self):
        with torch.device("meta"):
            super().__init__()


def shard_in_other_ways(rank):
    import pytorch_lightning

    from lightning_cgx.pytorch_lightning import CgxShardedStrategy as OtherFlavour

    half = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16, torch.float32)
    if torch.__version__ < "2.13":  # whose FSDP does not cast the inputs of a block that a checkpoint repeats
        half = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
    fit(CgxShardedStrategy(), model := ByHand(compiles=True, mp_policy=half))
    assert distance(whole(model), plain()) < COMPRESSED
    results = [shards(model)]

    fit(CgxShardedStrategy(bits=32, tensor_parallel_size=2), model := ByHand(tensor_parallel=True), ranks=2)
    assert model.device_mesh.shape == (2, 1, 2) and distance(whole(model), plain()) < EXACT

    # The mean of the replicas after one step apart is one process's step.
    apart = {"sync_every": 2, "sync_warmup": STEPS - 1}
    fit(CgxShardedStrategy(**apart), model := ByHand(mp_policy=half))
    assert distance(whole(model), plain()) < COMPRESSED
    fit(
        CgxShardedStrategy(bits=32, tensor_parallel_size=2, **apart),
        model := ByHand(tensor_parallel=True),
        ranks=2,
    )
    assert distance(whole(model), plain()) < EXACT

    heard = listen()
    fit(strategy := CgxShardedStrategy(shard_size=4), model := Model(), accumulate_grad_batches=2)
    assert EXACT < distance(whole(model), plain(2)) < COMPRESSED and 1.1 < ratio(strategy.stats()) < 1.6
    assert rank > 0 or re.search(r"of weights travel as .*, 1\.[1-6]x fewer", heard())

    other = type("Other", (Net, Steps, pytorch_lightning.LightningModule), {})()
    fit(OtherFlavour(shard_size=1, bits=32), other, package=pytorch_lightning, precision="bf16-mixed")
    assert distance(whole(other), plain()) < 0.05

    trainer = fit(CgxShardedStrategy(), model := OnMeta())
    first, second = model.blocks[1].up.weight.full_tensor().chunk(2)
    assert model.table.weight is model.head.weight and not torch.equal(first, second)
    assert trainer.callback_metrics["held_out"].isfinite()
    return torch.cat([*results, shards(model)])


@pytest.mark.slow
def test_half_precision_compile_tensor_parallel_shards_across_hosts_and_the_meta_device():
    assert_replicas_agree(run_on_hosts(shard_in_other_ways, [2, 2], backend=None), 2)


def resume(_rank, directory):
    for name, is_distributed in (("shards", True), ("whole", False)):
        saver = pl.callbacks.ModelCheckpoint(directory, name + "{step}", every_n_train_steps=4, save_top_k=-1)
        options = {"callbacks": [saver], "enable_checkpointing": True}
        fit(CgxShardedStrategy(save_distributed_checkpoint=is_distributed), model := Model(), **options)
        fit(CgxShardedStrategy(), resumed := Model(seed=1), ckpt_path=saver.best_model_path)
        assert torch.equal(whole(resumed), whole(model)), name
        fit(CgxShardedStrategy(shard_size=4), resumed := Model(seed=1), ckpt_path=saver.best_model_path)
        assert distance(whole(resumed), whole(model)) < COMPRESSED, name


def load_without_us(_rank, directory):
    class Stock(Model):
        def configure_model(self):
            fully_shard(self, mesh=self.device_mesh["data_parallel"])

    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1)
    trainer = pl.Trainer(strategy=strategy, devices=1, max_steps=4, **QUIET)
    trainer.fit(model := Stock(seed=1), DataLoader(TEXT), ckpt_path=directory / "shardsstep=4.ckpt")
    (net := Net(seed=2)).load_state_dict(
        torch.load(directory / "wholestep=4.ckpt", weights_only=True)["state_dict"]
    )
    assert torch.equal(whole(model), whole(net))


@pytest.mark.slow
def test_checkpoints_resume_bit_exactly_and_load_on_another_layout_and_without_us(tmp_path):
    run_on_hosts(resume, [2, 2], tmp_path, backend=None)
    launch(load_without_us, 1, tmp_path)


def train_with_fabric(rank, directory):
    def train(first, last, path=None):
        runner = Fabric(accelerator="cpu", strategy=fabric.CgxShardedStrategy())
        runner.launch()
        model, optimizer = runner.setup(net := Net(), net.configure_optimizers())
        state = {"model": model, "optimizer": optimizer}
        assert not path or runner.load(path, state) == {}
        batches = list(runner.setup_dataloaders(DataLoader(TEXT, batch_size=2)))
        for step in range(first, last):
            for half, words in enumerate(batches[step].chunk(2)):
                with runner.no_backward_sync(model, enabled=half == 0):
                    runner.backward(model(words) / 2)
            optimizer.step()
            optimizer.zero_grad()
            if step == 2:
                runner.save(directory / "three", state)
        assert ratio(runner.strategy.stats()) > 4
        return whole(net)

    heard = listen()
    unbroken = train(0, STEPS)
    assert EXACT < distance(unbroken, plain()) < COMPRESSED and torch.equal(
        train(3, STEPS, directory / "three"), unbroken
    )
    return rank > 0 or heard()


@pytest.mark.parametrize(
    ("layout", "summary"),
    [
        ([2, 2], "2 replicas of 2"),
        pytest.param([3, 1], "holds 1/1 .* could give it 1/3", marks=pytest.mark.slow),
    ],
)
def test_fabric_trains_and_resumes_on_even_and_uneven_hosts(tmp_path, layout, summary):
    assert re.search(summary, run_on_hosts(train_with_fabric, layout, tmp_path, backend=None)[0])


def train_with_the_hook(rank):
    for shape, factor, dtype in [
        ((2, 2), None, None),
        ((4,), 4.0, None),
        ((2, 2), 4.0, None),
        ((4, 1), None, torch.half),
    ]:
        net, mesh = (
            Net(),
            init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :]),
        )
        for module in (*net.blocks, net):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=dtype))
            if factor:
                module.set_gradient_divide_factor(factor)
                module.set_force_sum_reduction_for_comms(len(shape) == 2)
        compression, optimizer = lightning_cgx.register_hook(net), net.configure_optimizers()
        for words in TEXT.split(8):
            optimizer.zero_grad()
            net(words[rank::4]).backward()
            optimizer.step()
        assert EXACT < distance(whole(net), plain()) < COMPRESSED and compression.stats()["steps"] == STEPS, (
            shape
        )
        optimizer.zero_grad()
        net.requires_grad_(True)
        (net(TEXT[:2]) * (math.inf if rank == 3 else 1)).backward()
        assert not net.blocks[1].up.weight.grad.to_local().isfinite().all()

    fully_shard((net := Net()).blocks[0], mesh=mesh)
    with pytest.raises(ValueError, match=r"'table.weight' is in no sharded module"):
        lightning_cgx.register_hook(net)


@pytest.mark.slow
def test_the_hook_serves_plain_pytorch_on_any_mesh_and_an_inf_reaches_all():
    run_on_hosts(train_with_the_hook, [2, 2], backend="gloo")


def drift_under_the_hook(rank):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    with torch.device("meta"):
        net = torch.nn.Sequential(torch.nn.Linear(40, 40))
    lightning_cgx.register_hook(fully_shard(net, mesh=mesh))
    torch.manual_seed(0)
    net.to_empty(device="cpu")[0].reset_parameters()
    optimizer, steps = torch.optim.SGD(net.parameters(), lr=0.1), 0
    with pytest.raises(RuntimeError, match=r"0\.weight"):
        for steps in range(20):
            optimizer.zero_grad()
            net(torch.full((2, 40), rank + 1.0)).square().mean().backward()
            optimizer.step()
            net[0].weight.data.mul_(1 + 0.1 * (rank == 1 and steps == 6))
    return steps


def test_the_hook_finds_replicas_that_drift_also_if_it_came_before_their_values():
    assert run_on_hosts(drift_under_the_hook, [1, 1]) == [9, 9]


def choose_bits(rank):
    """Returns the bits of each step, and the times that they were chosen by."""
    heard, strategy = listen(), CgxShardedStrategy(bits="auto")
    runner = Fabric(accelerator="cpu", strategy=fabric.CgxShardedStrategy(bits="auto"))
    seen = []

    def note(source):
        seen.append(source.stats()["parameters"]["blocks.0.up.weight"]["bits"])

    model, options = Model(), {"max_epochs": 5, "limit_val_batches": 0}
    fit(strategy, model, callbacks=LambdaCallback(on_train_batch_end=lambda *_: note(strategy)), **options)
    assert rank > 0 or 'bits="auto" chose' in heard()
    runner.launch()
    module = runner.setup_module(Net())
    for words in TEXT.split(8) * 2:
        runner.backward(module(words[rank::4]))
        note(runner.strategy)
    return seen, strategy.stats()["ranks"], runner.strategy.stats()["ranks"], shards(model)


def test_the_ranks_of_all_shards_choose_the_same_bits():
    results = run_on_hosts(choose_bits, [2, 2], backend=None)
    bits, *times, _ = results[0]
    assert all(each[:3] == results[0][:3] for each in results) and [*map(len, times)] == [4, 4]
    assert {4, 8} <= set(bits[: 5 * STEPS]) & set(bits[5 * STEPS :])
    assert_replicas_agree([each[3] for each in results], 2)


def overlap(rank, directory):
    """Rank 0 gets to the first block's backward pass, though rank 1 has yet to begin its own."""
    from faults.jobs import await_marks, mark

    os.chdir(directory)
    net, mesh = Net(), init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh)
    lightning_cgx.register_hook(net)
    net.table.register_forward_hook(
        lambda *call: call[2].register_hook(lambda _: mark(f"done-{rank}")) and None
    )
    loss = net(TEXT[rank::2])
    if rank == 1:
        await_marks("done-0")
    loss.backward()
    return net.blocks[2].up.weight.grad.to_local()


def test_compression_overlaps_the_backward_pass(tmp_path):
    assert_identical(run_on_hosts(overlap, [1, 1], tmp_path))


class Reentrant(Net):
    def forward(self, words):
        values = self.table(words)
        for block in self.blocks:
            values = checkpoint(block, values, use_reentrant=True)
        return self.head(values).float().square().mean()


def count(rank):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    for policy in MixedPrecisionPolicy(torch.bfloat16), MixedPrecisionPolicy(reduce_dtype=torch.bfloat16):
        net = Reentrant()
        for module in (*net.blocks, net):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        heard = listen()
        runner = Fabric(accelerator="cpu", strategy=fabric.CgxShardedStrategy(shard_size=1))
        runner.launch()
        model = runner.setup_module(net)
        for _ in range(2):
            runner.backward(model(TEXT[rank::2]))
        stats = runner.strategy.stats()
        is_half = policy.reduce_dtype or torch.__version__ < "2.15"
        size = sum(each.numel() for each in net.parameters() if each.requires_grad) * (2 if is_half else 4)
        assert (stats["steps"], stats["raw_bytes"]) == (2, 2 * size)
        assert rank > 0 or f"each step's {size / 1000:.3g} kB of gradients" in heard()


def test_steps_and_bytes_are_true_under_reentrant_checkpoints_and_mixed_precision():
    run_ranks(count, 2)


def lose_a_rank(rank):
    class Dying(Model):
        def on_train_batch_start(self, *_):
            if rank == 3 and self.global_step == 2:
                os.kill(os.getpid(), signal.SIGKILL)

    fit(CgxShardedStrategy(), Dying())


def test_a_lost_rank_is_named(start):
    job = start(lose_a_rank, [2, 2], backend=None)
    assert all(f"{job.name(3)} died" in job.error(rank) for rank in range(3))


def refuse(_rank):
    class Sharded(Model):
        def configure_model(self):
            fully_shard(self, mesh=init_device_mesh("cpu", (2,)))

    with pytest.raises(TypeError, match="Use CgxShardedStrategy"):
        fit(CgxStrategy(), Sharded())
    with pytest.raises(ValueError, match=r"over the ranks \[0, 1\], but .* are \[\[0\], \[1\]\]"):
        fit(CgxShardedStrategy(shard_size=1), Sharded())
    if hasattr(pl.callbacks, "EMAWeightAveraging"):
        with pytest.raises(ValueError, match="WeightAveraging cannot be used with a sharded model"):
            fit(CgxShardedStrategy(), Model(), callbacks=pl.callbacks.EMAWeightAveraging())
    with pytest.raises(ValueError, match=r"shard_size=3 .* do not divide the job's 2"):
        fit(CgxShardedStrategy(shard_size=3), Model())
    with pytest.raises(ValueError, match="'hed' in layers matches no parameter"):
        fit(CgxShardedStrategy(layers={"hed": 8}), Model())
    assert dist.get_world_size() == 2


def test_what_cannot_work_is_refused_with_the_fix():
    launch(refuse, 2)
    for strategy in CgxShardedStrategy, fabric.CgxShardedStrategy:
        for name in "min_ranks", "exact_evaluation":
            with pytest.raises(ValueError, match=f"{name} cannot be used with (a sharded model|Fabric), "):
                strategy(**{name: 2})
        with pytest.raises(ValueError, match="cannot take find_unused_parameters, as"):
            strategy(find_unused_parameters=True)
        with pytest.raises(ValueError, match="shard_size must be at least 1, got 0"):
            strategy(shard_size=0)
