"""The recipes of docs/frameworks.md, with the real packages."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from recipes import PACKAGES, Model, loader, recipes, run, samples, train

from support.hosts import require_namespaces
from support.mpirun import run_to_end
from support.ranks import run_ranks
from support.requirements import require

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
HUGGING_FACE = {"ACCELERATE_USE_CPU": "true", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(autouse=True)
def require_frameworks():
    require(PACKAGES.exists(), f"the frameworks in {PACKAGES}, where `make test SLOW=1` puts them")


def train_with_hugging_faces_trainer(rank, directory):
    sys.path.insert(0, str(PACKAGES))
    # Lightning may have imported it, at a time when it could not find Accelerate.
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
        del sys.modules[name]
    from transformers import Trainer, TrainingArguments

    model = Model()
    arguments = TrainingArguments(directory, use_cpu=True, max_steps=6, report_to="none", disable_tqdm=True)
    run(*recipes("Hugging Face's Trainer"), trainer=Trainer(model, arguments, train_dataset=samples()))
    model.check()


def test_hugging_faces_trainer(tmp_path):
    run_ranks(train_with_hugging_faces_trainer, 2, str(tmp_path), backend=None, env=HUGGING_FACE)


def train_with_accelerate(rank):
    sys.path.insert(0, str(PACKAGES))
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    made = run(*recipes("Accelerate"), model=model, optimizer=optimizer, loader=loader())
    train(made["model"], made["optimizer"], made["loader"], made["accelerator"].backward)
    model.check()


def test_accelerate():
    run_ranks(train_with_accelerate, 2, backend=None, env=HUGGING_FACE)


def test_ray_train():
    require_namespaces()
    require(shutil.which("ip"), "iproute2")
    with tempfile.TemporaryDirectory() as directory:  # a short path, for Ray's sockets
        # Even with reporting off, Ray asks the clouds' metadata services where it is, unless this file says.
        Path(directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = {
            "HOME": directory,
            "PYTHONPATH": os.pathsep.join([str(PACKAGES), str(HERE), os.environ.get("PYTHONPATH", "")]),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: use loopback, and seek no address
            "GLOO_SOCKET_IFNAME": "lo",
        }
        # Ray gets a network with only loopback, and none of its processes can outlive the script.
        alone = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        script = [
            "sh",
            "-c",
            'ip link set lo up && "$@"',
            "sh",
            sys.executable,
            HERE / "on_ray.py",
            directory,
        ]
        done = run_to_end([*alone, *script], env=variables, cwd=directory, deadline=280)
        assert done.returncode == 0, done.stdout + done.stderr
        assert len(list(Path(directory).glob("checked*"))) == 2
