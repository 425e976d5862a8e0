"""Each kind of checkpoint that a release has written resumes to the weights of its unbroken fit."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from compatibility.stored_fits import BATCHES, FITS, run, weights, write
from support.small_fit import launch

STORED = Path(__file__).with_name("stored")
SHARDED = [name for name in FITS if "sharded" in name]
NEEDS_THEIR_TORCH = pytest.mark.skipif(torch.__version__ < "2.16", reason="torch 2.16 wrote the shards")


def load(name):
    return torch.load(STORED / name, weights_only=True)


def resume(rank, names, folder):
    os.chdir(folder)
    for name in names:
        logger, logged = CSVLogger("."), []
        logger.log_metrics = lambda metrics, step, logged=logged: logged.append(metrics.get("cgx/bits"))
        model = run(name, is_writing=False, logger=logger, log_every_n_steps=1)
        assert model.steps == (6 if "fabric" in name else BATCHES - FITS[name][1] % BATCHES), name
        assert torch.allclose(weights(model), load("unbroken.pt")[name], rtol=0, atol=1e-5), name
        if "auto" in name and rank == 0:
            assert set(logged) == {load(f"{name}.ckpt")["lightning_cgx"]["bits"]}


@pytest.mark.parametrize(
    "names",
    [[name for name in FITS if name not in SHARDED], pytest.param(SHARDED, marks=NEEDS_THEIR_TORCH)],
    ids=["replicated", "sharded"],
)
def test_they_resume(names, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "rescue").mkdir()
    shutil.move(tmp_path / "rescue.ckpt", tmp_path / "rescue")
    launch(resume, 2, names, tmp_path)


def form(entry):
    """Its keys at every depth, with the types of the values."""
    if isinstance(entry, dict):
        return {name: form(each) for name, each in entry.items()}
    return [form(each) for each in entry] if isinstance(entry, list) else type(entry)


@pytest.mark.smoke
def test_the_newest_versions_resume_and_are_what_is_written(tmp_path):
    (tmp_path / "rescue").mkdir()
    for name, path in [("trainer-mid-epoch", tmp_path), ("rescue", tmp_path / "rescue")]:
        launch(write, 2, name, tmp_path)
        stored, written = load(f"0.3.0/{name}.ckpt"), torch.load(path / f"{name}.ckpt")
        for entry, version in {"lightning_cgx": 3, "lightning_cgx_rescue": 2}.items():
            assert entry not in written or written[entry]["version"] == stored[entry]["version"] == version
            assert written.get(entry, {}).keys() == stored.get(entry, {}).keys()
        assert form(written["lightning_cgx"]["places"]) == form(stored["lightning_cgx"]["places"])
        shutil.copy(STORED / "0.3.0" / f"{name}.ckpt", path)
    launch(resume, 2, ["trainer-mid-epoch", "rescue"], tmp_path)


def test_they_have_every_released_version_of_the_entries():
    entries = {name: load(f"{name}.ckpt").get("lightning_cgx", {}) for name in FITS if name not in SHARDED}
    assert {name: (entry["version"], *sorted(entry)) for name, entry in entries.items() if entry} == {
        "fabric": (1, "step", "version"),
        "fabric-sync-every": (2, "outer", "step", "version"),
        "trainer-auto": (2, "bits", "link_seconds", "step", "version"),
        "trainer-sync-every": (2, "outer", "step", "version"),
    }
    assert load("rescue.ckpt")["lightning_cgx_rescue"]["version"] == 1
