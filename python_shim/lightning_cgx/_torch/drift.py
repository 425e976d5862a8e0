"""Shows the C++ DriftCheck a model's parameters and batches."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed import DistBackendError
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_cgx._own_group import cgx_group
from lightning_cgx._torch import ddp


class Drift:
    """Compares one model's replicas. All ranks must call `end_step` and `compare` alike."""

    def __init__(
        self,
        model: DistributedDataParallel,
        reduced: Container[int],
        find_optimizers: weakref.WeakMethod[Callable[[], Iterable[Optimizer]]],
    ) -> None:
        """`reduced` has the ids of the parameters whose gradients DDP reduces, and is kept up to date."""
        self._model, self._reduced, self._find_optimizers = weakref.ref(model), reduced, find_optimizers
        processor = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        if model.device.type == "cuda":
            processor = torch.cuda.get_device_name(model.device)
        group = cgx_group(model.process_group).boxed()
        self.is_found = False
        self.native = torch.classes.cgx._DriftCheck(group, processor, self._parameters(model))

    def see_batch(self, batch: Any) -> None:
        if self.native.is_due():
            self.native.see_batch(list(_tensors_in(batch)))

    def end_step(self) -> None:
        """Starts a comparison if one is due. Its verdict comes a step later, so nothing waits for it."""
        self._finish()
        if self.native.count_step():
            self._start("after a step")

    def compare(self, occasion: str) -> None:
        self._finish()
        self._start(occasion)
        self._finish()

    def _start(self, occasion: str) -> None:
        # Under join() a rank misses steps of its optimizer, as the program has asked.
        if (model := self._model()) is not None and not ddp.has_joined(model):
            self.native.start(self._parameters(model), occasion)

    def _finish(self) -> None:
        try:
            warning = self.native.finish()
        except RuntimeError as error:
            self.is_found = not isinstance(error, DistBackendError)
            raise
        if warning:
            warnings.warn(warning, stacklevel=1)

    def _parameters(self, model: DistributedDataParallel) -> list[tuple[str, torch.Tensor, float, bool]]:
        rates: dict[int, float] = {}
        optimizers = find() if (find := self._find_optimizers()) else ()
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            rates |= dict.fromkeys(map(id, group["params"]), float(group.get("lr") or 0))
        return [
            (name, parameter, rates.get(id(parameter), 0.0), id(parameter) in self._reduced)
            for name, parameter in model.module.named_parameters()
            if name not in model.parameters_to_ignore
            and (parameter.requires_grad or id(parameter) in self._reduced)
        ]


def _tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping):
        yield from _tensors_in(list(batch.values()))
    elif dataclasses.is_dataclass(batch):
        yield from _tensors_in([getattr(batch, field.name, None) for field in dataclasses.fields(batch)])
    elif isinstance(batch, list | tuple):
        for part in batch:
            yield from _tensors_in(part)
