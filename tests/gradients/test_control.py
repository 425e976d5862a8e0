"""Arguments, `layers`, and what a fit tells its user."""

import logging
import logging.handlers
import time

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.loggers import Logger
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lightning_cgx import CgxStrategy, fabric
from support.small_fit import (
    WIDTH,
    WORDS,
    Layers,
    Model,
    assert_identical,
    fit,
    launch,
    own_batches,
    ratio,
    sgd,
    weights,
)
from support.workflows import tied


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"bits": 9}, ValueError, "got 9"),
        ({"bits": 4.0}, TypeError, "bits must be int or None, got 4.0"),
        ({"codec": "zip"}, ValueError, "zip"),
        ({"block_size": 100}, ValueError, "got 100"),
        ({"layer_min_size": -1}, ValueError, "got -1"),
        ({"layers": {"head.*": 16}}, ValueError, r"layers\['head.\*'\].*got 16"),
        ({"layers": ["head.*"]}, TypeError, "layers must be Mapping"),
        ({"transport": "tcp"}, ValueError, "'auto' or 'mpi', got 'tcp'"),
        (
            {"ddp_comm_hook": default_hooks.fp16_compress_hook},
            ValueError,
            "ddp_comm_hook: DDP has room for one",
        ),
        ({"ddp_comm_wrapper": default_hooks.fp16_compress_wrapper}, ValueError, "ddp_comm_wrapper"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        CgxStrategy(**arguments)


def bits_after_a_step(model=None, **arguments):
    stats = fit(CgxStrategy(**arguments), model, max_steps=1).strategy.stats()
    return {name: each["bits"] for name, each in stats["parameters"].items()}


def apply_rules(rank):
    assert bits_after_a_step(layers={"body.0.w*": 32, "body.*": 8, "*.0.bias": 1}, layer_min_size=8001) == {
        "embedding.weight": 32,
        "body.0.weight": 32,
        "body.0.bias": 8,
        "body.2.weight": 8,
        "body.2.bias": 8,
        "head.weight": 32,
    }
    assert bits_after_a_step()["head.weight"] == 6  # from the variable
    assert bits_after_a_step(bits=3)["head.weight"] == 3
    assert bits_after_a_step(tied(), layers={"head.*": 7})["embedding.weight"] == 7
    with pytest.raises(ValueError, match=r"'\*\.bais' in layers matches no parameter.* are 'body\.0\.bias'"):
        bits_after_a_step(layers={"head.*": 8, "*.bais": 8})


def test_the_first_matching_pattern_wins_and_one_that_matches_nothing_is_refused():
    launch(apply_rules, 2, env={"CGX_COMPRESSION_QUANTIZATION_BITS": "6"})


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append((step, metrics))

    def log_hyperparams(self, *_):
        pass

    def steps_with(self, key):
        return [step for step, metrics in self.rows if key in metrics]


class Straggling(Model):
    def training_step(self, batch):
        time.sleep(0.1 if self.global_rank == 1 else 0)
        self.log("loss", loss := self.loss(batch))
        return loss


def report(rank):
    logging.getLogger("lightning").addHandler(lines := logging.handlers.BufferingHandler(100))
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).addHandler(lines)
    logger = Recorder()
    trainer = fit(CgxStrategy(), Straggling(), logger=logger, log_every_n_steps=2, accumulate_grad_batches=2)
    summaries = {line.getMessage() for line in lines.buffer if "fewer bytes" in line.getMessage()}
    stats = trainer.strategy.stats()
    assert stats.keys() == {"steps", "raw_bytes", "sent_bytes", "parameters", "ranks"}
    assert stats["raw_bytes"] == 4 * 4 * weights(trainer).numel()
    if rank > 0:
        assert not summaries and not logger.steps_with("cgx/error")
        return stats
    assert summaries == {
        "cgx: each step's 161 kB of gradients travel as 23.2 kB, 7.0x fewer bytes\n"
        "  4 bits, hadamard, blocks of 256: 4 parameters\n"
        "  exact: 2 parameters"
    }
    assert logger.steps_with("cgx/error") == logger.steps_with("loss") == [1, 3]
    last = [metrics for _, metrics in logger.rows if "cgx/error" in metrics][-1]
    assert last["cgx/compression_ratio"] == pytest.approx(6.95, abs=0.05)
    assert 0.005 < last["cgx/error"] < 0.03
    return stats


def test_a_fit_announces_logs_and_counts_what_it_sends():
    first, second = launch(report, 2)
    assert first == second


def two_models(rank, layers):
    runner = Fabric(accelerator="cpu", devices=2, strategy=fabric.CgxStrategy(layers=layers))
    runner.launch()
    first = Layers()
    second = torch.nn.Sequential()
    second.add_module("head", torch.nn.Linear(WORDS, WIDTH))
    second.add_module("judge", torch.nn.Linear(WIDTH, WORDS))
    start = weights(first), weights(second)
    first, first_optimizer = runner.setup(first, sgd(first.parameters()))
    second, second_optimizer = runner.setup(second, sgd(second.parameters()))
    for number, (words, targets) in enumerate(own_batches(rank)):
        accumulating = number % 2 == 0
        with runner.no_backward_sync(first, accumulating), runner.no_backward_sync(second, accumulating):
            runner.backward(
                torch.nn.functional.cross_entropy(second(first(words)).flatten(0, 1), targets.flatten())
            )
        for optimizer in () if accumulating else (first_optimizer, second_optimizer):
            optimizer.step()
            optimizer.zero_grad()
    assert not torch.equal(weights(first), start[0]) and not torch.equal(weights(second), start[1])
    return torch.cat([weights(first), weights(second)]), runner.strategy.stats()


def fabric_with_two_models(rank):
    trained, stats = two_models(rank, {"1:head.weight": 3, "head.weight": 8, "judge.weight": 2})
    bits = {name: each["bits"] for name, each in stats["parameters"].items()}
    assert (bits["head.weight"], bits["1:head.weight"], bits["1:judge.weight"]) == (8, 3, 2)
    assert stats["steps"] == 2 and ratio(stats) > 4
    with pytest.raises(ValueError, match=r"'jugde\.\*' in layers matches no parameter.*judge"):
        two_models(rank, {"jugde.*": 2})
    return trained


@pytest.mark.smoke
def test_fabric_compresses_each_of_its_models():
    assert_identical(launch(fabric_with_two_models, 2))
