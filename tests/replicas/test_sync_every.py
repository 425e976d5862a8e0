"""sync_every: hosts train apart, against the same arithmetic in one process."""

import copy
import os
import signal

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_cgx import CgxStrategy, fabric
from support import small_fit
from support.hosts import run_on_hosts
from support.regression import Model, Net, assert_close, listed, shard, streamed
from support.small_fit import QUIET, assert_identical, launch, ratio, weights

HOSTS = [[0, 1], [2]]
STEPS = 22
EXACT = {"bits": 32, "sync_every": 4, "sync_warmup": 3}


class Plain(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def diloco(every=4, warmup=3, rate=0.6, decay=0.7, averages=()):
    nets = [Plain() for _ in HOSTS]
    anchor = momentum = 0

    def mean():
        return sum(len(ranks) * weights(net).float() for ranks, net in zip(HOSTS, nets, strict=True)) / 3

    def assign(vector):
        for net in nets:
            nn.utils.vector_to_parameters(vector.clone(), net.parameters())

    for step in range(1, STEPS + 1):
        for ranks, net in zip(HOSTS, nets, strict=True):
            optimizer = net.configure_optimizers()
            optimizer.zero_grad()
            batches = [shard(rank, STEPS)[step - 1] for rank in (ranks if step > warmup else range(3))]
            net(torch.tensor(batches).flatten()).backward()
            optimizer.step()
        if step == warmup:
            anchor = mean()
        elif step > warmup and (step - warmup) % every == 0:
            change = mean() - anchor
            momentum = decay * momentum + change
            assign(anchor := anchor + rate * (change + decay * momentum))
            momentum = momentum.bfloat16().float()
        if step in averages:
            assign(mean())
    return mean().double()


class Watched(Plain, Model):
    """Notes its weights in each validation, and the calls that the default group has had by each step."""

    def __init__(self):
        super().__init__()
        self.validated, self.calls = [], []
        self.register_buffer("own", torch.zeros(1))

    def training_step(self, samples):
        self.own += self.global_rank + 1
        backend = dist.is_initialized() and dist.group.WORLD._get_backend(self.device)
        self.calls.append(backend and backend._get_sequence_number_for_group())
        self.log("sample", samples.float().mean(), sync_dist=True, on_epoch=True, batch_size=1)
        return self(samples)

    def validation_step(self, _samples):
        self.validated.append(torch.cat([weights(self), self.own]))


def fit(model, loader, *, strategy=EXACT, ckpt_path=None, **options):
    options = {
        **QUIET,
        "max_epochs": 1,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
        **options,
    }
    trainer = pl.Trainer(strategy=CgxStrategy(**strategy), **options)
    trainer.fit(model, loader, listed([[0]]), ckpt_path=ckpt_path)
    return trainer


def train_with_the_trainer(rank, directory):
    model, batches = Watched(), shard(rank, STEPS)
    saver = pl.callbacks.ModelCheckpoint(directory, "{step}", every_n_train_steps=13, save_top_k=-1)
    trainer = fit(model, listed(batches), val_check_interval=9, callbacks=[saver], enable_checkpointing=True)
    assert_close(model, diloco(averages=(9, 13, 18)))
    assert (
        trainer.callback_metrics["sample_epoch"]
        == torch.tensor([shard(r, STEPS) for r in range(3)]).float().mean()
    )
    assert model.calls[3] == model.calls[6] < model.calls[7] and model.calls[19] == model.calls[21]

    on_cpu = {**EXACT, "outer_on_cpu": True}
    fit(
        again := Watched(),
        listed(batches),
        strategy=on_cpu,
        val_check_interval=9,
        ckpt_path=saver.best_model_path,
    )
    assert_close(again, weights(model))
    fit(again := Watched(), streamed(batches), strategy={**EXACT, "static_graph": True}, limit_val_batches=0)
    assert_close(again, diloco())
    return torch.stack([*model.validated, torch.cat([weights(model), model.own])])


def resume_under_stock_lightning(_rank, path):
    trainer = pl.Trainer(max_epochs=1, **QUIET)
    trainer.fit(Watched(), listed(shard(0, STEPS)), listed([[0]]), ckpt_path=path)
    return trainer.global_step


def test_uneven_hosts_get_the_plain_result_and_one_model_is_validated_and_saved(tmp_path):
    assert_identical(run_on_hosts(train_with_the_trainer, [2, 1], tmp_path, backend=None))
    entry = torch.load(tmp_path / "step=13.ckpt", weights_only=True)["lightning_cgx"]
    [outer] = entry.pop("outer")
    assert (entry["version"], entry["step"]) == (3, 13) and outer.keys() == {"steps", "anchors", "momenta"}
    assert outer["anchors"].keys() == outer["momenta"].keys() == dict(Net().named_parameters()).keys()
    repeated = pl.__version__.startswith("2.4.")  # the batch at whose end it was saved
    assert launch(resume_under_stock_lightning, 1, tmp_path / "step=13.ckpt") == [STEPS + repeated]


def train_with_fabric(rank, directory):
    def train(batches, path=None):
        runner = Fabric(accelerator="cpu", strategy=fabric.CgxStrategy(**EXACT))
        runner.launch()
        model, optimizer = runner.setup(net := Plain(), net.configure_optimizers())
        if path:
            runner.load(path, {"model": model})
        loaders = runner.setup_dataloaders(listed(batches), listed([[0]]), use_distributed_sampler=False)
        for step, samples in enumerate(loaders[0], 1):
            optimizer.zero_grad()
            runner.strategy.set_batch_weight(len(samples))
            runner.backward(model(samples))
            optimizer.step()
            if step == 9 and not path:
                with torch.no_grad():
                    list(map(model, loaders[1]))
            if step == 13 and not path:
                runner.save(directory / "13.ckpt", {"model": model})
        runner.strategy.synchronize()
        assert_close(net, diloco(averages=(9, 13)))
        return weights(net)

    return torch.stack([train(shard(rank, STEPS)), train(shard(rank, STEPS)[13:], directory / "13.ckpt")])


def test_fabric_gets_the_same(tmp_path):
    assert_identical(run_on_hosts(train_with_fabric, [2, 1], tmp_path, backend=None))


class Thawing(small_fit.Model):
    def __init__(self):
        super().__init__(small_fit.adam)
        self.head.requires_grad_(False)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def on_train_batch_start(self, *_):
        self.head.requires_grad_(self.global_step >= 21)


def spread_the_round(_rank):
    apart = {"sync_every": 16, "sync_warmup": 0}
    losses = []
    for model, arguments in [(small_fit.Model(small_fit.adam), each) for each in ({}, apart)] + [
        (Thawing(), apart)
    ]:
        trainer = small_fit.fit(CgxStrategy(**arguments), model, max_epochs=24)
        losses.append(model.loss(small_fit.loader().dataset.tensors).item())
        assert not arguments or ratio(trainer.strategy.stats()) > 70
    assert losses[1] < 1.3 * losses[0] + 0.05 and losses[2] < 1, losses
    return weights(model)


def test_a_long_round_is_spread_and_compressed_and_learns_also_with_unfreezing():
    assert_identical(launch(spread_the_round, 2))


def stop_and_run_out(rank):
    class Stopping(Watched):
        def on_train_batch_end(self, *_):
            if rank == 2 and self.global_step == 5:
                wish(self.trainer)

    def wish(trainer):
        trainer.should_stop = True

    steps = fit(model := Stopping(), listed(shard(rank, STEPS)), limit_val_batches=0).global_step
    results = [copy.deepcopy(weights(model))]
    fit(model := Watched(), listed(shard(rank, (9, 2, 0)[rank])), max_epochs=2)
    results.append(weights(model))

    def wish(_trainer):  # noqa: F811
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SIGTERMException):
        fit(model := Stopping(), listed(shard(rank, STEPS)))
    assert steps == model.global_step == 11
    return torch.stack(results)


@pytest.mark.smoke
def test_wishes_wait_for_the_next_contact_and_shards_may_be_unequal():
    assert_identical(run_on_hosts(stop_and_run_out, [2, 1], backend=None))


class Walker(pl.LightningModule):
    """Each batch is a distance to walk and its weight."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.walked = nn.Parameter(torch.zeros((), dtype=dtype))

    def forward(self, distance):
        return -distance * self.walked

    def training_step(self, batch):
        self.trainer.strategy.set_batch_weight(batch[1])
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


AVERAGING = {"bits": 32, "sync_every": 4, "sync_warmup": 0, "outer_lr": 1, "outer_momentum": 0}


def walk(batches, model=None, **strategy):
    options = {**QUIET, "max_epochs": 1, "use_distributed_sampler": False}
    trainer = pl.Trainer(strategy=CgxStrategy(**AVERAGING | strategy), **options)
    trainer.fit(model := model or Walker(), torch.utils.data.DataLoader(batches, batch_size=None))
    return model.walked.item()


def walk_unevenly(rank):
    def batches(*runs):
        return runs[rank]

    assert walk(batches([(1, 1)] * 42, [(1, 1)] * 4)) == 42
    assert walk(batches([(1, 1)] * 4, [(6, 1)])) == pytest.approx((4 * 4 + 6) / 5)
    for every in 4, 16:
        unequal = walk(batches([(1, 3)] * 32, [(5, 1)] * 32), sync_every=every)
        assert unequal == pytest.approx(walk(batches(*[[(2, 1)] * 32] * 2), sync_every=every))
    tokens = batches([(1, 3e6)] * 8, [(5, 1e6)] * 8)
    assert walk(tokens, Walker(torch.float16)) == pytest.approx(16, rel=0.01)

    runner = Fabric(accelerator="cpu", strategy=fabric.CgxStrategy(**AVERAGING))
    runner.launch()
    model, optimizer = runner.setup(walker := Walker(), walker.configure_optimizers())
    for weight in 1, 1, 0, 0:
        optimizer.zero_grad()
        runner.strategy.set_batch_weight(weight)
        runner.backward(model(1 + 2 * rank))
        optimizer.step()
        if weight:
            runner.strategy.synchronize()
    assert walker.walked == 4  # the round's end, at which nobody has worked, loses nothing


@pytest.mark.smoke
def test_a_host_counts_by_its_work():
    launch(walk_unevenly, 2)


def walk_with_the_defaults(_rank, long_rate):
    for every, rate, momentum in (4, 0.5, 0.8), (23, 0.5, 0.8), (24, long_rate, 0.7):
        batches = [(1, 1)] * 2 * every
        given = walk(batches, sync_every=every, outer_lr=rate, outer_momentum=momentum)
        assert walk(batches, sync_every=every, outer_lr=None, outer_momentum=None) == given


@pytest.mark.parametrize(("hosts", "long_rate"), [(3, 0.7), (4, 0.8)])
def test_the_outer_defaults_follow_the_number_of_hosts_and_the_round(hosts, long_rate):
    launch(walk_with_the_defaults, hosts, long_rate)


def load_after_the_set_up(rank):
    class Loading(Walker):
        def on_train_start(self):
            self.load_state_dict({"walked": torch.tensor(100.0)})

    assert walk([(1 + 2 * rank, 1)] * 4, Loading(), outer_lr=0.5) == 100 + 0.5 * 8


def test_the_anchor_follows_weights_that_are_loaded_after_the_set_up():
    launch(load_after_the_set_up, 2)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **kwargs or {})


def count_launches(_rank):
    def of_a_round(layers):
        runner = Fabric(accelerator="cpu", strategy=fabric.CgxStrategy(**AVERAGING, outer_on_cpu=True))
        runner.launch()
        net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        model, optimizer = runner.setup(net, torch.optim.SGD(net.parameters(), foreach=True))
        for _ in range(4):
            runner.backward(model(torch.ones(4)).sum())
            with Launches() as last_step:
                optimizer.step()
        with Launches() as average:
            runner.strategy.synchronize()
        return last_step.count, average.count

    return of_a_round(2), of_a_round(20)


def test_the_outer_step_takes_as_many_launches_for_many_parameters_as_for_few():
    for few, many in launch(count_launches, 2):
        assert few == many and min(few) > 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": "auto"}, 'cannot be used with bits="auto"'),
        ({"balance": True, "global_batch_size": 8}, "cannot be used with balance"),
        ({"process_group": object()}, "cannot be used with process_group"),
        ({"sync_every": 0}, "at least 1, got 0"),
        ({"sync_every": 2.5}, "must be int, got 2.5"),
        ({"sync_warmup": -1}, "at least 0, got -1"),
        ({"outer_lr": 0}, "above 0, got 0"),
        ({"outer_momentum": "0.9"}, "got '0.9'"),
    ],
)
def test_what_it_cannot_take_is_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CgxStrategy(**{"sync_every": 8, **arguments})


def refuse_what_needs_all_ranks(rank):
    model = Watched()
    model.configure_optimizers = lambda: ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)
    with pytest.raises(ValueError, match="cannot be used with ZeroRedundancyOptimizer"):
        fit(model, listed(shard(rank, 2)))
    (model := Watched()).layers.append(nn.SyncBatchNorm(1))
    with pytest.raises(ValueError, match="cannot be used with SyncBatchNorm"):
        fit(model, listed(shard(rank, 2)))


def test_a_model_that_needs_all_ranks_in_every_step_is_refused():
    launch(refuse_what_needs_all_ranks, 2)
