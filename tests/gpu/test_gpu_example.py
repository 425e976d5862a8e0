"""examples/language_model.py, through the GPU's schedule."""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
from gpu_routes import CUDA_LOOPBACK, EMULATED_LOOPBACK, accelerator_for, emulated, on_routes, run_on_gpus

EXAMPLE = Path(__file__).parents[2] / "examples" / "language_model.py"


def train(rank, device, steps):
    trainer = pl.Trainer
    # The test has started the processes, each as a host with one GPU.
    own = {"accelerator": accelerator_for(device), "devices": 1, "enable_progress_bar": False}
    pl.Trainer = lambda **arguments: trainer(**arguments | own)
    sys.argv = [os.fspath(EXAMPLE), "--steps", str(steps)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(os.fspath(EXAMPLE), run_name="__main__")
    if device.type == "emulated":
        assert emulated.take_notes().count("nccl: all-to-all") >= steps
    return output.getvalue()


@pytest.mark.slow
@on_routes(EMULATED_LOOPBACK, CUDA_LOOPBACK)
def test_the_language_model_learns(route):
    output = run_on_gpus(route, train, 300 if route.real else 20, backend=None, deadline=280)[0]
    loss, saving = re.search(r"steps: ([\d.]+).* ([\d.]+)x fewer", output, re.DOTALL).groups()
    print(f"\nfigure: examples/language_model.py: held-out loss {loss}, {saving}x fewer bytes")
    assert float(loss) < (2.4 if route.real else 3.3) and float(saving) > 6.5
