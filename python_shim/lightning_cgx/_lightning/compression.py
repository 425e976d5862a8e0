"""The half of CgxStrategy that compresses gradients."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from lightning_cgx import _backend
from lightning_cgx._hook import GradientCompression

if TYPE_CHECKING:
    _Base = Any  # the flavour's class, which follows the mixin in the list of bases
else:
    _Base = object


class _Compression(_Base):
    def __init__(
        self,
        *,
        bits: int | None = None,
        codec: str = "hadamard",
        block_size: int | None = None,
        layer_min_size: int = 1024,
        layers: Mapping[str, int] | None = None,
        transport: str = "auto",
        **kwargs: Any,
    ) -> None:
        self._compression = GradientCompression(
            bits=bits,
            codec=codec,
            block_size=block_size,
            layer_min_size=layer_min_size,
            layers=layers,
            transport=transport,
        )
        super().__init__(**kwargs)

    def stats(self) -> dict[str, Any]:
        """Returns the steps taken, the gradient bytes before and after packing, and bits per parameter."""
        return self._compression.stats()

    def setup_environment(self) -> None:
        super().setup_environment()
        torch.ops.cgx._keep_plain_calls_exact()  # metrics are never compressed, whatever the variables say

    def _get_process_group_backend(self) -> str:
        return self._process_group_backend or _backend.NAME


class TrainerCompression(_Compression):
    def _register_ddp_hooks(self) -> None:
        self._compression._attach(self.model, self.lightning_module.named_parameters())


class FabricCompression(_Compression):
    def setup_module(self, module: torch.nn.Module) -> Any:
        model = super().setup_module(module)
        self._compression._attach(model, module.named_parameters())
        return model
