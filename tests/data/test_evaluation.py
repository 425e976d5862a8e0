"""With no argument, validation and test count each sample once."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, SumMetric

from support.regression import Model, fit, make_trainer
from support.small_fit import launch


class Evaluated(Model):
    def __init__(self):
        super().__init__()
        self.count, self.all = SumMetric(), CatMetric()

    def validation_step(self, samples):
        self.all_gather(self(samples) * samples)  # which needs equal shapes
        self.count.update(len(samples))
        self.all.update(samples)
        self.log("mean", samples.float().mean(), sync_dist=True)
        self.log("sum", samples.float().sum(), sync_dist=True, reduce_fx="sum")
        self.log("count", self.count)

    def on_validation_epoch_end(self):
        self.evaluated = sorted(self.all.compute().reshape(-1).tolist())
        self.all.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


def _evaluate(_rank):
    for samples, size in [(1, 2), (2, 1), (7, 2), (11, 3), (12, 5)]:
        model, loader = Evaluated(), DataLoader(range(samples), batch_size=size)
        expected = {"mean": (samples - 1) / 2, "sum": sum(range(samples)), "count": samples}
        assert make_trainer().test(model, loader, verbose=False) == [pytest.approx(expected)]
        assert model.evaluated == list(range(samples))
        trainer = fit(
            model := Evaluated(), DataLoader(range(6), batch_size=2), loader, num_sanity_val_steps=1
        )
        assert {name: each.item() for name, each in trainer.callback_metrics.items()} == pytest.approx(
            expected
        )
        assert model.evaluated == list(range(samples))


@pytest.mark.smoke
def test_padding_counts_in_no_logged_value_and_no_metric_and_outputs_can_still_be_gathered():
    launch(_evaluate, 3)


class Overstated(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return 6

    def __iter__(self):
        return (torch.tensor([each]) for each in range(self.length))


def _fit_wrong_lengths(rank):
    model, loader = Evaluated(), DataLoader(Overstated((2, 4)[rank]), batch_size=None)
    trainer = fit(model, loader, DataLoader(range(3)))
    assert (trainer.global_step, len(model.seen), model.evaluated) == (8, (4, 8)[rank], [0, 1, 2])


def test_validation_runs_after_an_epoch_that_is_shorter_than_its_loaders_say():
    launch(_fit_wrong_lengths, 2)
