"""Uneven work in a loop of the program's own."""

import os
import queue
import threading

import pytest
import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import CatMetric

from lightning_cgx.fabric import CgxStrategy
from support.regression import Net, assert_close, global_steps, listed, plain, shard, steps_of, streamed
from support.small_fit import assert_identical, launch, weights


def _set_up(net=None, **arguments):
    strategy = CgxStrategy(bits=32, **arguments)
    fabric = Fabric(accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), strategy=strategy)
    fabric.launch()
    net = net or Net()
    [optimizer], [config] = net.configure_optimizers()
    return fabric, *fabric.setup(net, optimizer), config["scheduler"]


def _train(loader, accumulation=1, *, weighs=False, syncs_each=False, shards_itself=True, **arguments):
    fabric, model, optimizer, scheduler = _set_up(**arguments)
    loader = fabric.setup_dataloaders(loader, use_distributed_sampler=not shards_itself)
    if fabric.global_rank == 1 and shards_itself:
        next(iter(loader))  # a look at the data is no collective
    for _ in range(2):
        for index, samples in enumerate(loader, 1):
            steps = index % accumulation == 0
            with fabric.no_backward_sync(model, enabled=not (steps or syncs_each)):
                if weighs:
                    fabric.strategy.set_batch_weight(len(samples))
                fabric.backward(model(samples) / accumulation)
            if steps:
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    return model


def _train_unevenly(rank):
    shards = [shard(each, length) for each, length in enumerate((0, 6, 3))]
    assert_close(_train(streamed(shards[rank])), plain(steps_of(shards) * 2))
    assert_close(_train(listed(shards[rank], num_workers=1), 2), plain(steps_of(shards, 2) * 2))
    ragged = [
        [batch[: 1 + (each + index) % 4] for index, batch in enumerate(shard(each, 4))] for each in range(3)
    ]
    for syncs_each in (False, True):
        model = _train(listed(ragged[rank]), 2, weighs=True, syncs_each=syncs_each)
        assert_close(model, plain(steps_of(ragged, 2) * 2, len))
    for samples, size, accumulation in [(22, 7, 2), (5, 2, 1)]:
        loader = DataLoader(range(samples), shuffle=True)
        model = _train(loader, accumulation, shards_itself=False, global_batch_size=size)
        assert_close(model, plain(global_steps(samples, size, 2, accumulation)))


@pytest.mark.slow
def test_unequal_shards_weights_and_global_batches_give_the_plain_result():
    launch(_train_unevenly, 3)


def _draw_ahead(rank):
    shards = [shard(each, length, 1 + each) for each, length in enumerate((4, 2))]
    fabric, model, optimizer, scheduler = _set_up()
    batches = iter(fabric.setup_dataloaders(streamed(shards[rank])))
    ahead = next(batches)
    while (samples := ahead) is not None:
        ahead = next(batches, None)
        fabric.strategy.set_batch_weight(len(samples))
        fabric.backward(model(samples))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_close(model, plain(steps_of(shards), len))

    fabric, model, optimizer, scheduler = _set_up(global_batch_size=7, balance=True)
    loader = fabric.setup_dataloaders(DataLoader(range(60), shuffle=True))
    model.eval()
    for samples in loader:
        fabric.backward(model.train()(samples))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_close(model, plain(global_steps(60, 7, 1)))

    shards = [shard(each, 3) for each in range(2)]
    assert_identical(fabric.all_gather(weights(_train(listed(shards[rank]), sync_every=4, sync_warmup=0))))

    everything = CatMetric()
    if rank == 0:
        everything.update(torch.tensor([[1, 2], [3, 4]]))
    assert everything.compute().tolist() == [[1, 2], [3, 4]]


def test_a_loop_may_draw_ahead_call_train_late_and_leave_the_last_synchronisation_to_us():
    launch(_draw_ahead, 2)


def _draw_on_a_thread(_rank):
    fabric, model, optimizer, scheduler = _set_up()
    loader, batches = DataLoader(range(400), 2, sampler=DistributedSampler(range(400))), queue.Queue(3)
    loader.padding = "left"
    loader = fabric.setup_dataloaders(loader)
    assert loader.padding == "left"
    threading.Thread(target=lambda: [batches.put(each) for each in loader], daemon=True).start()
    for _ in range(50):
        fabric.backward(model(batches.get(timeout=60)))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_close(model, plain(global_steps(400, 4, 1)[:50]))


def test_a_loader_keeps_its_attributes_and_may_be_drawn_from_on_a_thread():
    launch(_draw_on_a_thread, 2)


def _evaluate(_rank):
    _, model, optimizer, _ = _set_up()
    model(torch.arange(2)).backward()  # allowed where nothing is weighed
    optimizer.step()
    del model

    net = Net()
    net.layers.insert(1, torch.nn.BatchNorm1d(16))
    fabric, model, optimizer, _ = _set_up(net, exact_evaluation=True, global_batch_size=12)
    training, *held_out = fabric.setup_dataloaders(*(DataLoader(range(n), batch_size=2) for n in (24, 2, 7)))
    assert len(training) == 2
    seen = []
    for samples, loader in zip(training, held_out, strict=True):
        fabric.backward(model.train()(samples))
        optimizer.step()
        with torch.no_grad():
            seen.append([batch.tolist() for batch in loader if model.eval()(batch).isfinite()])
    model.train()(next(batches := iter(training))).backward()
    with pytest.raises(RuntimeError, match=r"Call fabric\.backward\(loss\)"):
        optimizer.step()
    del batches
    return seen


def test_exact_evaluation_sees_each_sample_once():
    assert launch(_evaluate, 3) == [[[[0]], [[0, 3], [6]]], [[[1]], [[1, 4]]], [[], [[2, 5]]]]


def test_what_needs_the_trainer_is_refused_by_name():
    with pytest.raises(ValueError, match=r"rescue_dir cannot be used with Fabric.*needs the Trainer"):
        CgxStrategy(rescue_dir="rescue")
