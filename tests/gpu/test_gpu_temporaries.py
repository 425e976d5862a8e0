"""The error probe and the scales of rows and columns work in place on a GPU.

The emulation shows which tensors and operators they ask for, but not what CUDA's operators allocate inside.
"""

import lightning.pytorch as pl
import pytest
import torch
from gpu_routes import EMULATED_SHARED, accelerator_for, emulated, run_on_gpus
from torch import nn

from lightning_cgx import CgxStrategy

SHAPE = (2000, 200)
STEPS = 51  # the first and the last are probed
# What ATen sends to cuBLAS is named after one of these.
MATRIX_PRODUCTS = ("mm", "mv", "dot")


class Table(pl.LightningModule):
    """Gives the hook a known gradient, and has a backward pass that allocates next to nothing."""

    def __init__(self, dtype):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(SHAPE, dtype=dtype))
        self.peaks, self.operators, self.notes = [], [], []

    def training_step(self, _batch):
        return (self.table.detach().sum() * 0).requires_grad_()

    def backward(self, _loss):
        gradient = torch.randn(SHAPE, generator=torch.Generator().manual_seed(self.global_rank))
        gradient[::3], gradient[:, 7] = 0, 0
        gradient[:, 8] *= 100
        gradient = gradient.to(self.table.dtype).to(self.device)
        if self.table.grad is None:
            self.table.grad = torch.zeros_like(self.table)  # to be added to, and not copied
        if self.device.type == "cpu":
            self.table.backward(gradient)
        else:
            before, _, _ = emulated.take_memory_usage()
            emulated.take_operators(), emulated.take_notes()
            self.table.backward(gradient)
            self.peaks.append(emulated.take_memory_usage()[1] - before)
            self.operators, self.notes = emulated.take_operators(), emulated.take_notes()
        self.result = self.table.grad.cpu().clone()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([self.table], lr=0, foreach=False)
        moments = torch.rand(SHAPE, generator=torch.Generator().manual_seed(2)) ** 4
        optimizer.state[self.table]["exp_avg_sq"] = moments.to(self.table.dtype).to(self.device)
        return optimizer


def fit(accelerator, dtype):
    strategy, model = CgxStrategy(bits=2), Table(dtype)
    pl.Trainer(
        accelerator=accelerator,
        devices=2,
        strategy=strategy,
        max_steps=STEPS,
        barebones=True,
    ).fit(model, [0] * STEPS)
    return model, strategy.stats()["parameters"]["table"]["error"]


def compare_with_the_cpu(rank, device, dtype):
    on_gpu, error = fit(accelerator_for(device), dtype)
    assert max(on_gpu.peaks[2:]) < on_gpu.table.nbytes / 20, on_gpu.peaks
    assert "samples" in on_gpu.notes  # the last step was probed
    assert not [name for name in on_gpu.operators if any(word in name for word in MATRIX_PRODUCTS)]

    on_cpu, cpus_error = fit("cpu", dtype)
    assert torch.equal(on_gpu.result, on_cpu.result)
    assert on_gpu.result.any(1).tolist() == [row % 3 != 0 for row in range(SHAPE[0])]
    assert not on_gpu.result[:, 7].any()
    assert error == pytest.approx(cpus_error, rel=1e-3)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
def test_a_step_copies_no_parameter_calls_no_cublas_and_gives_the_cpus_bits(dtype):
    run_on_gpus(EMULATED_SHARED, compare_with_the_cpu, dtype, backend=None)
