"""At 1 and 2 bits, the noise follows Adam's second moments."""

import functools
import warnings

import pytest
import torch
from lightning.pytorch import LightningModule
from small_fit import Model, adam, assert_identical, fit, launch, sgd, squared_error, weights
from torch import nn

from lightning_cgx import CgxStrategy

SIZES = torch.tensor([1.0, 0.02]).repeat(41, 51)  # not whole blocks


class Uneven(LightningModule):
    """Every other value has a far smaller gradient. Records the last step's error on each kind."""

    def __init__(self, optimizer, loss_scale=1):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros_like(SIZES))
        self.make_optimizer, self.loss_scale = optimizer, loss_scale

    def gradient(self, rank):
        generator = torch.Generator().manual_seed(2 * self.global_step + rank)
        return torch.randn(SIZES.shape, generator=generator) * SIZES * self.loss_scale

    def training_step(self, _batch):
        return (self.weight * self.gradient(self.global_rank)).sum()

    def on_after_backward(self):
        self.last_gradient = self.weight.grad.clone()
        exact = (self.gradient(0) + self.gradient(1)) / 2
        self.errors = [squared_error(self.weight.grad[:, kind::2], exact[:, kind::2]) for kind in (0, 1)]

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def errors_of(model, **options):
    fit(CgxStrategy(bits=2), model, max_epochs=4, **options)
    return model.errors


def compare_noise(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    warnings.filterwarnings("error", message=".*differs between ranks")
    large, small = errors_of(Uneven(sgd))
    assert large < 0.25 and small > 100 * large, (large, small)
    for model, precision in (Uneven(adam), "32"), (Uneven(adam, 2.0**-20), "32"), (Uneven(adam), "bf16-true"):
        preconditioned = errors_of(model, precision=precision)
        assert preconditioned[0] < 0.4 and preconditioned[1] < small / 10, preconditioned
    sharded = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
    assert errors_of(Uneven(sharded)) == [large, small]


def test_small_gradients_get_small_noise_if_every_rank_has_adams_state():
    launch(compare_noise, 2)


class FixedMoments(torch.optim.SGD):
    """Has Adam's state, and never changes it."""

    def __init__(self, parameters, moments):
        super().__init__([{"params": parameters, "betas": (0.9, 0.999)}], lr=0)
        self.state[self.param_groups[0]["params"][0]]["exp_avg_sq"] = moments


def gradient_with(moments, **options):
    model = Uneven(functools.partial(FixedMoments, moments=moments))
    fit(CgxStrategy(bits=2), model, max_steps=1, **options)
    return model.last_gradient


def scale_in_each_dtype(rank):
    torch.set_flush_denormal(rank == 1)
    moments = torch.rand(SIZES.shape, generator=torch.Generator().manual_seed(0)) * SIZES
    gradients = []
    for precision in "32", "bf16-true":
        for dtype in torch.bfloat16, torch.float16:
            gradients.append(gradient_with(moments.to(dtype), precision=precision))
            assert torch.equal(gradients[-1], gradient_with(moments.to(dtype).float(), precision=precision))
    assert not torch.equal(gradients[0], gradients[1])
    subnormal = torch.full(SIZES.shape, 0x7FFFFF, dtype=torch.int32).view(torch.float32)
    gradients.append(gradient_with(torch.where(SIZES == 1, 3e-30, subnormal)))
    return torch.stack([gradient.float() for gradient in gradients])


def test_scales_depend_on_neither_the_moments_dtype_nor_the_processors_mode():
    assert_identical(launch(scale_in_each_dtype, 2))


def skip_the_first_bucket(rank):
    model = Uneven(adam)
    model.unused = nn.Parameter(torch.zeros(60, 60))  # the last parameter fills bucket 0
    skipping = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True, "bucket_cap_mb": 0.001}
    fit(CgxStrategy(bits=2, **skipping), model, max_epochs=4)
    assert model.errors[1] < errors_of(Uneven(sgd))[1] / 10


def test_moments_are_used_when_ddp_skips_the_first_bucket():
    launch(skip_the_first_bucket, 2)


class Tampering(Model):
    def on_train_batch_start(self, *_):
        if self.global_rank == 1 and self.global_step == 4:
            self.trainer.optimizers[0].state[self.head.weight]["exp_avg_sq"][0] *= 100

    def on_after_backward(self):
        self.last_gradient = self.head.weight.grad.clone()


class ShardedByHand(Model):
    on_after_backward = Tampering.on_after_backward

    def configure_optimizers(self):
        return adam([self.head, self.body][self.global_rank].parameters())


def disagree(rank):
    gradients = []
    for model, name in (Tampering(adam), "head.weight"), (ShardedByHand(), "body.0.weight"):
        with pytest.warns(UserWarning, match=f"state for '{name}' differs between ranks"):
            fit(CgxStrategy(bits=2), model, max_steps=5)
        gradients.append(model.last_gradient)
    return torch.stack(gradients)


def test_moments_that_differ_between_ranks_are_found_and_not_used():
    assert_identical(launch(disagree, 2))


def unused_rows(rank):
    model = Model(functools.partial(torch.optim.Adam, lr=0.01))
    before = model.embedding.weight.detach().clone()
    fit(CgxStrategy(bits=2), model)
    assert torch.equal(model.embedding.weight[100:], before[100:])
    assert (model.embedding.weight[:100] != before[:100]).any(1).sum() > 90
    return weights(model)


def test_adam_leaves_the_unused_rows_of_an_embedding_alone():
    assert_identical(launch(unused_rows, 2))
