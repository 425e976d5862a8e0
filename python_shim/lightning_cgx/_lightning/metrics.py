"""Syncs the metrics that are logged with sync_dist=True by name, where Lightning would by position."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from lightning_cgx._lightning import private
from lightning_cgx._purpose import purpose, users_call


@dataclass
class _Posted:
    results: Any  # Lightning's collection of one loop's metrics
    key: str
    of_epoch: bool
    ticket: int
    is_read: bool = False
    is_whole: bool = True  # every rank had it


class SyncedMetrics:
    """Posts each synced value when Lightning would reduce it, and waits for it only when it is read."""

    def __init__(self, trainer: Any, vote: Any, patches: private.Patches) -> None:
        self.lines: dict[str, str] = {}  # where each was first logged
        self._trainer, self._vote = trainer, vote
        self._posted: dict[tuple[str, bool], _Posted] = {}
        self._borrowed: tuple[Any, list[tuple[str, str, bool, float]]] = None, []
        patches.wrap(trainer, private.BEGIN_BATCH_OF_METRICS, self._begin_batch)
        for results in private.metric_collections(trainer):
            patches.wrap(results, "log", self._log)
            patches.wrap(results, "update_metrics", functools.partial(self._update, results))
            patches.wrap(results, "metrics", functools.partial(self._metrics, results))

    def lacks_ranks(self) -> bool:
        """Whether some other rank may not have one of this epoch's metrics."""
        self._trainer.callback_metrics  # noqa: B018 - posts and reads them
        return any(posted.of_epoch and not posted.is_whole for posted in self._posted.values())

    def end_epoch(self, share_over: dist.ProcessGroup | None) -> None:
        """Call this once all ranks have posted. With a group, each rank gets the metrics that it lacks."""
        partial = []
        for posted in self._posted.values():
            if posted.of_epoch and not posted.is_whole:
                value = self._read(posted)
                metric = posted.results[posted.key]
                partial.append((*private.epoch_names(posted.results, metric), metric.meta.logger, value))
        self._posted.clear()
        gathered: list[Any] = [None] * (share_over.size() if share_over else 0)
        if share_over:
            with purpose("the metrics that only some ranks have logged", "metrics"):
                dist.all_gather_object(gathered, partial, share_over)
        self._borrowed = private.active_metrics(self._trainer), [each for part in gathered for each in part]

    def _begin_batch(self, begin: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._read_all()
        self._posted = {key: posted for key, posted in self._posted.items() if posted.of_epoch}
        self._borrowed = None, []
        self._vote.begin_batch()
        begin(*args, **kwargs)

    @torch.compiler.disable
    def _log(self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        if options["sync_dist"] and not options["rank_zero_only"]:
            if name not in self.lines:
                self.lines[name] = users_call()[0]
            if options["sync_dist_group"] in (None, dist.group.WORLD):
                options["sync_dist_fn"] = _keep_local
            else:
                options["sync_dist_fn"] = _in_group(name)
        log(hook, name, value, **options)

    def _update(self, results: Any, update: Callable[..., None], key: str, value: Any, size: int) -> None:
        update(key, value, size)
        if _is_ours(results[key]) and results[key].meta.on_step:
            self._post(results, key, False, value, 1)

    def _metrics(self, results: Any, collect: Callable[[bool], Any], on_step: bool) -> Any:
        for key, metric in () if on_step else sorted(results.valid_items(), key=_order_of_computing):
            if not metric.meta.on_epoch or private.is_computed(metric):
                continue
            if _is_ours(metric):
                self._post(results, key, True, metric.value, getattr(metric, "cumulated_batch_size", 1))
            elif not metric.is_tensor:
                with purpose(f"the metric {metric.meta.name!r}"):
                    metric.compute()
        self._read_all()
        outputs = collect(on_step)
        if results is self._borrowed[0] and not on_step:
            for name, logged_name, is_logged, value in self._borrowed[1]:
                tensor = torch.tensor(value, device=self._trainer.strategy.root_device)
                outputs["callback"] |= {name: tensor, logged_name: tensor}
                outputs["log"] |= {logged_name: tensor} if is_logged else {}
        return outputs

    def _post(self, results: Any, key: str, of_epoch: bool, value: torch.Tensor, weight: Any) -> None:
        loader = results[key].meta.dataloader_idx
        ticket = self._vote.post_metric(key, of_epoch, loader, value.item(), float(weight))
        self._posted[key, of_epoch] = _Posted(results, key, of_epoch, ticket)

    def _read_all(self) -> None:
        for posted in self._posted.values():
            if not posted.is_read:
                self._read(posted)

    def _read(self, posted: _Posted) -> float:
        metric = posted.results[posted.key]
        value, posted.is_whole = self._vote.read_metric(posted.ticket, posted.key, metric.meta.sync.op)
        posted.is_read = True
        private.set_synced(metric, metric.value.new_full((), value), of_epoch=posted.of_epoch)
        return value


def _keep_local(value: torch.Tensor, **_: Any) -> torch.Tensor:
    return value


def _is_ours(metric: Any) -> bool:
    return metric.is_tensor and metric.meta.sync.fn is _keep_local


def _order_of_computing(item: tuple[str, Any]) -> tuple[bool, str]:
    """torchmetrics syncs by position, so all ranks need one order.

    Rank 0's progress bar computes what is there in the midst of a training epoch's last hooks. So what those
    log must come last, and as it was logged.
    """
    key, metric = item
    return metric.meta.fx.endswith("epoch_end"), "" if metric.meta.fx == "on_train_epoch_end" else key


@functools.cache  # Lightning wants the same function each time that a metric is logged
def _in_group(name: str) -> Callable[..., torch.Tensor]:
    """Over a group of the program's, metrics go by position. Names are compared, and counts not rounded."""

    def sync(value: torch.Tensor, reduce_op: str, group: dist.ProcessGroup) -> torch.Tensor:
        value = value if value.is_floating_point() else value.float()
        with purpose(f"the synced metric {name!r}", name):
            dist.all_reduce(value, getattr(dist.ReduceOp, reduce_op.replace("mean", "sum").upper()), group)
        return value / group.size() if reduce_op == "mean" else value

    return sync
