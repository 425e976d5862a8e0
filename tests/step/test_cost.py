"""What the shim adds to a step that needs nothing of it."""

import collections
import functools
import sys
from pathlib import Path

import lightning.pytorch as pl
from torch.utils.data import DataLoader

import lightning_cgx
from lightning_cgx._torch.patches import Patches
from support.regression import Model, fit
from support.small_fit import launch

SHIM = str(Path(lightning_cgx.__file__).parent)
FIRST, STEPS = 10, 20


class Calls(pl.Callback):
    def __init__(self):
        self.counts = collections.Counter()

    def on_train_batch_start(self, _trainer, _module, _batch, index):
        sys.setprofile(self.count if FIRST <= index < FIRST + STEPS else None)

    def count(self, frame, event, _argument):
        if event == "call" and frame.f_code.co_filename.startswith(SHIM):
            self.counts[f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"] += 1 / STEPS


def _count_calls(_rank):
    calls = Calls()
    fit(Model(), DataLoader(range(80)), callbacks=[calls], max_epochs=1, strategy={"bits": 4})
    return calls.counts


def test_a_default_step_makes_at_most_50_calls_in_the_shim():
    for counts in launch(_count_calls, 2):
        assert 10 < counts.total() <= 50, str(counts.most_common())


def _find_stacked_wrappers(_rank, directory):
    wrap, wrapped = Patches.wrap, []

    def note(patches, owner, path, wrapper):
        wrapped.append((path, functools.reduce(getattr, path.split("."), owner)))
        wrap(patches, owner, path, wrapper)

    Patches.wrap = note
    options = {"global_batch_size": 3, "balance": True, "rescue_dir": directory}
    fit(Model(), DataLoader(range(8)), strategy=options)
    assert len(wrapped) > 20
    return [path for path, method in wrapped if isinstance(method, functools.partial)]


def test_no_method_is_wrapped_twice(tmp_path):
    assert launch(_find_stacked_wrappers, 2, tmp_path) == [[], []]
