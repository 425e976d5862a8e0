"""Lightning's types. The shim serves several flavours, and must not import one that the program does not."""

from typing import TYPE_CHECKING, Any

Checkpoint = dict[str, Any]  # as in Lightning; a program may add anything

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.callbacks import ProgressBar as ProgressBar
    from lightning.pytorch.loggers import Logger as Logger
    from lightning.pytorch.plugins.environments import ClusterEnvironment as ClusterEnvironment
    from lightning.pytorch.utilities import CombinedLoader as CombinedLoader

    from lightning_cgx._pytorch import CgxStrategy

    class Trainer(pl.Trainer):
        """With our strategy, and the attributes that Lightning's connectors give it."""

        callbacks: list[pl.Callback]
        datamodule: pl.LightningDataModule | None
        fit_loop: Any  # its counters are declared with fewer stages than they have
        fast_dev_run: bool | int
        log_every_n_steps: int
        reload_dataloaders_every_n_epochs: int

        @property
        def strategy(self) -> CgxStrategy: ...
        @property
        def distributed_sampler_kwargs(self) -> dict[str, int]: ...

else:
    ClusterEnvironment = CombinedLoader = Logger = ProgressBar = Trainer = object
