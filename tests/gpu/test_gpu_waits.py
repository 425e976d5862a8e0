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


def fit_with_a_wrong_weight(rank, device, wrong):
    def weigh_wrongly(model, rows, loss):
        is_due = rank == 1 and model.global_step == 3
        model.trainer.strategy.set_batch_weight(loss.new_full((), wrong if is_due else 2))
        return loss

    with pytest.raises((ValueError, RuntimeError), match=f"0 or more, got {wrong:g}"):
        fit(device, CgxStrategy(), model := Model(weigh_wrongly), loader([*range(10)], 2))
    assert all(each.cpu().isfinite().all() for each in model.parameters())


@pytest.mark.parametrize("wrong", [-3.0, pytest.param(float("nan"), marks=pytest.mark.slow)])
def test_a_wrong_weight_is_refused_on_every_rank_and_spoils_nothing(wrong):
    run_on_gpus(EMULATED_LOOPBACK, fit_with_a_wrong_weight, wrong, backend=None)
