"""A fit as torch_cgx's users write it: Lightning's own DDPStrategy, and compression by variable."""

import os
import sys

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy

import torch_cgx  # noqa: F401


def noise(rank, numel):
    return torch.randn(numel, generator=torch.Generator().manual_seed(rank))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(50_000))

    def training_step(self, batch):
        in_flight = [dist.all_reduce(noise(0, 500_000), async_op=True) for _ in range(3)]
        assert self.trainer.log_dir.endswith("version_0")  # a broadcast of a string
        letter = {"from": self.global_rank, "floats": noise(self.global_rank, 5000).tolist()}
        dist.all_gather_object(letters := [None, None], letter)
        assert letters == [{"from": rank, "floats": noise(rank, 5000).tolist()} for rank in range(2)]
        for work in in_flight:
            work.wait()
        self.log("rank", self.global_rank + 0.25, sync_dist=True, on_epoch=True, batch_size=1)
        return (self.weight * noise(self.global_rank, 50_000)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def fit(directory):
    trainer = pl.Trainer(
        strategy=DDPStrategy(process_group_backend="cgx"),
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        logger=CSVLogger(directory),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model := Model(), torch.utils.data.DataLoader(range(6)))
    assert trainer.callback_metrics["rank_epoch"] == 0.75
    exact = -3 * (noise(0, 50_000) + noise(1, 50_000)) / 2
    assert 1e-3 < (model.weight - exact).square().sum() / exact.square().sum() < 0.05
    assert torch.equal(*model.all_gather(model.weight))
    return trainer


if __name__ == "__main__":
    for name in ("RANK", "LOCAL_RANK", "SIZE"):
        if value := os.environ.get(f"OMPI_COMM_WORLD_{name}"):
            os.environ[name.replace("SIZE", "WORLD_SIZE")] = value
    trainer = fit(sys.argv[1])
    dist.all_reduce(noise(0, 2_000_000), async_op=True)  # still in flight at the exit
    for child in trainer.strategy.launcher.procs if trainer.strategy.launcher else []:
        assert child.wait(60) == 0
    os.write(1, b"finished\n")
