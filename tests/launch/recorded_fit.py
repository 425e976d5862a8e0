"""A small fit that reports where it ran and which samples it saw, and the check of those reports.

python recorded_fit.py DIRECTORY [OPTION...]
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_only

import lightning_cgx
from lightning_cgx.__main__ import main as command

SAMPLES = 24
LEFT_BY_LIGHTNING = {"LOCAL_RANK", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Recorder(pl.LightningModule):
    def __init__(self, directory=None):
        super().__init__()
        self.directory = directory
        self.layer = torch.nn.Linear(64, 32)
        self.seen = []
        self.prepared = False

    def prepare_data(self):
        self.prepared = True

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(SAMPLES), batch_size=2)

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.layer(torch.sin(batch[:, None] * torch.arange(64.0))).square().mean()

    test_dataloader = train_dataloader
    test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_epoch_start(self):
        self.seen = []

    on_test_epoch_start = on_train_epoch_start

    def on_train_epoch_end(self):
        if self.directory:
            self.directory.mkdir(exist_ok=True)
            path = self.directory / f"epoch{self.current_epoch}-{socket.gethostname()}-{os.getpid()}.json"
            path.write_text(json.dumps(self.report()))

    def report(self):
        names = ("global_rank", "world_size", "node_rank", "num_nodes", "local_rank", "num_devices")
        return {name: getattr(self.trainer, name) for name in names} | {
            "host": socket.gethostname(),
            "is_rank_zero": rank_zero_only(lambda: True, default=False)(),
            "prepared": self.prepared,
            "seen": self.seen,
            "weights": self.layer.weight.flatten().tolist(),
            "attempt": attempt(),
        }


def make_trainer(strategy=None, **options):
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False, **QUIET}
    return pl.Trainer(strategy=strategy or lightning_cgx.CgxStrategy(), **defaults | options)


def read_reports(directory, epoch=0):
    return [json.loads(path.read_text()) for path in directory.glob(f"epoch{epoch}-*.json")]


def check_reports(reports, hosts):
    """Asserts that the reports come from one true job, whose ranks are on `hosts`, in that order."""
    reports = sorted(reports, key=lambda report: report["global_rank"])
    assert sorted(sample for report in reports for sample in report["seen"]) == list(range(SAMPLES))
    nodes = list(dict.fromkeys(hosts))
    for rank, (report, host) in enumerate(zip(reports, hosts, strict=True)):
        expected = {
            "host": host,
            "global_rank": rank,
            "world_size": len(hosts),
            "node_rank": nodes.index(host),
            "num_nodes": len(nodes),
            "local_rank": hosts[:rank].count(host),
            "num_devices": hosts.count(host),
            "is_rank_zero": rank == 0,
            "prepared": host not in hosts[:rank],
        }
        assert {name: report[name] for name in expected} == expected
        assert report["weights"] == reports[0]["weights"]


def attempt():
    return int(os.environ.get("SLURM_RESTART_COUNT") or os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)


class Mishap(pl.Callback):
    """Ends the first attempt in its second epoch."""

    def __init__(self, kind):
        self.kind = kind

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if attempt() > 0 or trainer.current_epoch == 0:
            return
        if self.kind == "death" and trainer.global_rank == 1 and batch_idx == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.kind == "requeue":
            time.sleep(60)

    def on_train_epoch_end(self, trainer, module):
        if self.kind == "requeue" and attempt() == 0 and trainer.is_global_zero:
            # As a child of the task, scancel gets the signal too.
            subprocess.run("trap '' USR1; scancel --signal=USR1 $SLURM_JOB_ID", shell=True, check=True)
            time.sleep(1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", type=Path)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--again", action="store_true", help="then fit again, and once more on rank 0 alone")
    parser.add_argument(
        "--plan-gpus", action="store_true", help="then run doctor on the GPUs that Slurm gave"
    )
    parser.add_argument("--mishap", choices=["requeue", "death"])
    options = parser.parse_args()

    settings = {"devices": options.devices, "default_root_dir": options.directory}
    if options.mishap:
        settings |= {"max_epochs": 2, "callbacks": [Mishap(options.mishap)]}
    if options.mishap == "death":
        settings["enable_checkpointing"] = True
    trainer = make_trainer(**settings)
    before = set(os.environ)
    trainer.fit(Recorder(options.directory), ckpt_path=next(options.directory.glob("checkpoints/*"), None))
    assert set(os.environ) ^ before <= LEFT_BY_LIGHTNING

    if options.again:
        make_trainer(**settings).fit(Recorder(options.directory / "again"))
        torch.distributed.destroy_process_group()
        if trainer.is_global_zero:
            make_trainer(devices=1).fit(Recorder(options.directory / "alone"))
    if options.plan_gpus:
        torch.distributed.destroy_process_group()
        visible = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        sys.argv[1:] = ["doctor", "--json", f"--assume-gpus={visible}"]
        sys.exit(command())


if __name__ == "__main__":
    main()
