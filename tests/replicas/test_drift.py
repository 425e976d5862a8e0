"""Replicas that would drift apart either do not, or stop the run with the cause."""

import os
import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_cgx import CgxStrategy, fabric, register_hook
from support.ranks import run_ranks
from support.small_fit import (
    QUIET,
    Layers,
    Model,
    adam,
    assert_identical,
    fit,
    launch,
    loader,
    own_batches,
    sgd,
    weights,
)


class Thawing(Model):
    """Its body is frozen until step 3. `where` names the hook that thaws it, or None to drop its gradient."""

    def __init__(self, where):
        super().__init__()
        self.where = where
        self.body.requires_grad_(where is None)

    def thaw(self, hook):
        if hook == self.where and self.global_step == 3:
            self.body.requires_grad_(True)

    def on_train_batch_start(self, *_):
        self.thaw("on_train_batch_start")

    def training_step(self, batch):
        self.thaw("training_step")
        return self.loss(batch)

    def on_before_optimizer_step(self, _):
        if self.global_step < 3:
            self.body.zero_grad()

    def configure_optimizers(self):
        return sgd(self.parameters())


def unfreeze_in_a_fit(rank):
    results = []
    for accumulate in 1, 2:
        options = {"accumulate_grad_batches": accumulate, "max_epochs": 3}
        exact = weights(fit(CgxStrategy(bits=32), Thawing(None), **options))
        for where, arguments in (
            ("on_train_batch_start", {"gradient_as_bucket_view": True}),
            ("training_step", {}),
            ("training_step", {"find_unused_parameters": True}),
            *[("on_train_batch_start", {"static_graph": True})] * (accumulate == 1),
        ):
            trainer = fit(CgxStrategy(bits=32, **arguments), Thawing(where), **options)
            torch.testing.assert_close(weights(trainer), exact, rtol=0, atol=1e-6, msg=f"{where} {arguments}")
    trainer = fit(CgxStrategy(), Thawing("on_train_batch_start"))
    stats = trainer.strategy.stats()
    assert stats["steps"] == 8 and stats["parameters"]["body.0.weight"]["bits"] == 4
    assert stats["parameters"].keys() == dict(Layers().named_parameters()).keys()
    results.append(weights(trainer))

    for set_up in set_up_in_fabric, set_up_plainly:
        layers = Layers()
        layers.body.requires_grad_(False)
        model, optimizer, stats = set_up(layers)
        for step, batch in enumerate(own_batches(rank)):
            layers.body.requires_grad_(step >= 2)
            take_step(model, optimizer, batch)
        assert stats()["parameters"]["body.2.weight"]["bits"] == 4
        assert not torch.equal(layers.body[0].weight, Layers().body[0].weight)
        results.append(weights(layers))
    return torch.stack(results)


def set_up_in_fabric(layers):
    runner = Fabric(accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), strategy=fabric.CgxStrategy())
    runner.launch()
    layers.runner = [runner]
    return *runner.setup(layers, sgd(layers.parameters())), runner.strategy.stats


def set_up_plainly(layers):
    model = DistributedDataParallel(layers)
    return model, sgd(layers.parameters()), register_hook(model).stats


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch[0]).square().mean().backward()
    optimizer.step()


def test_unfrozen_layers_are_reduced_and_compressed():
    assert_identical(launch(unfreeze_in_a_fit, 2))


class PlainBackward(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.loss(batch).backward()
        self.optimizers().step()


class LateLayer(Model):
    def on_train_start(self):
        self.late = nn.Linear(200, 200)
        self.optimizers().add_param_group({"params": self.late.parameters()})

    def forward(self, words):
        return self.late(super().forward(words))


def at_step(step, action, ranks=(1,)):
    def act(trainer, module, *_):
        if trainer.global_step == step and trainer.global_rank in ranks:
            with torch.no_grad():
                action(module)

    return LambdaCallback(on_train_batch_end=act)


def nudge(module):
    module.body[2].weight.add_(1e-4)


def halve_the_rate(module):
    module.optimizers().param_groups[0]["lr"] /= 2


def drift_in_every_way(rank, folder):
    saver = ModelCheckpoint(folder, every_n_train_steps=3, save_top_k=-1)
    cases = [
        (PlainBackward(), [], r"by step 1 .*'embedding.weight'.*no gradients were averaged.*manual_backward"),
        (LateLayer(), [], r"'late.weight'.*added to the model"),
        (Model(), [at_step(2, halve_the_rate)], r"by step 4 .*learning rate is 0.025 on rank 1 .* 0.05 on"),
        (
            Model(),
            [at_step(3, nudge, [0])],
            r"'body.2.weight' on rank 0 \S+ differs from that on rank 1 .*rank 2",
        ),
        (Model(), [at_step(11, nudge)], r"by step 12 "),  # only the fit's end can find it
        (Model(), [at_step(5, nudge), saver], r"by step 5 "),
        (Model(), [at_step(2, lambda module: module.head.weight[0, 0].fill_(torch.nan))], "'head.weight'"),
    ]
    for model, callbacks, message in cases:
        with pytest.raises(RuntimeError, match=f"replicas have drifted apart.*{message}"):
            fit(
                CgxStrategy(),
                model,
                callbacks=callbacks,
                enable_checkpointing=saver in callbacks,
                max_epochs=3,
            )
    assert os.listdir(folder) == ["epoch=0-step=3.ckpt"]

    for set_up in set_up_in_fabric, set_up_plainly:
        model, optimizer, _ = set_up(Layers())
        optimizer.param_groups[0]["lr"] *= 1 + rank % 2
        with pytest.raises(RuntimeError, match=r"drifted apart by step 1 .* on rank 1 "):
            for batch in own_batches(rank):
                take_step(model, optimizer, batch)

    model, optimizer, _ = set_up_in_fabric(layers := Layers())
    with pytest.raises(RuntimeError, match=r"call the model that setup\(\) returned"):
        for batch in own_batches(rank):
            take_step(layers, optimizer, batch)

    model, _, _ = set_up_in_fabric(layers := Layers())
    layers.head.weight.data += rank
    with pytest.raises(RuntimeError, match=r"'head.weight'"):
        layers.runner[0].save(folder / "fabric.ckpt", {"model": model})
    assert not (folder / "fabric.ckpt").exists()


def test_drift_stops_every_rank_with_the_parameter_the_ranks_and_the_cause(tmp_path):
    launch(drift_in_every_way, 3, tmp_path)


def differ_harmlessly(rank):
    def round_otherwise(_trainer, module, *_):
        for parameter in module.parameters():
            parameter.data += 3e-8 * rank + 3e-8 * rank * torch.randn_like(parameter)

    fit(
        CgxStrategy(),
        Model(adam),
        callbacks=LambdaCallback(on_train_batch_end=round_otherwise),
        max_epochs=20,
    )

    model = Model()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["head.weight"])
    fit(CgxStrategy(), model)

    everywhere = at_step(2, lambda module: module.head.weight.fill_(torch.inf), [0, 1])
    fit(CgxStrategy(), callbacks=everywhere)

    # Sharpness-aware minimisation: each rank moves its weights its own way for one backward pass.
    model, optimizer, _ = set_up_plainly(Layers())
    for words, _ in own_batches(rank):
        with model.no_sync():
            model(words).square().mean().backward()
        before = model.module.head.weight.detach().clone()
        model.module.head.weight.data += model.module.head.weight.grad.sign() * 0.01
        model(words).square().mean().backward()
        model.module.head.weight.data.copy_(before)
        optimizer.step()


def test_rounding_ignored_parameters_and_passing_changes_raise_no_alarm():
    capabilities = [{}, {"ATEN_CPU_CAPABILITY": "default"}]
    launch(differ_harmlessly, 2, env=capabilities.__getitem__)


def drift_unchecked(rank):
    return weights(fit(CgxStrategy(), PlainBackward()))


def test_the_check_can_be_turned_off():
    assert not torch.equal(*launch(drift_unchecked, 2, env={"CGX_CHECK_AGREEMENT": "0"}))


def count_warnings_of_same_batches(rank):
    def count(train):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train()
        return sum("same batches" in str(each.message) for each in caught)

    def fit_on(batches):
        pl.Trainer(strategy=CgxStrategy(), devices=2, max_epochs=3, **QUIET).fit(Model(), batches)

    def train_plainly():
        model, optimizer, _ = set_up_plainly(Layers())
        for batch in loader():
            take_step(model, optimizer, batch)

    placeholders = [[torch.zeros(2, 2, dtype=torch.long)] * 2] * 4
    data = [iter(list(loader()) * 2), loader(), iter(placeholders)]
    return [*(count(lambda each=each: fit_on(each)) for each in data), count(train_plainly)]


def test_ranks_that_train_on_the_same_batches_are_warned_once():
    assert launch(count_warnings_of_same_batches, 2) == [[1, 0, 0, 1]] * 2


def train_under_join(rank, in_fabric, divide_by_initial_world_size, hooked):
    layers = Layers()
    if in_fabric:
        model, optimizer, _ = set_up_in_fabric(layers)
        ddp = model._forward_module
    else:
        model = ddp = DistributedDataParallel(layers, bucket_cap_mb=0.01)
        optimizer = sgd(layers.parameters())
        if hooked:
            register_hook(model, bits=32)
    for _ in range(2):
        with ddp.join(divide_by_initial_world_size):
            for batch in own_batches(rank)[: (4, 1, 0)[rank]]:
                take_step(model, optimizer, batch)
    return weights(layers)


def join_in_every_way(rank):
    results = []
    for divide in True, False:
        exact = train_under_join(rank, False, divide, hooked=False)
        torch.testing.assert_close(
            train_under_join(rank, False, divide, hooked=True), exact, rtol=0, atol=1e-6
        )
        results.append(train_under_join(rank, True, divide, hooked=True))
        assert (results[-1] - exact).norm() < 0.2 * (exact - weights(Layers())).norm()
    return torch.stack(results)


def test_join_gives_what_stock_ddp_gives():
    assert_identical(run_ranks(join_in_every_way, 3))
