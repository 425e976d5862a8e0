"""bits="auto", on a link whose rate the ranks change."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric import Fabric

from lightning_cgx import CgxStrategy, fabric
from support.small_fit import QUIET, Layers, assert_identical, launch, own_batches, weights
from support.timing import Delayed, listen, on_a_slow_link

SLOW, FAST = "5mbit", "10gbit"


class Throttled(Delayed):
    """Its compute hides the noise of a loaded machine, but not a slow link."""

    def __init__(self, rates):
        super().__init__(compute=0.08, width=600)
        self.rates, self.bits = rates, []

    val_dataloader = validation_step = None

    def on_train_batch_start(self, *_):
        if rate := self.rates.get(self.global_step):
            limit = ["tbf", "rate", rate, "burst", "16k" if rate == SLOW else "1m", "latency", "20ms"]
            subprocess.run(["tc", "qdisc", "replace", "dev", "eth0", "root", *limit], check=True)

    def on_train_batch_end(self, *_):
        self.bits.append(self.trainer.strategy.stats()["parameters"]["layer.weight"]["bits"])


def follow_the_link(directory):
    def fit(rates, steps, **options):
        trainer = pl.Trainer(strategy=CgxStrategy(bits="auto"), max_steps=steps, **QUIET)
        trainer.fit(model := Throttled(rates), **options)
        return trainer, model

    heard = listen()
    trainer, first = fit({0: SLOW}, 30)
    trainer.save_checkpoint(directory / "slow.ckpt")
    _, second = fit({34: FAST}, 80, ckpt_path=directory / "slow.ckpt")
    result = first.bits, second.bits, weights(second).sum().item(), heard()
    (directory / os.environ["RANK"]).write_text(json.dumps(result))


@pytest.mark.slow
def test_it_chooses_within_30_steps_resumes_from_that_and_follows_the_link(tmp_path):
    on_a_slow_link("none", "1,1", __file__, tmp_path)
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first[:3] == second[:3]
    slow, resumed, _, output = first
    # Whether 2 bits gain clearly over 3 depends on the machine's load. bit_chooser_test.cpp pins that.
    chosen = slow[-1]
    assert chosen in (2, 3) and slow[-3:] == resumed[:3] == [chosen] * 3 and 32 not in slow, (slow, resumed)
    assert 32 in resumed and len(set(resumed[-3:])) == 1 and resumed[-1] > chosen, resumed
    for words in f"chose {chosen} bits", f"pass bits={chosen}", f"checkpoint's {chosen} bits":
        assert words in output
    assert "% of held-out loss" in output
    entry = torch.load(tmp_path / "slow.ckpt", weights_only=True)["lightning_cgx"]
    assert entry.items() >= {"version": 3, "step": 30, "bits": chosen}.items() and entry["link_seconds"] > 0


def train_with_fabric(rank, directory):
    def train(steps, path=None):
        strategy = fabric.CgxStrategy(bits=" Auto", layers={"head.*": 6})
        runner = Fabric(accelerator="cpu", strategy=strategy)
        runner.launch()
        module, bits = Layers(), []
        model, optimizer = runner.setup(module, module.configure_optimizers())
        if path:
            runner.load(path, {"model": model})
        for batch in (own_batches(rank) * 8)[:steps]:
            optimizer.zero_grad()
            runner.backward(model(batch[0]).square().mean())
            optimizer.step()
            parameters = strategy.stats()["parameters"]
            bits.append(parameters["body.0.weight"]["bits"])
            assert (parameters["head.weight"]["bits"], parameters["body.0.bias"]["bits"]) == (6, 32)
        runner.save(directory / "new.ckpt", {"model": model})
        return bits, weights(module)

    assert train(3, directory / "version-2.ckpt")[0] == [3] * 3
    return train(30)


def test_ranks_switch_together_rules_stand_and_version_2_of_the_entry_is_read(tmp_path):
    entry = {"version": 2, "step": 500, "bits": 3, "link_seconds": 0.25}
    torch.save({"model": Layers().state_dict(), "lightning_cgx": entry}, tmp_path / "version-2.ckpt")
    (bits, first), (others, second) = launch(train_with_fabric, 2, tmp_path)
    assert bits == others and {4, 8, 32} <= set(bits)
    assert_identical([first, second])
    assert torch.load(tmp_path / "new.ckpt")["lightning_cgx"]["bits"] == bits[-1]


if __name__ == "__main__":
    follow_the_link(Path(sys.argv[1]))
