"""Scales what one step has added to the gradients."""

from collections.abc import Sequence

import torch

from lightning_cgx._torch.model import Model

Factor = float | torch.Tensor


class Gradients:
    def __init__(self, models: Sequence[Model] = ()) -> None:
        self.models = models
        self.factor: Factor | None = None  # by which they stand scaled, once they have been averaged
        self._leftovers: dict[torch.Tensor, torch.Tensor | None] = {}

    def are_there(self) -> bool:
        return any(each.grad is not None for model in self.models for each in model.trained)

    def note_leftovers(self, *, keeps: bool) -> None:
        """A program's step may find gradients that are not its own. Only if it `keeps` them can it scale."""
        found = (
            (each, each.grad) for model in self.models for each in model.trained if each.grad is not None
        )
        self._leftovers = {each: gradient.clone() if keeps else None for each, gradient in found}

    @torch.no_grad()
    def scale(self, factor: Factor) -> None:
        if any(each is None for each in self._leftovers.values()):
            raise RuntimeError("Only some ranks have called set_batch_weight. Call it on every rank")
        parameters = {each for model in self.models for each in model.trained if each.requires_grad}
        gradients = {each: each.grad for each in parameters if each.grad is not None}
        if gradients:
            torch._foreach_mul_(list(gradients.values()), factor)
        for each in gradients.keys() & self._leftovers.keys():
            gradients[each].add_(self._leftovers[each] * (1 - factor))  # type: ignore[operator]


def forget_step(scaler: torch.amp.GradScaler) -> None:
    """It would refuse to unscale the gradients of a step that is taken again."""
    vars(scaler).get("_per_optimizer_states", {}).clear()
