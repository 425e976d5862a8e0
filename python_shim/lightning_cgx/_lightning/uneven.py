"""The part of CgxStrategy that takes the arguments for uneven work, for the Trainer and Fabric alike."""

import math
import numbers
import os
from typing import Any

import torch

from lightning_cgx._backend.arguments import check_type
from lightning_cgx._lightning import private


class Uneven(private.StrategyBase):
    _given_weight: float | None = None

    def __init__(
        self,
        *,
        global_batch_size: int | None = None,
        balance: bool = False,
        exact_evaluation: bool = False,
        rescue_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """Takes these arguments.

        Args:
            global_batch_size: The samples in one training batch of all ranks together. It replaces the
                loader's batch size.
            balance: With global_batch_size, faster ranks get more of each batch.
            exact_evaluation: Validation and test see each sample once, with no padding.
            rescue_dir: A fault or SIGTERM saves the last whole step there, and the next start goes on.
        """
        check_type("global_batch_size", global_batch_size, int, optional=True)
        check_type("balance", balance, bool)
        check_type("exact_evaluation", exact_evaluation, bool)
        if not isinstance(rescue_dir, os.PathLike):
            check_type("rescue_dir", rescue_dir, str, optional=True)
        if global_batch_size is not None and global_batch_size < 1:
            raise ValueError(f"global_batch_size must be at least 1, got {global_batch_size}")
        if balance and global_batch_size is None:
            raise ValueError("balance=True divides a global batch among the ranks. Add global_batch_size")
        if rescue_dir is not None and (not str(rescue_dir).strip() or "://" in str(rescue_dir)):
            raise ValueError(f"rescue_dir must be a directory on a mounted file system, got {rescue_dir!r}")
        self._global_batch_size = global_batch_size and int(global_batch_size)
        self._balances, self._evaluates_exactly = balance, exact_evaluation
        self._rescue_dir = rescue_dir and os.path.abspath(os.path.expanduser(rescue_dir))
        super().__init__(**kwargs)

    @torch.compiler.disable
    def set_batch_weight(self, weight: float | torch.Tensor) -> None:
        """Says how much the mean loss of this rank's batch counts, such as its number of tokens.

        Call it on every rank, before the backward pass. The step then takes the true mean over all ranks and
        accumulated batches. 0 leaves the batch out.
        """
        number = weight.item() if isinstance(weight, torch.Tensor) and weight.numel() == 1 else weight
        if not isinstance(number, numbers.Real):
            raise TypeError(f"set_batch_weight takes one number, got {weight!r}")
        if not 0 <= float(number) < math.inf:
            raise ValueError(f"set_batch_weight takes a finite number that is 0 or more, got {number}")
        self._given_weight = float(number)

    def _weight(self, share: int | None) -> float | None:
        """`share` is the batch's samples under global_batch_size, 0 for a stand-in, or else None."""
        return share if share == 0 or self._given_weight is None else self._given_weight
