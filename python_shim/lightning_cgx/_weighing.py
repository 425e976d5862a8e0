"""Applies the C++ Weights to backward passes, so that a step's gradient is the true mean over its batches."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from lightning_cgx._torch import ddp


class _NoBatchError(Exception):
    """Leaves an optimizer's step from within its closure."""


class Weighing:
    """All ranks must call `backward` and `step` alike."""

    def __init__(self, vote: Any, group: dist.ProcessGroup) -> None:
        """`vote` is over `group`, whose ranks average their gradients."""
        self.vote, self.group = vote, group
        self.native = torch.classes.cgx._Weights(vote)
        self.is_whole = True  # every rank had each batch of the latest step
        self._hooks: Sequence[Any] = ()  # of the models that this step trains; none between steps
        self._factor: float | None = None  # by which the step's gradients stand scaled
        self._leftovers: dict[torch.Tensor, torch.Tensor | None] = {}  # gradients from before the step
        self._has_no_batch = False

    def backward(
        self,
        run: Callable[[torch.Tensor], None],
        loss: torch.Tensor,
        hooks: Sequence[Any],
        weight: float | None,
        *,
        is_uneven: bool = True,
        accumulation: int | None = None,
        pace: float = 0,
    ) -> bool:
        """Has `run` make the pass, and returns whether it has averaged the gradients.

        `is_uneven` says that weights are to be expected. `accumulation` is given if Lightning drives the
        steps: it clears the gradients before each, and averages once.
        """
        if accumulation is None:
            self._follow_program(hooks, is_uneven)
        self._hooks = hooks
        # Unless there are weights, ranks may make different numbers of passes that are not synced.
        votes = is_uneven or any(hook.model().require_backward_grad_sync for hook in hooks)
        scale = self.native.weigh(weight, votes, pace)
        for hook in hooks:
            hook.has_reduced = False
            hook.work = (hook.work or 0) + (1 if weight is None else weight)
        with contextlib.ExitStack() as stack:
            for parameter in self._parameters() if weight == 0 else ():
                stack.enter_context(parameter.register_hook(_discard))  # 0 times NaN would be NaN
            run(loss if scale == 1 else loss * scale)
        if not any(hook.has_reduced for hook in hooks):
            return False
        self._settle(accumulation)
        if accumulation:
            self._end_step()
        return True

    def step(self, run: Callable[[Any], Any], closure: Callable[[], Any] | None) -> Any:
        """Has `run` take the optimizer's step with a closure, unless no rank had a batch."""

        def checked() -> Any:
            loss = closure() if closure else None
            if self._has_no_batch:
                raise _NoBatchError
            return loss

        result = None
        with contextlib.suppress(_NoBatchError):
            result = run(checked if closure else checked())
        self._end_step()
        return result

    def _follow_program(self, hooks: Sequence[Any], is_uneven: bool) -> None:
        """A program's step may average several times, and may find gradients that are not its own."""
        if hooks == self._hooks and any(each.grad is not None for each in self._parameters()):
            self._scale(1 / (self._factor or 1))
            self._factor = None
            return
        self._end_step()
        self._hooks = hooks
        found = [each for each in self._parameters() if each.grad is not None]
        self._leftovers = {each: each.grad.clone() if is_uneven else None for each in found}

    def _settle(self, accumulation: int | None) -> None:
        self._factor, first_rank, self.is_whole = self.native.settle(accumulation)
        self._has_no_batch = self._factor == 0
        self._scale(self._factor or 1)
        for hook in self._hooks:
            hook.has_reduced = False
            if first_rank > 0:  # DDP would replace what batch norm has learnt with rank 0's old statistics
                ddp.sync_buffers_now(hook.model(), first_rank)

    def _end_step(self) -> None:
        self.native.end_step()
        self._hooks, self._factor, self._leftovers = (), None, {}

    @torch.no_grad()
    def _scale(self, factor: float) -> None:
        """Scales what this step has added to the gradients."""
        if factor == 1:
            return
        if any(hook.model().process_group.size() != self.group.size() for hook in self._hooks):
            raise RuntimeError("Uneven batches need DDP to average over all ranks. Remove its process_group")
        if any(leftover is None for leftover in self._leftovers.values()):
            raise RuntimeError("Only some ranks have called set_batch_weight. Call it on every rank")
        parameters = [each for each in self._parameters() if each.grad is not None]
        if parameters:
            torch._foreach_mul_([each.grad for each in parameters], factor)
        for each in parameters:
            if each in self._leftovers:
                each.grad.add_(self._leftovers[each], alpha=1 - factor)

    def _parameters(self) -> list[Any]:
        found = (each for hook in self._hooks for each in hook.model().parameters() if each.requires_grad)
        return list(dict.fromkeys(found))


def _discard(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
