"""A sharded fit ends in a model that people can use, by the recipes of docs/sharding.md."""

import os
import sys

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric import Fabric

from frameworks.recipes import PACKAGES
from lightning_cgx import CgxShardedStrategy, CgxStrategy, fabric
from sharded.blocks import TEXT, Net, distance, fit, needs_custom_collectives, plain, whole
from sharded.documented import Model, follow
from support.requirements import require
from support.small_fit import launch

pytestmark = needs_custom_collectives


def exact_fit(model, **options):
    return fit(CgxShardedStrategy(bits=32), model, ranks=2, **options)


def take_the_weights(rank, folder):
    os.chdir(folder)
    offloaded, checkpointed = (
        follow("Offloading")["Offloaded"],
        follow("Activation checkpointing")["Checkpointed"],
    )
    for make in offloaded, checkpointed:
        trainer = exact_fit(model := make())
        assert all(hasattr(block, "unshard") for block in model.net.blocks)
        assert len(follow("The whole weights", trainer=trainer)["weights"]) == (
            0 if rank else len(Net().state_dict())
        )
        trainer.save_checkpoint("last.ckpt")
        model.net.save_pretrained = lambda path, state_dict: torch.save(state_dict, path)
        follow("`save_pretrained`", trainer=trainer, model=model)
        if rank == 0:
            Net().load_state_dict(torch.load("finetuned"))
            (loaded := Model()).load_state_dict(torch.load("weights.pt"))
            assert distance(whole(loaded), plain()) < 1e-4
            assert torch.equal(whole(follow("`load_from_checkpoint`")["model"]), whole(loaded))
            assert torch.equal(whole(make.load_from_checkpoint("whole.ckpt")), whole(loaded))

    trainer = fit(CgxStrategy(find_unused_parameters=True), model := Model(), ranks=2, max_steps=1)
    torch.testing.assert_close(trainer.strategy.full_state_dict(), {} if rank else model.state_dict())
    for strategy in fabric.CgxStrategy(), fabric.CgxShardedStrategy():
        (runner := Fabric(accelerator="cpu", strategy=strategy)).launch()
        model = runner.setup_module(torch.compile(Net(), backend="eager"))
        torch.testing.assert_close(strategy.full_state_dict(), {} if rank else Net().state_dict())


def test_the_whole_weights_load_after_offloading_and_activation_checkpointing(tmp_path):
    launch(take_the_weights, 2, tmp_path)


def average(_rank, folder):
    make = follow("An average of the weights")["Averaged"]
    optimizer = (expected := make()).configure_optimizers()
    for words in TEXT.split(8):
        optimizer.zero_grad()
        expected.net(words).backward()
        expected.optimizer_step(0, 0, optimizer)

    saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=4)
    for options in (
        {"callbacks": saver, "enable_checkpointing": True},
        {"ckpt_path": folder / "epoch=0-step=4.ckpt"},
    ):
        trainer = exact_fit(model := make(), val_check_interval=2, **options)
        torch.testing.assert_close(whole(model), whole(expected), rtol=0, atol=1e-5)
        assert trainer.callback_metrics["held_out"] == pytest.approx(expected.average(TEXT[:8]).item())


def test_an_average_of_the_weights_is_validated_and_resumes(tmp_path):
    launch(average, 2, tmp_path)


def save_pretrained(rank, folder):
    os.chdir(folder)
    sys.path.insert(0, str(PACKAGES))
    from transformers import AutoModelForCausalLM, GPT2Config

    class FineTuning(pl.LightningModule):
        def __init__(self):
            super().__init__()
            config = GPT2Config(vocab_size=101, n_positions=8, n_embd=32, n_layer=2, n_head=2)
            self.net = AutoModelForCausalLM.from_config(config)

        def training_step(self, words):
            return self.net(words, labels=words).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = fit(CgxShardedStrategy(), model := FineTuning(), ranks=2)
    trained = whole(model)
    follow("`save_pretrained`", trainer=trainer, model=model)
    assert rank > 0 or torch.equal(whole(AutoModelForCausalLM.from_pretrained("finetuned")), trained)
    trainer.strategy.barrier()


@pytest.mark.slow
def test_a_hugging_face_model_is_saved_whole(tmp_path):
    require(PACKAGES.exists(), f"the frameworks in {PACKAGES}, where `make test SLOW=1` puts them")
    launch(save_pretrained, 2, tmp_path, env={"HF_HUB_OFFLINE": "1"})
