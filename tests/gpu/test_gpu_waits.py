"""The host queues an ordinary step and goes on, without a wait for the GPU."""

import lightning.pytorch as pl
import pytest
from gpu_routes import EMULATED_LOOPBACK, emulated, run_on_gpus
from test_gpu_features import Model, fit, loader, weigh

from lightning_cgx import CgxStrategy

READS = ("aten::_local_scalar_dense", "aten::copy_ that the host waits for", "aten::equal", "aten::nonzero")


class Waits(pl.Callback):
    """Notes those of each step."""

    def __init__(self):
        self.steps = []

    def on_train_batch_start(self, *_):
        notes = [each for each in emulated.take_notes() if each.startswith("wait: host")]
        self.steps.append(notes + [each for each in emulated.take_operators() if each in READS])


def waits_in_late_steps(rank, device, directory):
    def reads(model, rows, loss):
        return loss + 0 * loss.item()

    found = {}
    for name, arguments, model in [
        ("synced metrics", {}, Model()),
        ("a tensor as weight", {}, Model(weigh)),
        ("sync_every", {"sync_every": 2, "sync_warmup": 0}, Model()),
        ("rescue", {"rescue_dir": directory}, Model()),
        ("a program that reads its loss", {}, Model(reads)),
    ]:
        rows, waits = [*range(48 * rank, 48 * rank + 48)], Waits()
        fit(device, CgxStrategy(**arguments), model, loader(rows, 2), callbacks=[waits])
        found[name] = waits.steps[20:24]
    return found


@pytest.mark.slow
def test_only_a_rescue_waits_and_only_at_the_commit_point(tmp_path):
    for found in run_on_gpus(EMULATED_LOOPBACK, waits_in_late_steps, tmp_path, backend=None):
        assert [len(each) for each in found.pop("a program that reads its loss")] == [1] * 4
        assert all(len(each) <= 1 for each in found["rescue"]), found
        assert not any(any(steps) for name, steps in found.items() if name != "rescue"), found
