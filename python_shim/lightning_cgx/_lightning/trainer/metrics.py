"""Syncs the metrics that are logged with sync_dist=True by name, where Lightning would by position."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torchmetrics import Metric

from lightning_cgx._backend.native import Native
from lightning_cgx._backend.purpose import purpose
from lightning_cgx._formats import Call, Metrics
from lightning_cgx._lightning import private
from lightning_cgx._lightning.hints import Trainer
from lightning_cgx._lightning.private import Logged, Results
from lightning_cgx._run import Run
from lightning_cgx._torch import torchmetrics
from lightning_cgx._torch.awaited import Awaited
from lightning_cgx._torch.patches import Patches, lookup

# A note's stage grows with the loader and then with the batch. An epoch's values come after both.
_EPOCH = 1 << 30
_NEUTRAL = {"min": math.inf, "max": -math.inf}


class SyncedMetrics:
    """Posts each synced value when Lightning would reduce it, and waits for it only when it is read."""

    def __init__(self, trainer: Trainer, run: Run, patches: Patches) -> None:
        self._trainer, self._run = trainer, run
        # A program's own `reduce` is left to sync its metrics.
        self._is_ours = type(trainer.strategy).reduce.__module__.startswith(
            ("lightning.", "pytorch_lightning.")
        )
        self._stage = 0
        self._calls: dict[tuple[bool, str], Call] = {}  # by whether it is of training, and its key
        self._of_batch: dict[str, tuple[torch.Tensor, int]] = {}  # with their weights
        self._unread: dict[tuple[str, bool], tuple[Logged, Native]] = {}  # by key, and if of an epoch
        self._awaited: dict[str, Awaited] = {}
        # The values of each loader, if there are several: a rank without batches in one never sees its end.
        self._of_loaders: dict[tuple[str, str], tuple[float, bool]] = {}  # with whether it goes to the logger
        self._borrowed: dict[tuple[str, str], tuple[float, bool]] = {}  # those of them that only others have
        self._is_imitating = False
        for results in private.metric_collections(trainer):
            patches.wrap(results, "log", functools.partial(self._log, results))
            patches.wrap(results, "update_metrics", functools.partial(self._update, results))
            patches.wrap(results, "metrics", functools.partial(self._metrics, results))

    def close(self) -> None:
        for each in self._awaited.values():
            each.settle()

    def begin_evaluation(self) -> None:
        self._of_loaders, self._borrowed = {}, {}

    def begin_batch(self, loader: int, number: int) -> None:
        self._stage, self._of_batch = loader * 2 * _EPOCH + number, {}

    def note_those_of_epoch(self) -> None:
        for key, _ in self._shared(of_epoch=True):
            self._run.step.note_metric(key)
        for name, _ in self._of_loaders | self._borrowed:
            self._run.step.note_metric(name)

    def align(self, *, of_epoch: bool) -> None:
        """A collective that gives each rank the metrics that only others have logged, and syncs all anew."""
        results, run = lookup(self._trainer, private.ACTIVE_METRICS), self._run
        own = {key: self._calls[results.training, key] for key, _ in self._shared(of_epoch=of_epoch)}
        what = "the metrics that only some ranks have logged"
        gathered = run.team.gather((own, self._of_loaders), what, within_host=run.is_apart)
        everyones = {names: value for _, each in gathered for names, value in each.items()}
        self._borrowed = {names: value for names, value in everyones.items() if names not in self._of_loaders}
        for key, call in {key: call for each, _ in gathered for key, call in each.items()}.items():
            if key not in own:
                self._imitate(results, call)
            if not results[key].is_tensor:
                continue
            if of_epoch:
                private.set_synced(results[key], None, of_epoch=True)
            else:
                self._post(
                    results[key], key, *self._of_batch.get(key, (results[key].value, 0)), of_epoch=False
                )

    def state(self, own: dict[str, Metric]) -> Metrics:
        """Returns what this rank has added to the metrics of the training epoch so far, and to `own`."""
        logged = {
            key: (self._calls[True, key], [getattr(metric, name) for name in _states_of(metric)])
            for key, metric in private.metric_collections(self._trainer)[0].valid_items()
            if metric.meta.on_epoch and (True, key) in self._calls
        }
        return {
            "logged": logged,
            "for callbacks": dict(lookup(self._trainer, private.CALLBACK_METRICS)),
            "torchmetrics": torchmetrics.states_of(own),
        }

    def restore(self, state: Metrics, *, is_within_epoch: bool) -> None:
        """Takes a `state` whose tensors have become numbers."""
        device, results = self._run.device, private.metric_collections(self._trainer)[0]
        known = {name: torch.tensor(value, device=device) for name, value in state["for callbacks"].items()}
        lookup(self._trainer, private.CALLBACK_METRICS).update(known)
        for key, (call, values) in state["logged"].items() if is_within_epoch else ():
            self._imitate(results, call)
            for name, value in zip(_states_of(results[key]), values, strict=True):
                setattr(results[key], name, getattr(results[key], name).new_tensor(value))

    def _shared(self, *, of_epoch: bool) -> Iterator[tuple[str, Logged]]:
        results = lookup(self._trainer, private.ACTIVE_METRICS)
        for key, metric in results.valid_items():
            is_shared = (results.training, key) in self._calls and (
                _is_synced(metric) or not metric.is_tensor
            )
            if is_shared and (metric.meta.on_epoch if of_epoch else key in self._of_batch):
                yield key, metric

    def _imitate(self, results: Results, call: Call) -> None:
        """Makes a metric known to Lightning, as logged for no samples."""
        (hook, name, options), module = call, self._trainer.lightning_module
        attribute = options["metric_attribute"]
        value = (
            module.get_submodule(str(attribute)) if attribute else torch.zeros((), device=self._run.device)
        )
        with Patches() as patches:
            patches.set(self, "_is_imitating", True)
            results.log(
                hook, name, value, **options, sync_dist_fn=self._trainer.strategy.reduce, batch_size=0
            )

    @torch.compiler.disable
    def _log(
        self,
        results: Results,
        log: Callable[..., None],
        hook: str,
        name: str,
        value: object,
        **options: object,
    ) -> None:
        group = options.get("sync_dist_group")
        if options["sync_dist"] and not options["rank_zero_only"] and self._is_ours:
            options["sync_dist_fn"] = _keep_local if group in (None, dist.group.WORLD) else _in_group(name)
        self._call = None if group else (hook, name, options)
        log(hook, name, value, **options)

    def _update(
        self, results: Results, update: Callable[..., None], key: str, value: torch.Tensor, size: int
    ) -> None:
        metric, run = results[key], self._run
        if self._call and (results.training, key) not in self._calls:
            hook, name, options = self._call
            plain = {each: options[each] for each in options.keys() - {"sync_dist_fn", "batch_size"}}
            self._calls[results.training, key] = hook, name, plain | {"reduce_fx": metric.meta.sync.op}
        is_void = self._is_imitating or run.share == 0
        if is_void and metric.is_tensor:
            # What a rank keeps to itself has no other value to show, if it has no sample at all.
            has_other = _is_synced(metric) or not (metric.has_reset or metric.update_count == 0)
            if self._is_imitating or has_other:
                value, size = value.new_full((), _NEUTRAL.get(metric.meta.sync.op, 0), dtype=torch.float), 0
            elif results.training:
                metric.has_reset = True
                return
        update(key, value, size)
        if is_void and metric.is_tensor and not _is_synced(metric):
            private.set_synced(metric, None, of_epoch=False)
        if metric.is_tensor and metric.meta.on_step and _is_synced(metric) and not self._is_imitating:
            if key not in self._of_batch:
                run.step.note_metric(key)
            self._of_batch[key] = value, 1 if run.share is None else run.share
            self._post(metric, key, *self._of_batch[key], of_epoch=False)

    def _metrics(
        self, results: Results, collect: Callable[[bool], dict[str, dict[str, torch.Tensor]]], on_step: bool
    ) -> object:
        for key, metric in () if on_step else sorted(results.valid_items(), key=_order_of_computing):
            if not metric.meta.on_epoch or private.is_computed(metric):
                continue
            if _is_synced(metric):
                weight = int(getattr(metric, "cumulated_batch_size", 1))
                self._post(metric, key, metric.value.double() / weight, weight, of_epoch=True)
            elif not metric.is_tensor or metric.meta.sync.group:  # nobody may wait for a note meanwhile
                with purpose(f"the metric {metric.meta.name!r}"):
                    metric.compute()
        while self._unread:
            (key, of_epoch), (metric, posted) = self._unread.popitem()
            like, read = metric.value, functools.partial(posted.reduce, metric.meta.sync.op)
            if of_epoch or like.is_cpu or posted.has_arrived():
                value = math.nan if (value := read()) is None and of_epoch else value
                synced = None if value is None else like.new_full((), value)
            else:  # Lightning collects the metrics after every batch, and seldom looks at them
                synced = self._awaited[key] = Awaited(like, read)
            private.set_synced(metric, synced, of_epoch=of_epoch)
            if of_epoch and metric.meta.dataloader_idx is not None:
                self._of_loaders[private.epoch_names(results, metric)] = value, metric.meta.logger
        outputs = collect(on_step)
        is_after_loaders = not (on_step or results.training) and results.dataloader_idx is None
        for names, (value, is_logged) in self._borrowed.items() if is_after_loaders else ():
            outputs["callback"] |= dict.fromkeys(
                names, tensor := torch.tensor(value, device=self._run.device)
            )
            outputs["log"] |= {names[1]: tensor} if is_logged else {}
        return outputs

    def _post(self, metric: Logged, key: str, value: torch.Tensor, weight: int, *, of_epoch: bool) -> None:
        loader, run = metric.meta.dataloader_idx, self._run
        stage = (_EPOCH if loader is None else loader) * 2 * _EPOCH + _EPOCH if of_epoch else self._stage
        posted = run.team.native.post_metric(key, stage, value.detach(), weight, run.is_apart)
        self._unread[key, of_epoch] = metric, posted


def _keep_local(value: torch.Tensor, **_: object) -> torch.Tensor:
    return value


def _is_synced(metric: Logged) -> bool:
    return metric.is_tensor and metric.meta.sync.fn is _keep_local


def _states_of(metric: Logged) -> list[str]:
    return [name for name in ("value", "cumulated_batch_size") if metric.is_tensor and hasattr(metric, name)]


def _order_of_computing(item: tuple[str, Logged]) -> tuple[bool, str]:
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
