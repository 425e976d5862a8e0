"""The sharded rescue that release 0.3.0 wrote resumes, and is what is written today.

`_fit` wrote it. It stands for what users have on their disks, so it may not change.
"""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.tensor

from compatibility.stored_fits import BATCHES, FITS, Lost, Stored, weights, with_trainer
from lightning_cgx import CgxShardedStrategy
from sharded.blocks import needs_custom_collectives
from support.small_fit import launch

pytestmark = needs_custom_collectives

STORED = Path(__file__).with_name("stored")
RESCUE = STORED / "0.3.0" / "sharded-rescue.ckpt"


def _fit(_rank, folder, is_writing=False):
    os.chdir(folder)
    sys.argv[0] = sys.modules["__main__"].__file__ = "train.py"  # a rescue knows its script
    model = Stored("rescue", is_writing)
    with contextlib.suppress(Lost):
        with_trainer(model, CgxShardedStrategy(**FITS["rescue"][0]), None)
        return model.steps, weights(model)


def form(rescue):
    """The names less the job's, and of each file its own entry and how it holds a shard."""
    files = {re.sub("[0-9a-f]{16}", "", each.name): torch.load(each) for each in rescue.iterdir()}
    return {
        name: (each["lightning_cgx_shards"], {**each["state_dict"]["layer.weight"], "lightning_cgx_shard": 0})
        for name, each in files.items()
    }


def test_it_resumes_and_is_what_is_written(tmp_path):
    launch(_fit, 2, tmp_path, True)
    path = tmp_path / "rescue" / "rescue.ckpt"
    assert form(path) == form(RESCUE)
    shutil.rmtree(path)
    shutil.copytree(RESCUE, path)
    steps, found = launch(_fit, 2, tmp_path)[0]
    assert steps == 2 * BATCHES - FITS["rescue"][1]
    torch.testing.assert_close(found, torch.load(STORED / "unbroken.pt")["rescue"], rtol=0, atol=1e-5)


def test_a_later_version_is_refused(tmp_path):
    for each in shutil.copytree(RESCUE, tmp_path / "rescue" / "rescue.ckpt").iterdir():
        torch.save(torch.load(each) | {"lightning_cgx_shards": {"version": 2}}, each)
    with pytest.raises(AssertionError, match="has version 2, and this lightning-cgx reads up to 1"):
        launch(_fit, 2, tmp_path)
