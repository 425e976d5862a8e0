"""torchmetrics where ranks have seen different numbers of samples, and where a batch must not count."""

import contextlib
import copy

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import classification, regression, retrieval, wrappers
from torchmetrics.detection.mean_ap import MeanAveragePrecision
from torchmetrics.text import ROUGEScore
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_cgx import CgxStrategy
from lightning_cgx._torch.torchmetrics import syncing_any_lengths, unchanged
from support.ranks import run_ranks
from support.small_fit import QUIET, launch


def scores(ids):
    return (ids[:, None] * torch.tensor([1.0, 2.0, 3.0])).sin().softmax(1)


def classes(ids):
    return scores(ids), ids % 3


def collection():
    kinds = (
        classification.MulticlassPrecision,
        classification.MulticlassRecall,
        classification.MulticlassAUROC,
    )
    return torchmetrics.MetricCollection([kind(3) for kind in kinds])


class Scalars(torchmetrics.Metric):
    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("joined", [], "cat")
        self.add_state("reduced", [], lambda parts: torch.stack(parts).max())

    def update(self, ids):
        self.joined.append(ids.sum())
        self.reduced.append(ids.max())

    def compute(self):
        return sum(self.joined), max(self.reduced) if isinstance(self.reduced, list) else self.reduced


class Masks(MeanAveragePrecision):
    """Has its states and its way to sync them, but needs no package for COCO."""

    def __init__(self):
        torchmetrics.Metric.__init__(self)
        self.iou_type = ("segm",)
        for name in "detection_box", "detection_mask", "groundtruth_mask":
            self.add_state(name, [], None)

    def update(self, ids):
        for each in ids.tolist():
            self.detection_box.append(torch.full((each % 3, 4), each))
            self.detection_mask.append((each, b"runs"))
            self.groundtruth_mask.append((2 * each,))

    def compute(self):
        images = zip(self.detection_box, self.detection_mask, self.groundtruth_mask, strict=True)
        return torch.tensor(sorted((box.sum().item(), found[0], true[0]) for box, found, true in images))


# Each with its arguments for some samples.
METRICS = {
    "rouge": (
        lambda: ROUGEScore(rouge_keys="rouge1"),
        lambda ids: ([f"a b {each % 3}" for each in ids.tolist()], ["a b 0"] * len(ids)),
    ),
    "retrieval": (retrieval.RetrievalMAP, lambda ids: (scores(ids)[:, 0], ids % 2 == 0, ids // 3)),
    "auroc": (lambda: classification.MulticlassAUROC(3), classes),
    "collection": (collection, classes),
    "classwise": (
        lambda: wrappers.ClasswiseWrapper(classification.MulticlassAUROC(3, average=None)),
        classes,
    ),
    "widening": (regression.ExplainedVariance, lambda ids: (scores(ids), scores(ids + 1))),
    "scalars": (Scalars, lambda ids: (ids,)),
    "masks": (Masks, lambda ids: (ids,)),
}


def updated(name, *batches):
    make, arguments = METRICS[name]
    metric = make()
    for ids in batches:
        metric.update(*arguments(ids))
    return metric


class Evaluated(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.metrics = nn.ModuleDict({name: make() for name, (make, _) in METRICS.items()})
        self.logged = retrieval.RetrievalMAP()

    def validation_step(self, ids):
        for name, metric in self.metrics.items():
            metric.update(*METRICS[name][1](ids))
        self.logged.update(*METRICS["retrieval"][1](ids))
        self.log("logged", self.logged)

    def on_validation_epoch_end(self):
        self.values = {name: metric.compute() for name, metric in self.metrics.items()}


def evaluate(_rank, expected):
    for samples, values in expected.items():
        trainer = pl.Trainer(strategy=CgxStrategy(exact_evaluation=True), **QUIET)
        [result] = trainer.validate(
            model := Evaluated(), DataLoader(range(samples), batch_size=2), verbose=False
        )
        torch.testing.assert_close(model.values, values)
        assert result["logged"] == pytest.approx(values["retrieval"].item())


@pytest.mark.smoke
def test_any_shards_give_the_values_of_one_process():
    expected = {
        samples: {name: updated(name, torch.arange(samples)).compute() for name in METRICS}
        for samples in (2, 7)
    }
    launch(evaluate, 3, expected)


def sync_by_hand(rank):
    def gather(tensor, group):
        calls.append(tensor)
        return gather_all_tensors(tensor, group)

    calls, alone = [], [torch.distributed.new_group([each]) for each in range(2)][rank]
    with syncing_any_lengths():
        for options, total in ({"dist_sync_fn": gather}, 3), ({"process_group": alone}, rank + 1):
            (metric := Scalars(**options)).update(torch.tensor([rank + 1]))
            assert metric.compute()[0] == total
        assert len(calls) == 2

        # Rank 1's batches after the first are stand-ins. Each rank must sync exactly when the other does.
        metric = torchmetrics.SumMetric()
        for step, total in enumerate((2, 3, 4)):
            with unchanged(metric) if rank and step else contextlib.nullcontext():
                metric.update(1)
                assert step == 2 or metric.compute() == total
            assert metric.compute() == total


def test_a_metric_keeps_its_own_way_to_sync_and_a_stand_in_reaches_no_other_rank():
    run_ranks(sync_by_hand, 2)


WRAPPERS = {
    "running": (lambda: wrappers.Running(torchmetrics.SumMetric(), 2), lambda ids: (ids,)),
    "multioutput": (
        lambda: wrappers.MultioutputWrapper(regression.MeanSquaredError(), 3),
        METRICS["widening"][1],
    ),
    "composed": (lambda: torchmetrics.SumMetric() + torchmetrics.MaxMetric(), lambda ids: (ids,)),
}


@pytest.mark.parametrize("is_within", [True, False], ids=["in the module", "outside"])
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_stand_in_leaves_no_trace(is_within, earlier):
    first, stand_in, last = torch.arange(18).split(6)
    for name, (make, arguments) in (METRICS | WRAPPERS).items():
        metric, untouched = make(), make()
        for each in (metric, untouched) * earlier:
            each.update(*arguments(first))
            each.compute()
        with pytest.raises(KeyError), unchanged(nn.Sequential(metric) if is_within else nn.Module()):
            metric.update(*arguments(stand_in))
            torch.testing.assert_close(metric(*arguments(stand_in)), make()(*arguments(stand_in)))
            metric.compute()
            metric.reset()
            metric.update(*arguments(stand_in))
            metric.compute()
            raise KeyError
        for ids in [None] * earlier + [last, first]:
            for each in (metric, untouched) if ids is not None else ():
                each.update(*arguments(ids))
            torch.testing.assert_close(metric.compute(), untouched.compute(), msg=name)
        counts = [
            [getattr(each, "update_count", 0) for each in root.modules()] for root in (metric, untouched)
        ]
        assert counts[0] == counts[1], name


def test_a_metric_that_a_stand_in_makes_is_left_empty():
    with unchanged(nn.Module()):
        made = [torchmetrics.SumMetric(), copy.deepcopy(torchmetrics.SumMetric())]
        for metric in made:
            metric.update(5)
    for metric in made:
        metric.update(1)
        assert metric.compute() == 1
