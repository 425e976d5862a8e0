"""Without `bits`, each parameter gets those that its optimizer needs."""

import logging.handlers
import warnings

import pytest
import torch
from lightning.fabric import Fabric
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import lightning_cgx
from lightning_cgx import CgxShardedStrategy, CgxStrategy, fabric
from sharded.blocks import needs_custom_collectives
from support.ranks import run_ranks
from support.small_fit import Layers, Model, adam, assert_identical, fit, launch, own_batches, ratio, weights

MATRICES = ("embedding.weight", "body.0.weight", "body.2.weight", "head.weight")


class Renamed(torch.optim.AdamW):
    pass


class Novel(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class ToyShampoo(torch.optim.AdamW):
    """Known by its name, as torch 2.7 has no optimizer of that kind."""

    def step(self, closure=None):
        return super().step(closure)


class TwoOptimizers(Model):
    def __init__(self, kind):
        super().__init__()
        self.automatic_optimization, self.kind = False, kind

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        hidden = [self.body[0].weight, self.body[2].weight]
        return self.kind(hidden), adam([each for each in self.parameters() if each not in set(hidden)])


def bits_of(source):
    return [source.stats()["parameters"][name]["bits"] for name in MATRICES]


def listen():
    logging.getLogger("lightning_cgx").addHandler(handler := logging.handlers.BufferingHandler(100))
    return lambda: "\n".join(record.getMessage() for record in handler.buffer)


def fit_with_muon(rank, directory):
    heard = listen()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "cgx: compression")
        whole = fit(strategy := CgxStrategy(), TwoOptimizers(torch.optim.Muon))
    assert bits_of(strategy) == [4, 6, 6, 4] and ratio(strategy.stats()) > 4.5
    line = "6 bits, hadamard, blocks of 256: 2 parameters, as Muon works on whole matrices"
    assert heard().count(line) == (rank == 0)

    fit(CgxStrategy(), TwoOptimizers(torch.optim.Muon), max_epochs=1).save_checkpoint(directory / "1.ckpt")
    resumed = fit(CgxStrategy(), TwoOptimizers(torch.optim.Muon), ckpt_path=directory / "1.ckpt")
    assert_identical([weights(whole), weights(resumed)])
    return weights(whole)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muons_parameters_get_more_bits_from_the_first_step_and_resume_exactly(tmp_path):
    assert_identical(launch(fit_with_muon, 2, tmp_path))


def fit_with_each(rank):
    def zero(kind):
        return lambda parameters: ZeroRedundancyOptimizer(parameters, kind, lr=0.01)

    heard = listen()
    for optimizer, bits in (Renamed, 4), (Novel, 6), (zero(Renamed), 4), (zero(ToyShampoo), 6):
        fit(strategy := CgxStrategy(), Model(optimizer), max_steps=2)
        assert bits_of(strategy) == [bits] * 4, optimizer
    assert ("as Novel has not been measured" in heard()) == (rank == 0)

    thawing = Model(lambda _: Novel(thawing.parameters()))
    thawing.head.requires_grad_(False)
    thawing.on_train_batch_start = lambda *_: thawing.head.requires_grad_(thawing.global_step >= 3) and None
    fit(strategy := CgxStrategy(), thawing, max_steps=4)
    assert bits_of(strategy) == [6] * 4

    fit(strategy := CgxStrategy(sync_every=2, sync_warmup=2), Model(ToyShampoo), max_steps=4)
    assert bits_of(strategy) == [4] * 4  # the changes go to the outer optimizer


@pytest.mark.smoke
def test_an_optimizer_is_known_by_the_class_that_defines_its_step():
    launch(fit_with_each, 2)


def fit_with_too_few_bits(_rank):
    with pytest.warns(match="hurt training.* for 'body.0.weight'.*ToyShampoo works on whole.*Pass no bits"):
        fit(strategy := CgxStrategy(bits=4), TwoOptimizers(ToyShampoo), max_epochs=1)
    assert bits_of(strategy) == [4] * 4
    errors = [strategy.stats()["parameters"][name]["error"] for name in MATRICES]
    assert min(errors[1:3]) > 0.2 and max(errors[0], errors[3]) < 0.05, errors


def test_given_bits_stand_but_the_error_and_a_warning_show_the_harm():
    launch(fit_with_too_few_bits, 2)


def train_with_fabric(rank):
    runner = Fabric(accelerator="cpu", strategy=fabric.CgxStrategy())
    runner.launch()
    model, batch = runner.setup_module(module := Layers()), own_batches(rank)[0]

    def bits_of_a_step():
        runner.backward(model(batch[0]).square().mean())
        return bits_of(runner.strategy)

    first = runner.setup_optimizers(adam(module.parameters()))
    assert [bits_of_a_step() for _ in range(3)] == [[4] * 4] * 3
    first.step()
    second = runner.setup_optimizers(Novel(module.head.parameters()))
    assert bits_of_a_step() == [4, 4, 4, 6]
    second.step()
    second.add_param_group({"params": module.embedding.parameters()})
    assert bits_of_a_step() == [6, 4, 4, 6]


def test_fabric_may_set_an_optimizer_up_at_any_time():
    launch(train_with_fabric, 2)


def train_with_the_hook(rank):
    model = DistributedDataParallel(module := Layers())
    compression = lightning_cgx.register_hook(model)
    optimizer = Novel((module.head if rank else module.embedding).parameters())
    bits = []
    for batch in own_batches(rank)[:2]:
        model(batch[0]).square().mean().backward()
        optimizer.step()
        bits.append(bits_of(compression))
    return bits


def test_the_hook_follows_from_the_second_step_also_if_each_rank_updates_its_own_part():
    assert run_ranks(train_with_the_hook, 2) == [[[4, 4, 4, 4], [6, 4, 4, 6]]] * 2


def fit_sharded(_rank):
    fit(strategy := CgxShardedStrategy(shard_size=1), Model(Novel), max_steps=1)
    return bits_of(strategy)


@needs_custom_collectives
def test_a_sharded_model_follows_from_the_first_step():
    assert launch(fit_sharded, 2) == [[6] * 4] * 2
