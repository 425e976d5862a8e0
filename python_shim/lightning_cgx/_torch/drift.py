"""Shows the C++ DriftCheck a model's parameters and batches."""

import warnings
import weakref
from collections.abc import Callable

import torch

from lightning_cgx._compression import Compression
from lightning_cgx._team import Subteam
from lightning_cgx._torch.batches import tensors_in

# Each has its name, and whether its gradient is averaged.
Compared = list[tuple[str, torch.Tensor, bool]]


class Drift:
    """Compares one model's replicas. All ranks must call `end_step` and `compare` alike."""

    def __init__(
        self,
        ranks: Subteam,
        compared: weakref.WeakMethod[Callable[[], Compared]],
        compression: Compression,
    ) -> None:
        self._compared, self._compression = compared, compression
        rows = self._rows()
        processor = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        if rows and rows[0][1].is_cuda:
            processor = torch.cuda.get_device_name(rows[0][1].device)
        self.native = torch.classes.cgx._DriftCheck(ranks.native, processor, rows)

    def see_batch(self, batch: object) -> None:
        if self.native.is_due():
            self.native.see_batch(tensors_in(batch))

    def end_step(self) -> None:
        """Starts a comparison if one is due. Its verdict comes a step later, so nothing waits for it."""
        if warning := self.native.finish():
            warnings.warn(warning, stacklevel=1)
        if self.native.count_step():
            self._start("after a step")

    def compare(self, occasion: str) -> None:
        earlier = self.native.finish()
        self._start(occasion)
        if warning := self.native.finish() or earlier:
            warnings.warn(warning, stacklevel=1)

    def _start(self, occasion: str) -> None:
        if rows := self._rows():
            self.native.start(rows, occasion)

    def _rows(self) -> list[tuple[str, torch.Tensor, float, bool]]:
        rates: dict[torch.Tensor, float] = {}
        for optimizer in self._compression._find_optimizers():
            for group in optimizer.param_groups:
                rates |= dict.fromkeys(group["params"], float(group.get("lr") or 0))
        compared = find() if (find := self._compared()) else []
        return [(name, local(each), rates.get(each, 0.0), is_reduced) for name, each, is_reduced in compared]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's values of a tensor that may be sharded."""
    return getattr(tensor.detach(), "_local_tensor", tensor.detach())
