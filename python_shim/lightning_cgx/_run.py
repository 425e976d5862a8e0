"""Holds the C++ Step and the models that it trains, and carries out its answers. See strategy/step/step.h."""

import contextlib
import enum
import numbers
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_cgx._backend.purpose import purpose
from lightning_cgx._compression import Compression, log
from lightning_cgx._formats import Entry
from lightning_cgx._team import Team
from lightning_cgx._torch import parameters, stand_in
from lightning_cgx._torch.apart import Apart
from lightning_cgx._torch.drift import local
from lightning_cgx._torch.gather import Gather
from lightning_cgx._torch.gradients import Factor, Gradients
from lightning_cgx._torch.loaders import GlobalBatches
from lightning_cgx._torch.model import Model

_ENTRY_VERSION = 3

Closure = Callable[[], object]
_T = TypeVar("_T")


class Logger(Protocol):
    def log_metrics(self, metrics: dict[str, float], step: int) -> None: ...


class Wish(enum.IntFlag):
    """As in strategy/step/record.h."""

    STOP = 1
    TERMINATE = 2
    REQUEUE = 4
    HAS_REQUEUED = 8
    VALIDATE = 16
    RESCUE = 32
    REGROUP = 64


class Moment(enum.IntEnum):
    """As Step::Moment."""

    AFTER_BATCH = 0
    BEFORE_VALIDATION = 1
    AFTER_EPOCH = 2


class _NoBatchError(Exception):
    """Leaves an optimizer's step from within its closure."""


def check_weight(weight: object) -> None:
    is_one = weight.numel() == 1 if isinstance(weight, torch.Tensor) else isinstance(weight, numbers.Real)
    if not is_one:
        raise TypeError(f"set_batch_weight takes one number, got {weight!r}")


class Run:
    """Serves a Trainer's run, a Fabric, or a model under register_hook. All ranks must call alike."""

    def __init__(self, compression: Compression, team: Team, device: torch.device) -> None:
        self.compression, self.native, self.options = compression, compression._native, compression._options
        self.team, self.device = team, device
        self.step = torch.classes.cgx._Step(self.team.native)
        options = self.options
        self.native.note_options(
            bool(options.global_batch_size), options.balance, options.sync_every, options.sync_warmup
        )
        self.models: list[Model] = []
        self.share: int | None = None  # the batch's samples under global_batch_size, or 0 for a stand-in
        self.is_apart = False  # in this batch
        self.may_lack_batches = False
        self.extra_weights: Callable[[], Iterable[torch.Tensor]] = tuple  # such as a callback's average
        self._balanced: tuple[GlobalBatches, int] | None = None  # with the number of this batch
        self._gradients = Gradients()
        # Where a weight is on a GPU: that of the batch, and the sum of those of the step.
        self._weight = self._load = self._no_load = torch.zeros((), device=device)
        self._device_weights = torch.classes.cgx._DeviceWeights()

    def add(self, model: Model) -> str:
        """Returns a summary of what will be sent."""
        self.models = [*self.living_models(), model]
        if self.options.sync_every > 1 and self.team.world.size() > 1:
            model.apart = Apart(model, self.team, self.options)
        return model.replica.summary()

    def living_models(self) -> list[Model]:
        return [each for each in self.models if each.reference() is not None]

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if parameters.has_sharded_state(optimizer):
            self.options.check("ZeroRedundancyOptimizer")
        self.compression._optimizers.append(weakref.ref(optimizer))

    def begin_batch(self, share: int | None, dealt: tuple[GlobalBatches, int] | None = None) -> None:
        """`dealt` has the batch's number among the global batches that it is a share of."""
        self.share, self._balanced = share, dealt if self.options.balance else None
        self.step.begin_batch(share)
        if self.options.sync_every > 1:
            self.set_apart(any(each.apart and each.apart.has_begun for each in self.models))

    def set_apart(self, is_apart: bool) -> None:
        self.is_apart = is_apart
        self.step.set_apart(is_apart)

    def weigh(self, weight: float | torch.Tensor) -> None:
        if isinstance(weight, torch.Tensor) and not weight.is_cpu and self.step.takes_weights_on_device():
            weight = weight.detach().reshape(()).float()
            self._device_weights.add(weight)
            self._weight = weight.nan_to_num(0, 0, 0).clamp(min=0)  # harmless until it is refused
            self.step.weigh(None)
        else:
            self.step.weigh(float(weight))

    def is_weighed(self) -> bool:
        return self.share is not None or self.step.expects_weights()

    def loss_for(
        self, loss: torch.Tensor | None, wrappers: Sequence[DistributedDataParallel]
    ) -> torch.Tensor:
        """Returns a loss in place of one that reaches no parameter, whose batch is skipped."""
        self.step.skip_batch(loss is not None and not loss.requires_grad and self.share != 0)
        losses = [stand_in.empty_loss(each, loss) for each in wrappers]
        return sum(losses[1:], losses[0])

    def backward(
        self,
        run: Callable[[torch.Tensor], object],
        loss: torch.Tensor,
        models: Sequence[Model],
        divisor: int | None,
    ) -> bool:
        """Has `run` make the pass, and returns whether it has averaged the gradients.

        `divisor` is the accumulation if Lightning drives the steps. It clears the gradients before each, and
        averages once.
        """
        if divisor is None:
            self._follow_program(models)
        gradients, averages = self._gradients, False
        gradients.models = models
        for model in models:
            averages |= model.begin_backward()
        pace = self.native.take_pace(self.share or 0) if self._balanced else 0
        scale, earlier, needs_device = self.step.before_backward(averages, pace)
        if earlier != 1:
            self._scale(earlier)
        if needs_device or scale == 0:
            with contextlib.ExitStack() as stack:
                for model in models:
                    stack.enter_context(
                        model.discarding_gradients(self._weight == 0 if needs_device else None)
                    )
                run(loss * (self._weight * scale if needs_device else scale))
            self._load = self._load + self._weight if needs_device else self._load
        else:
            run(loss if scale == 1 else loss * scale)
        has_averaged = False
        for model in models:
            has_averaged |= averages and model.has_reduced
        if has_averaged:
            self._take_mean(divisor)
        return has_averaged

    def commit(self, run: Callable[[Closure | None], _T], closure: Closure | None) -> _T | None:
        """Has `run` take the optimizer's step with a closure, unless no rank had a batch."""

        def checked() -> object:
            loss = closure() if closure else None
            if not self.step.may_commit():
                raise _NoBatchError
            return loss

        try:
            if closure is None:
                checked()
            result = run(checked if closure else None)
        except _NoBatchError:
            result = None
        if self._gradients.models:
            self._end_passes()
        return result

    def end_step(self) -> bool:
        """Where Lightning drives the steps. Returns whether all hosts have been in touch."""
        are_in_touch, work = True, self.step.take_work()
        for model in self.models:
            are_in_touch &= model.end_step(work)
        return are_in_touch

    def end_turn(self, model: Model, optimizer: object, own: Iterable[object]) -> None:
        """Where the program drives them. `own` are the optimizers that update the model."""
        if (work := self.step.end_turn(id(model), id(optimizer), [*map(id, own)])) is not None:
            model.end_step(work)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() == 0:
            raise ValueError("strategy.gather joins rows, and this tensor has none. Pass tensor.unsqueeze(0)")
        counts = self.step.poll("in strategy.gather", [0 if self.share == 0 else len(tensor)])
        with purpose("strategy.gather", "gather"):
            return Gather.apply(tensor, [int(rows) for (rows,) in counts], self.team.world)

    def synchronize(self) -> None:
        if not any([each.apart.synchronize() for each in self.living_models() if each.apart]):
            return
        # What validation swaps in for the weights must be one model too.
        extra = [*self.extra_weights(), *parameters.other_iterates(self.compression._find_optimizers())]
        with purpose("the synchronisation of the hosts", "averages"):
            for each in (local(each) for each in extra if each.is_floating_point()):
                dist.all_reduce(each, dist.ReduceOp.AVG, self.living_models()[0].twins.group)

    def compare_replicas(self, occasion: str, modules: Iterable[nn.Module] | None = None) -> None:
        self._device_weights.check()
        within = None if modules is None else {part for each in modules for part in each.modules()}
        for model in self.living_models():
            if within is None or model.module() in within:
                model.drift.compare(occasion)

    def entry(self, step: int) -> Entry:
        """Returns what a checkpoint holds of ours, apart from the ranks' places."""
        entry: Entry = {"version": _ENTRY_VERSION, "step": step}
        if choice := self.native.choice():
            entry["bits"], entry["link_seconds"] = choice
        if outer := [each.apart.entry() for each in self.living_models() if each.apart]:
            entry["outer"] = outer
        return entry

    def resume(self, entry: Entry | None, step: int) -> None:
        """`step` is for a checkpoint without an entry."""
        entry = entry or {"version": _ENTRY_VERSION, "step": step}
        self.native.resume(entry["version"], entry.get("step"))
        if "bits" in entry:
            self.native.resume_choice(entry["bits"], entry["link_seconds"])
        outer = iter(entry.get("outer", ()))
        for model in self.living_models():
            if model.apart:
                model.apart.resume(entry["step"], next(outer, None))

    def report(
        self, loggers: Sequence[Logger] = (), step: int = 0, every: int = 0, is_stopping: bool = False
    ) -> None:
        """For the first rank alone."""
        for notice in self.native.take_notices():
            log.warning(notice)
        metrics = self.native.metrics(step, every, is_stopping) if loggers else ()
        for logger in loggers if metrics else ():
            logger.log_metrics(dict(metrics), step=step)

    def _follow_program(self, models: Sequence[Model]) -> None:
        """A program's step may average several times, and ends unseen if it clears the gradients."""
        gradients = self._gradients
        if models == gradients.models and (gradients.factor is None or gradients.are_there()):
            if isinstance(gradients.factor, torch.Tensor) or gradients.factor not in (None, 1):
                self._scale(1 / gradients.factor)
            gradients.factor = None
            return
        self._end_passes()
        self._gradients.models = models
        self._gradients.note_leftovers(keeps=self.may_lack_batches or self.step.expects_weights())

    def _take_mean(self, divisor: int | None) -> None:
        numerator, weight, needs_device, first_rank = self.step.after_backward(divisor)
        factor = numerator / weight if weight else 1.0
        if needs_device:
            with purpose("the sum of the batches' weights", "weights"):
                total = self._load.clone()
                dist.all_reduce(total, group=self.team.host if self.is_apart else self.team.world)
            factor = (numerator / (total + weight)).nan_to_num(torch.nan, 1)
        if needs_device or factor != 1:
            self._scale(factor)
        self._gradients.factor = factor
        for model in self._gradients.models if first_rank else ():
            model.take_buffers_from(first_rank)  # DDP would replace what it has learnt with rank 0's old ones
        if self._balanced:
            self._balanced[0].balance(self._balanced[1], self.step.paces())
        if divisor:
            self._end_passes()

    def _scale(self, factor: Factor) -> None:
        ranks = (self.team.host if self.is_apart else self.team.world).size()
        if any(model.ranks_in_average() != ranks for model in self._gradients.models):
            raise RuntimeError("Uneven batches need DDP to average over all ranks. Remove its process_group")
        self._gradients.scale(factor)

    def _end_passes(self) -> None:
        if self._gradients.models:
            self.step.end_step()
            self._gradients, self._load = Gradients(), self._no_load
