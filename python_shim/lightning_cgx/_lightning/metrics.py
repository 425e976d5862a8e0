"""Syncs the metrics that are logged with sync_dist=True by name, where Lightning would by position."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from lightning_cgx._backend.purpose import purpose, users_call
from lightning_cgx._lightning import private
from lightning_cgx._torch.patches import Patches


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

    def __init__(self, trainer: Any, vote: Any, group: dist.ProcessGroup, patches: Patches) -> None:
        self.lines: dict[str, str] = {}  # where each was first logged
        self.share: int | None = None  # the samples of this rank's training batch, if that is known
        self._trainer, self._vote, self._group = trainer, vote, group
        self._ticket = 0  # of this batch
        self._calls: dict[tuple[bool, str, str], dict[str, Any]] = {}  # for `adopt`
        self._posted: dict[tuple[str, bool], _Posted] = {}
        self._borrowed: tuple[Any, list[tuple[str, str, bool, float]]] = None, []
        patches.wrap(trainer, private.BEGIN_BATCH_OF_METRICS, self._begin_batch)
        for results in private.metric_collections(trainer):
            patches.wrap(results, "log", functools.partial(self._log, results))
            patches.wrap(results, "update_metrics", functools.partial(self._update, results))
            patches.wrap(results, "metrics", functools.partial(self._metrics, results))

    def move_to(self, vote: Any, group: dist.ProcessGroup) -> None:
        """Syncs over other ranks from now on."""
        self._read_all()
        self._vote, self._group = vote, group

    def lacks_ranks(self) -> bool:
        """Whether some other rank may not have one of this epoch's metrics."""
        self._trainer.callback_metrics  # noqa: B018 - posts and reads them
        return any(posted.of_epoch and not posted.is_whole for posted in self._posted.values())

    def adopt(self) -> None:
        """Gives a rank without batches the metrics that the others have logged. This is a collective."""
        self._vote.poll("before metrics are shared", 0, True)  # evens out the posts
        results = private.active_metrics(self._trainer)
        own = {call: options for call, options in self._calls.items() if call[0] == results.training}
        calls = {call: options for part in self._gather(own) for call, options in part.items()}
        module = self._trainer.lightning_module
        for (_, hook, name), options in calls.items():
            if (metric := results.get(f"{hook}.{name}")) is None or metric.has_reset:
                attribute = options["metric_attribute"]
                value = (
                    module.get_submodule(attribute) if attribute else torch.zeros((), device=module.device)
                )
                with Patches() as patches:
                    patches.wrap(results, "update_metrics", lambda *_: None)
                    results.log(hook, name, value, **options | {"batch_size": 0})
                metric = results[f"{hook}.{name}"]
                metric.forward(value if attribute else _neutral(metric, value), 0)
                metric.has_reset = False

    def follow_batch(self) -> None:
        """Has a rank that had no batch read what the others have logged for it."""
        results = private.active_metrics(self._trainer)
        for key, metric in results.valid_items():
            if _is_ours(metric) and metric.meta.on_step and metric.meta.fx == "training_step":
                self._posted.setdefault((key, False), _Posted(results, key, False, self._ticket))

    def end_epoch(self, *, shares: bool) -> None:
        """Call this once all ranks have posted. If they share, each rank gets the metrics that it lacks."""
        partial = []
        for posted in self._posted.values():
            if posted.of_epoch and not posted.is_whole:
                value = self._read(posted)
                metric = posted.results[posted.key]
                partial.append((*private.epoch_names(posted.results, metric), metric.meta.logger, value))
        self._posted.clear()
        gathered = self._gather(partial) if shares else []
        self._borrowed = private.active_metrics(self._trainer), [each for part in gathered for each in part]

    def _gather(self, own: Any) -> list[Any]:
        gathered: list[Any] = [None] * self._group.size()
        with purpose("the metrics that only some ranks have logged", "metrics"):
            dist.all_gather_object(gathered, own, self._group)
        return gathered

    def _begin_batch(self, begin: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._read_all()
        self._posted = {key: posted for key, posted in self._posted.items() if posted.of_epoch}
        self._borrowed = None, []
        self._vote.begin_batch()
        self._ticket = self._vote.ticket_of_batch()
        begin(*args, **kwargs)

    @torch.compiler.disable
    def _log(self, results: Any, log: Any, hook: str, name: str, value: Any, **options: Any) -> None:
        is_tensor = isinstance(value, torch.Tensor)
        if options["sync_dist"] and not options["rank_zero_only"]:
            if name not in self.lines:
                self.lines[name] = users_call()[0]
            if options["sync_dist_group"] in (None, dist.group.WORLD):
                options["sync_dist_fn"] = _keep_local
            else:
                options["sync_dist_fn"] = _in_group(name)
        elif is_tensor and self.share == 0 and hook == "training_step":
            return
        is_shared = options["sync_dist_fn"] is _keep_local if is_tensor else options["metric_attribute"]
        if is_shared and hook.endswith("step") and not options["sync_dist_group"]:
            sync = _keep_local if is_tensor else None
            self._calls[results.training, hook, name] = options | {"sync_dist_fn": sync, "batch_size": None}
        log(hook, name, value, **options)

    def _update(self, results: Any, update: Callable[..., None], key: str, value: Any, size: int) -> None:
        metric = results[key]
        share = 1 if self.share is None or not results.training or results.batch is None else self.share
        if _is_ours(metric) and share == 0:
            value, size = _neutral(metric, value), 0
        update(key, value, size)
        if _is_ours(metric) and metric.meta.on_step:
            factor = share if metric.meta.sync.op == "mean" else 1
            self._post(results, key, False, value.item() * factor, share)

    def _metrics(self, results: Any, collect: Callable[[bool], Any], on_step: bool) -> Any:
        for key, metric in () if on_step else sorted(results.valid_items(), key=_order_of_computing):
            if not metric.meta.on_epoch or private.is_computed(metric):
                continue
            if _is_ours(metric):
                self._post(
                    results, key, True, metric.value.item(), getattr(metric, "cumulated_batch_size", 1)
                )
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

    def _post(self, results: Any, key: str, of_epoch: bool, value: float, weight: Any) -> None:
        loader = results[key].meta.dataloader_idx
        ticket = self._vote.post_metric(key, of_epoch, loader, value, float(weight))
        self._posted[key, of_epoch] = _Posted(results, key, of_epoch, ticket)

    def _read_all(self) -> None:
        for posted in self._posted.values():
            if not posted.is_read:
                self._read(posted)

    def _read(self, posted: _Posted) -> float:
        metric = posted.results[posted.key]
        value, posted.is_whole = self._vote.read_metric(posted.ticket, posted.key, metric.meta.sync.op)
        posted.is_read = True
        if value is None and posted.of_epoch:
            value = math.nan
        synced = None if value is None else metric.value.new_full((), value)
        private.set_synced(metric, synced, of_epoch=posted.of_epoch)
        return value


def _keep_local(value: torch.Tensor, **_: Any) -> torch.Tensor:
    return value


def _neutral(metric: Any, like: torch.Tensor) -> torch.Tensor:
    """Returns the value that changes nothing when it is logged for no samples."""
    return like.new_full(
        (), {"min": math.inf, "max": -math.inf}.get(metric.meta.sync.op, 0), dtype=torch.float
    )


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
