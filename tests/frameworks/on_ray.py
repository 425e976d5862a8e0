"""Starts Ray on this machine, and runs both of its recipes on the same two workers."""

import sys
from pathlib import Path

import ray
from recipes import recipes, run

WITH_LIGHTNING, WITHOUT_LIGHTNING, START = recipes("Ray Train")
DIRECTORY = Path(sys.argv[1])


def train():
    import lightning as L
    import recipes
    import torch

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = recipes.Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module = Module()
    run(WITH_LIGHTNING, MyLightningModule=lambda: module, my_loader=recipes.loader)["train"]()
    module.model.check()

    def loop(ddp):
        recipes.train(ddp, torch.optim.SGD(ddp.parameters(), lr=0.1), recipes.loader())

    model = recipes.Model()
    run(WITHOUT_LIGHTNING, MyModel=lambda: model, my_training_loop=loop)["train"]()
    model.check()
    (DIRECTORY / f"checked{torch.distributed.get_rank()}").touch()


ray.init(
    address="local",
    num_cpus=4,
    num_gpus=0,
    include_dashboard=False,
    object_store_memory=100 << 20,
    _node_ip_address="127.0.0.1",
    _temp_dir=str(DIRECTORY / "ray"),
)
try:
    assert run(START, train=train)["result"].checkpoint is not None
finally:
    ray.shutdown()
