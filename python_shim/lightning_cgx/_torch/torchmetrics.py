"""Makes torchmetrics right where ranks have different numbers of batches. Its private names are all here."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_cgx._backend.purpose import purpose
from lightning_cgx._formats import TorchmetricsStates as States

_T = TypeVar("_T")

# Lightning keeps each logged value in a Metric of its own, and those are the caller's concern.
_FRAMEWORKS = ("lightning", "pytorch_lightning")
_MOST_VALUES = 4096


@dataclasses.dataclass
class _Held:
    """A metric that works on copies of its states. The originals keep what they share with other metrics."""

    metric: nn.Module
    attributes: dict[str, object]
    has_synced: bool = False


_held: dict[int, _Held] = {}  # by the metric's id


def metrics_in(root: nn.Module) -> dict[str, Metric]:
    return {name: each for name, each in root.named_modules() if isinstance(each, Metric)}


def states_of(metrics: Mapping[str, Metric]) -> States:
    """Returns copies, of those metrics that have been updated."""
    return {
        name: {key: _copy(key, getattr(each, key)) for key in (*each._defaults, "_update_count")}
        for name, each in metrics.items()
        if each._update_count
    }


def few_sums(states: States) -> States:
    """Leaves out the metrics that keep lists or large tensors."""

    def is_small(state: object) -> bool:
        return state.numel() <= _MOST_VALUES if isinstance(state, torch.Tensor) else isinstance(state, int)

    return {name: each for name, each in states.items() if all(map(is_small, each.values()))}


def restore(metrics: Mapping[str, Metric], states: States) -> None:
    """Takes what `states_of` has returned. A tensor may have become numbers, or be on the CPU."""
    for name in metrics.keys() & states.keys():
        metric = metrics[name]
        for key, value in states[name].items():
            if isinstance(old := getattr(metric, key), torch.Tensor):
                value = value.to(old.device, copy=True) if torch.is_tensor(value) else old.new_tensor(value)
            elif isinstance(value, list):
                device = "cpu" if metric.compute_on_cpu else metric.device
                value = [each.to(device) if torch.is_tensor(each) else each for each in value]
            setattr(metric, key, value)


@contextlib.contextmanager
def unchanged(root: nn.Module, others: Iterable[Metric] = ()) -> Iterator[None]:
    """Undoes all that happens within to the metrics of `root`, to `others`, and to any that is updated."""
    own: list[_Held] = []

    def hold(metric: nn.Module) -> None:
        if id(metric) not in _held and type(metric).__module__.partition(".")[0] not in _FRAMEWORKS:
            own.append(_held.setdefault(id(metric), _Held(metric, dict(vars(metric)))))
            vars(metric).update({name: _copy(name, value) for name, value in vars(metric).items()})

    def set_attribute(assign: Callable[..., None], metric: Metric, name: str, value: object) -> None:
        """update(), forward() and reset() each set one of these before they change a state in place."""
        states = vars(metric).get("_defaults")  # which a metric lacks while it is being made
        if states is not None and (name in ("_computed", "_update_count") or name in states):
            hold(metric)
        assign(metric, name, value)

    def update_all(
        update: Callable[..., None], metrics: nn.Module, /, *args: object, **kwargs: object
    ) -> None:
        hold_all(metrics)
        update(metrics, *args, **kwargs)

    def hold_all(module: nn.Module) -> None:
        for each in module.modules():
            if isinstance(each, Metric | MetricCollection):
                hold(each)

    try:
        for module in root, *others:
            hold_all(module)
        with _wrapped(Metric, "__setattr__", set_attribute), _wrapped(MetricCollection, "update", update_all):
            yield
    finally:
        _release(own)


def _copy(name: str, value: object) -> object:
    if name in ("_buffers", "_groups") and isinstance(value, dict):
        return {key: _copy("", each) for key, each in value.items()}
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, list) else value


def _release(own: list[_Held]) -> None:
    for held in own:
        attributes = vars(_held.pop(id(held.metric)).metric)
        # A rank with a cached result makes no collective, so its cache must follow the others'.
        if (result := attributes.get("_computed")) is not held.attributes.get("_computed"):
            held.attributes["_computed"] = result if held.has_synced else None
        attributes.clear()
        attributes.update(held.attributes)


@contextlib.contextmanager
def syncing_any_lengths() -> Iterator[None]:
    """Lets metrics sync whatever each rank has seen, even nothing. torchmetrics needs alike states."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_wrapped(Metric, "_sync_dist", _sync))
        with contextlib.suppress(ImportError, KeyError):  # before 1.0 it did not sync masks
            from torchmetrics.detection.mean_ap import MeanAveragePrecision

            stack.enter_context(
                _replaced(MeanAveragePrecision, "_gather_tuple_list", staticmethod(_gather_list))
            )
        yield


@functools.cache
def sync_any_lengths_from_now_on() -> contextlib.ExitStack:
    """For a Fabric, whose run has no end."""
    stack = contextlib.ExitStack()
    stack.enter_context(syncing_any_lengths())
    return stack


def _sync(
    sync: Callable[..., None],
    metric: Metric,
    dist_sync_fn: Callable[..., object] = gather_all_tensors,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """torchmetrics has put the rank's own states aside by now."""
    states, reductions = vars(metric), metric._reductions
    if (held := _held.get(id(metric))) and metric._should_unsync:  # which it does not within forward()
        held.has_synced = True
        states.update({name: _copy(name, held.attributes[name]) for name in reductions})
    if dist_sync_fn is not gather_all_tensors or not reductions:
        return sync(metric, dist_sync_fn, process_group)

    # torchmetrics would gather these element by element, so they travel whole. Other states send their form.
    lists = [
        name for name in reductions if isinstance(states[name], list) and reductions[name] is not dim_zero_cat
    ]
    own = {name: _pack(states[name]) if name in lists else _form(states[name]) for name in reductions}
    with purpose(f"the metric {type(metric).__name__}"):
        everyones = _gather(own, process_group or metric.process_group)
    left = dict(reductions)
    for name, reduce in reductions.items():
        if not (parts := _interleave([each[name] for each in everyones])):
            continue
        if name in lists:
            elements = [tensor.to(device) for tensor, device in parts]
            states[name] = reduce(elements) if callable(reduce) else elements
            del left[name]
        else:
            states[name] = _conform(states[name], parts)
    with _replaced(metric, "_reductions", left):
        return sync(metric, dist_sync_fn, process_group)


_Packed = list[tuple[torch.Tensor, str]]  # each with its type of device


def _pack(state: list[object]) -> _Packed:
    tensors = (each.detach() for each in state if isinstance(each, torch.Tensor))
    return [(each.to("cpu", copy=True), each.device.type) for each in tensors]  # a view would send its base


def _form(state: torch.Tensor | list[torch.Tensor]) -> _Packed:
    tensors = state[:1] if isinstance(state, list) else [state]
    return [(torch.empty_like(each, device="meta"), each.device.type) for each in tensors]


def _conform(state: torch.Tensor | list[torch.Tensor], forms: _Packed) -> torch.Tensor | list[torch.Tensor]:
    """A state gets its shape and dtype from the samples, so a rank that had none takes the others'."""
    like, device = max(forms, key=lambda form: form[0].dim())
    dtype = functools.reduce(torch.promote_types, (form.dtype for form, _ in forms))
    if isinstance(state, list):
        return [(dim_zero_cat(state) if state else torch.empty(0, *like.shape[1:], device=device)).to(dtype)]
    return (state if state.dim() else state.expand(like.shape)).to(dtype)


def _gather_list(own: list[_T], process_group: dist.ProcessGroup | None = None) -> list[_T]:
    return _interleave(_gather(own, process_group))


def _gather(own: _T, group: dist.ProcessGroup | None) -> list[_T]:
    everyones = [own] * dist.get_world_size(group)
    dist.all_gather_object(everyones, own, group)
    return everyones


def _interleave(lists: Sequence[Sequence[_T]]) -> list[_T]:
    """In torchmetrics' order, which undoes a DistributedSampler's."""
    return [each[index] for index in range(max(map(len, lists))) for each in lists if index < len(each)]


def _wrapped(
    owner: type, name: str, wrapper: Callable[..., object]
) -> contextlib.AbstractContextManager[None]:
    method = getattr(owner, name)
    return _replaced(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
