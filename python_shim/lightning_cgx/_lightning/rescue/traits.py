"""Describes a run in texts, which a rescue must have in common with the run that goes on from it."""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping

from torch import nn
from torch.utils.data import Subset

from lightning_cgx._lightning.hints import Trainer
from lightning_cgx._lightning.trainer.feed import Feed
from lightning_cgx._options import Options
from lightning_cgx._torch.batches import digest_of

Traits = dict[str, str]

_OF_TRAINER = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
    "max_epochs",
    "max_steps",
    "precision",
)


def of_model(trainer: Trainer) -> Traits:
    module = trainer.lightning_module
    script = os.path.basename(getattr(sys.modules["__main__"], "__file__", ""))
    shapes = {
        name: str(list(each.shape))
        for name, each in module.named_parameters()
        if not nn.parameter.is_lazy(each)
    }
    settings = dict(_flat(module.hparams_initial, ""))
    settings |= _flat(getattr(trainer.datamodule, "hparams_initial", {}), "the data's ")
    return {**settings, "the script": script, "the model": type(module).__qualname__, **shapes}


def of_run(trainer: Trainer, options: Options) -> Traits:
    optimizers = trainer.optimizers
    rest = [{name: each.defaults[name] for name in each.defaults.keys() - {"lr"}} for each in optimizers]
    return {
        "the optimizer": ", ".join(type(each).__name__ for each in optimizers),
        "the learning rate": ", ".join(str(each.defaults.get("lr")) for each in optimizers),
        **{name: text for name, text in _flat(rest, "the optimizer's ") if text not in ("None", "False")},
        "the scheduler": ", ".join(type(each.scheduler).__name__ for each in trainer.lr_scheduler_configs),
        "the seed": os.environ.get("PL_GLOBAL_SEED", ""),
        "global_batch_size": str(options.global_batch_size or ""),
        "sync_every": str(options.sync_every),
        **{name: str(getattr(trainer, name)) for name in _OF_TRAINER},
    }


def of_data(trainer: Trainer, options: Options, feed: Feed) -> Traits:
    if (
        trainer.reload_dataloaders_every_n_epochs or not feed.is_in_use
    ):  # its data may change from epoch to epoch
        return {}
    datasets = [getattr(each, "dataset", each) for each in feed.source.loaders]
    subsets = [digest_of(each.indices[:1000]) for each in datasets if isinstance(each, Subset)]
    return {
        "the dataset's size": ", ".join(str(len(each)) for each in datasets if hasattr(each, "__len__")),
        "the digest of the subset's indices": ", ".join(map(str, subsets)),
        "the batch size": "" if options.global_batch_size else str(feed.own_batch_size or ""),
    }


def _flat(value: object, name: str) -> Iterator[tuple[str, str]]:
    """Any other object is known only by its class, as its text may hold its address."""
    value = vars(value) if isinstance(value, argparse.Namespace) else value
    if isinstance(value, Mapping | list | tuple):
        prefix = name if name[-1:] in ("", " ") else f"{name}."
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flat(part, f"{prefix}{key}")
    else:
        is_plain = isinstance(value, int | float | str | os.PathLike | None)
        yield name, str(value) if is_plain else type(value).__name__
