"""The strategy's features on a GPU, each against what one process computes on the CPU.

Each runs with exact gradients, which must give that process's weights, and then through the kernels.
"""

import multiprocessing
import os
import signal
import time

import lightning.pytorch as pl
import pytest
import torch
from gpu_routes import (
    CUDA_LOOPBACK,
    EMULATED_LOOPBACK,
    accelerator_for,
    fabric_on,
    on_routes,
    rank_main,
    run_on_gpus,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from faults.jobs import await_marks
from lightning_cgx import CgxStrategy
from support.regression import global_steps

EXACT, COMPRESSED = 32, 6
INPUTS = torch.randn(96, 64, generator=torch.Generator().manual_seed(0))
SGD = {"lr": 0.1, "momentum": 0.5}

everyday = on_routes(EMULATED_LOOPBACK, CUDA_LOOPBACK)
slow_when_emulated = on_routes(pytest.param(EMULATED_LOOPBACK, marks=pytest.mark.slow), CUDA_LOOPBACK)


def network(normalizes=False):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(128) if normalizes else nn.Identity()
    return nn.Sequential(nn.Linear(64, 128), middle, nn.Tanh(), nn.Linear(128, 16))


def loss_of(net, inputs):
    return (net(inputs) - inputs[:, :16]).square().mean()


def loader(rows, batch_size):
    return DataLoader(TensorDataset(INPUTS[rows], torch.tensor(rows)), batch_size=batch_size)


def state_of(net):
    """Its weights, and batch norm's statistics."""
    return torch.cat([each.cpu().flatten() for each in net.state_dict().values() if each.is_floating_point()])


def one_process(steps, **options):
    """`steps` has the rows of each step."""
    net = network(**options)
    optimizer = torch.optim.SGD(net.parameters(), **SGD)
    for rows in steps:
        optimizer.zero_grad()
        loss_of(net, INPUTS[rows]).backward()
        optimizer.step()
    return state_of(net)


def expect(states, steps, bits, **options):
    """`states` has each rank's."""
    expected = one_process(steps, **options)
    assert all(torch.equal(each, states[0]) for each in states)
    if bits == EXACT:
        torch.testing.assert_close(states[0], expected, rtol=0, atol=1e-5)
    else:
        assert 1e-4 < (states[0] - expected).norm() / (expected - one_process([], **options)).norm() < 0.06


def at_both_widths(rank, device, train, *args):
    return {bits: train(rank, device, bits, *args) for bits in (EXACT, COMPRESSED)}


def check(route, train, steps, *args, **options):
    """`train(rank, device, bits, *args)` must end as one process does that takes those steps."""
    results = run_on_gpus(route, at_both_widths, train, *args, backend=None, deadline=170)
    for bits in (EXACT, COMPRESSED):
        expect([each[bits] for each in results], steps, bits, **options)


def batches(rows, size):
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def together(*shards):
    """The rows of each step, from each rank's batches."""
    return [
        [row for shard in shards if step < len(shard) for row in shard[step]]
        for step in range(max(map(len, shards)))
    ]


# Rank 0 has five batches of 8 in all three. Rank 1 has as many, or three, or five of 4.
EQUAL = [*range(40)], [*range(40, 80)]
SHORTER = EQUAL[0], EQUAL[1][:24]
SMALLER = EQUAL[0], EQUAL[1][:20]
EQUAL_STEPS = together(*(batches(rows, 8) for rows in EQUAL))
SMALLER_STEPS = together(batches(SMALLER[0], 8), batches(SMALLER[1], 4))


class Model(pl.LightningModule):
    def __init__(self, change=lambda model, rows, loss: loss, normalizes=False, **optimizer_options):
        super().__init__()
        self.net, self.change, self.optimizer_options = network(normalizes), change, optimizer_options

    def training_step(self, batch):
        inputs, rows = batch
        with torch.autocast(self.device.type, enabled=False):  # so that the CPU's arithmetic is the same
            loss = loss_of(self.net, inputs)
        self.log("loss", loss, sync_dist=True, on_epoch=True, batch_size=len(rows))
        return self.change(self, rows, loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), **SGD, **self.optimizer_options)


def fit(device, strategy, model, data, ckpt_path=None, **arguments):
    defaults = {"max_epochs": 1, "enable_checkpointing": False, "use_distributed_sampler": False}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator=accelerator_for(device), devices=1, strategy=strategy, **quiet, **defaults | arguments
    )
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return state_of(model.net)


def weigh(model, rows, loss):
    model.trainer.strategy.set_batch_weight(torch.ones_like(rows).sum())  # a tensor on the GPU
    return loss


def train_on_unequal_shards(rank, device, bits):
    return fit(device, CgxStrategy(bits=bits), Model(), loader(SHORTER[rank], 8), max_epochs=2)


@everyday
def test_unequal_shards(route):
    check(route, train_on_unequal_shards, 2 * together(*(batches(rows, 8) for rows in SHORTER)))


def train_with_weights(rank, device, bits):
    def weigh_or_skip(model, rows, loss):
        return None if (rank, model.global_step) == (1, 1) else weigh(model, rows, loss)

    return fit(device, CgxStrategy(bits=bits), Model(weigh_or_skip), loader(SMALLER[rank], 8 >> rank))


@slow_when_emulated
def test_weights_and_a_skipped_batch(route):
    check(route, train_with_weights, [SMALLER_STEPS[0], SMALLER_STEPS[1][:8], *SMALLER_STEPS[2:]])


def train_in_balance(rank, device, bits):
    shares = []

    def dawdle(model, rows, loss):
        shares.append(rows.tolist())
        time.sleep(0.01 * len(rows) * rank)
        return loss

    strategy = CgxStrategy(bits=bits, global_batch_size=24, balance=True)
    return fit(
        device, strategy, Model(dawdle), loader([*range(96)], 8), max_epochs=4, use_distributed_sampler=True
    ), shares


@slow_when_emulated
def test_balance(route):
    results = run_on_gpus(route, at_both_widths, train_in_balance, backend=None)
    for bits in (EXACT, COMPRESSED):
        states, shares = zip(*(each[bits] for each in results), strict=True)
        steps = together(*shares)
        assert [sorted(row for rows in epoch for row in rows) for epoch in batches(steps, 4)] == [
            [*range(96)]
        ] * 4
        expect(states, steps, bits)
        assert not route.real or len(shares[0][-1]) > len(shares[1][-1])  # the emulated GPU has no clock


def train_with_a_scaler(rank, device, bits, fused):
    def overflow(model, rows, loss):
        return loss * torch.inf if (rank, model.trainer.global_step) == (1, 2) else loss

    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    precision = pl.plugins.MixedPrecision("16-mixed", device.type, scaler)
    state = fit(
        device,
        CgxStrategy(bits=bits),
        Model(overflow, fused=fused),
        loader(EQUAL[rank], 8),
        plugins=precision,
    )
    assert scaler.get_scale() == 512
    return state


@slow_when_emulated
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_a_grad_scaler_skips_the_step_in_which_one_rank_overflows(route, fused):
    check(route, train_with_a_scaler, EQUAL_STEPS[:2] + EQUAL_STEPS[3:], fused)


def train_with_sync_batch_norm(rank, device, bits):
    model = Model(weigh, normalizes=True)
    return fit(device, CgxStrategy(bits=bits), model, loader(SMALLER[rank], 8 >> rank), sync_batchnorm=True)


@slow_when_emulated
def test_sync_batch_norm_over_unequal_batches(route):
    check(route, train_with_sync_batch_norm, SMALLER_STEPS, normalizes=True)


def train_and_resume(rank, device, bits, directory):
    saving = pl.callbacks.ModelCheckpoint(
        directory / str(bits), "{step}", every_n_train_steps=7, save_top_k=-1
    )
    data = loader(EQUAL[rank], 8)
    unbroken = fit(
        device,
        CgxStrategy(bits=bits),
        Model(),
        data,
        max_epochs=2,
        enable_checkpointing=True,
        callbacks=saving,
    )
    resumed = fit(
        device, CgxStrategy(bits=bits), Model(), data, directory / f"{bits}/step=7.ckpt", max_epochs=2
    )
    assert torch.equal(resumed, unbroken)
    return resumed


@slow_when_emulated
def test_a_fit_that_is_resumed_within_an_epoch(route, tmp_path):
    check(route, train_and_resume, 2 * EQUAL_STEPS, tmp_path)


def train_with_a_rescue(rank, device, bits, directory, loses_a_rank):
    steps = []

    def die(model, rows, loss):
        steps.append(model.global_step)
        if loses_a_rank and (rank, model.global_step) == (0, 7):
            os.kill(os.getpid(), signal.SIGKILL)
        return loss

    state = fit(
        device, CgxStrategy(bits=bits, rescue_dir=directory), Model(die), loader(EQUAL[rank], 8), max_epochs=2
    )
    assert steps[0] in (6, 7)  # the last step before the fault may not have been confirmed
    return state


def train_through_a_loss(rank, device, bits, directory):
    def die(model, rows, loss):
        if (rank, model.global_step, model.trainer.world_size) == (1, 3, 2) and not (
            directory / "lost"
        ).exists():
            (directory / "lost").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if model.trainer.world_size == 1 and model.global_step > 4:
            await_marks(directory / "ready")
            time.sleep(1)
        return loss

    class Ready(pl.Callback):
        def on_fit_start(self, *_):
            if (directory / "lost").exists():
                (directory / "ready").touch()

    strategy = CgxStrategy(bits=bits, min_ranks=1, global_batch_size=8)
    data = loader([*range(64)], 8)
    state = fit(
        device, strategy, Model(die), data, max_epochs=2, use_distributed_sampler=True, callbacks=[Ready()]
    )
    torch.save(state, directory / f"{rank}.pt")


def exit_codes_until_success(*args):
    code = exit_code_of_a_rank(*args)
    return [code, exit_code_of_a_rank(*args)] if code else [code]


@slow_when_emulated
@pytest.mark.parametrize("bits", [EXACT, COMPRESSED])
def test_min_ranks_goes_on_without_a_rank_and_takes_it_back(route, bits, tmp_path):
    codes = run_on_gpus(
        route, train_through_a_loss, bits, tmp_path, backend=None, main=exit_codes_until_success
    )
    assert codes == [[0], [-signal.SIGKILL, 0]]
    steps = [batch for [batch] in global_steps(64, 8, 2)]
    expect([torch.load(tmp_path / f"{rank}.pt") for rank in range(2)], steps, bits)


def exit_code_of_a_rank(rank, route, *args):
    """The rank runs in a child, as its death would otherwise end the test."""
    child = multiprocessing.get_context("spawn" if route.real else "fork").Process(
        target=rank_main, args=(rank, route, *args)
    )
    child.start()
    child.join(100)
    child.kill()
    return child.exitcode


@slow_when_emulated
@pytest.mark.parametrize("bits", [EXACT, COMPRESSED])
def test_a_rescue_after_rank_0_is_killed(route, bits, tmp_path):
    codes = run_on_gpus(
        route, train_with_a_rescue, bits, tmp_path, True, backend=None, main=exit_code_of_a_rank
    )
    assert codes == [-signal.SIGKILL, 1]
    expect(
        run_on_gpus(route, train_with_a_rescue, bits, tmp_path, False, backend=None), 2 * EQUAL_STEPS, bits
    )


def train_under_fabric(rank, device, bits):
    fabric, net = fabric_on(device, bits=bits), network().to(device)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), **SGD))
    own = loader(SMALLER[rank][: 40 - 28 * rank], 8 >> rank)
    for inputs, rows in fabric.setup_dataloaders(own, use_distributed_sampler=False):
        fabric.strategy.set_batch_weight(len(rows))
        optimizer.zero_grad()
        fabric.backward(loss_of(model, inputs))
        optimizer.step()
    return state_of(net)


@everyday
def test_fabric_with_weights_and_unequal_shards(route):
    check(route, train_under_fabric, [*SMALLER_STEPS[:3], *(rows[:8] for rows in SMALLER_STEPS[3:])])


def train_compiled(rank, device, bits):
    model = Model()
    model.net = torch.compile(
        model.net, **{"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "aot_eager"}
    )
    state = fit(device, CgxStrategy(bits=bits), model, loader(EQUAL[rank], 8), max_epochs=2)
    if device.type == "cuda":
        from torch._inductor import cudagraph_trees

        graphs = cudagraph_trees.get_manager(device.index, create_if_none_exists=False)
        assert graphs is not None and any(graphs.get_roots()), "no CUDA graph was recorded"
    return state


@slow_when_emulated
def test_torch_compile_with_cuda_graphs(route):
    """The emulated GPU has no graphs, and only traces the model."""
    check(route, train_compiled, 2 * EQUAL_STEPS)


def train_apart(rank, device):
    def nudge(model, rows, loss):
        if (rank, model.global_step) == (1, 2):
            model.net[3].bias.data[5:6] += 0.01
        return loss

    with pytest.raises(RuntimeError, match=r"drifted apart by step 4 .*'net\.3\.bias'"):
        fit(device, CgxStrategy(), Model(nudge), loader(EQUAL[rank], 8))


@slow_when_emulated
def test_replicas_that_drift_are_found(route):
    run_on_gpus(route, train_apart, backend=None)
