"""Puts the C++ Strategy between DDP's backward pass and the process group."""

import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_cgx._backend.arguments import check_type
from lightning_cgx._backend.collectives import future_of
from lightning_cgx._backend.purpose import purpose
from lightning_cgx._own_group import cgx_group
from lightning_cgx._torch import ddp, fsdp, parameters
from lightning_cgx._torch.drift import Drift
from lightning_cgx._torch.sharded_hook import ShardedHook

hooks: "weakref.WeakKeyDictionary[Any, _Hook]" = weakref.WeakKeyDictionary()

_RANK_KEYS = ("rank", "host", "data_seconds", "compute_seconds", "link_seconds", "wait_seconds")

_log = logging.getLogger("lightning_cgx")


class GradientCompression:
    """The compression of one run's gradients, and its statistics."""

    def __init__(
        self,
        *,
        bits: int | Literal["auto"] | None = None,
        codec: str = "hadamard",
        block_size: int | None = None,
        layer_min_size: int = 1024,
        layers: Mapping[str, int] | None = None,
        transport: str = "auto",
        **kwargs: Any,
    ) -> None:
        """Takes these arguments. CgxStrategy also takes DDPStrategy's.

        Args:
            bits: 1 to 8 for each value, or 32 for exact gradients. "auto" finds the most exact that
                does not hold a step up. None takes CGX_COMPRESSION_QUANTIZATION_BITS, or else 4, and 6
                for the parameters of an optimizer that needs more, as Muon does.
            codec: "hadamard" or "minmax".
            block_size: How many values share a scale. By default 256 for hadamard and 512 for minmax.
            layer_min_size: Parameters with fewer values stay exact, as 1-D ones do.
            layers: Bits by a glob on the parameter's name. The first match wins.
            transport: "auto" for Gloo on CPUs and NCCL on GPUs, or "mpi".
        """
        self._chooses_bits = isinstance(bits, str) and bits.strip().lower() == "auto"
        bits = None if self._chooses_bits else bits
        check_type("bits", bits, int, optional=True)
        check_type("codec", codec, str)
        check_type("block_size", block_size, int, optional=True)
        check_type("layer_min_size", layer_min_size, int)
        check_type("layers", layers, Mapping, optional=True)
        check_type("transport", transport, str)
        rules = dict(layers or {})
        for pattern, rule_bits in rules.items():
            check_type("a key of layers", pattern, str)
            check_type(f"layers[{pattern!r}]", rule_bits, int)
        arguments = (bits, codec, block_size, layer_min_size, [*rules], [*rules.values()], transport)
        self._native = torch.classes.cgx.Strategy((*arguments, self._chooses_bits))
        super().__init__(**kwargs)

    def stats(self) -> dict[str, Any]:
        """Returns the steps, the bytes before and after packing, and figures for each parameter and rank."""
        steps, raw_bytes, sent_bytes, rows = self._native.stats()
        parameters = {name: {"bits": bits, "error": error} for name, bits, error in rows}
        ranks = [dict(zip(_RANK_KEYS, row, strict=True)) for row in self._native.ranks()]
        totals = {"steps": steps, "raw_bytes": raw_bytes, "sent_bytes": sent_bytes}
        return {**totals, "parameters": parameters, "ranks": ranks}

    def _attach(self, model: DistributedDataParallel, *, more_may_follow: bool = False) -> str:
        """Returns a summary of what will be sent."""
        hooks[model] = hook = _Hook(model, self)
        if not more_may_follow:
            self._native.check_patterns()
        model.register_comm_hook(hook, _REDUCE)
        model.register_forward_pre_hook(hook.before_forward, with_kwargs=True)
        return hook.replica.summary()

    def _find_optimizers(self) -> Iterable[Optimizer]:
        return ()


class _Hook:
    """Follows one DDP model."""

    def __init__(self, model: DistributedDataParallel, owner: GradientCompression) -> None:
        # DDP hides a hook's state from the garbage collector, so a cycle through it would leak.
        self.model: Callable[[], Any] = weakref.ref(model)
        self._native, self._group = owner._native, cgx_group(model.process_group)
        self.apart: Any = None  # an Apart, under sync_every
        self.replica: Any = None
        self.reduced: set[int] = set()  # the ids of the parameters that DDP reduces
        self._bind()
        self._find_optimizers = weakref.WeakMethod(owner._find_optimizers)
        self._optimizers = parameters.Optimizers(self._find_optimizers)
        self.drift = Drift(model, self.reduced, self._find_optimizers)
        self.counts_steps = False  # for a program whose optimizer steps go unseen
        self.has_reduced = False
        self.work: float | None = None  # the weight of this step's batches, if they were weighed
        self._backward_pass: int | None = None

    def end_step(self) -> bool:
        """After each step of the optimizer. Returns whether all hosts have been in touch in it."""
        self.drift.end_step()
        work, self.work = self.work, None
        return self.apart.end_step(1 if work is None else work) if self.apart else True

    def move_to(self, group: dist.ProcessGroup) -> None:
        """Has DDP's own calls, such as its broadcast of buffers, and the check for drift use other ranks."""
        if (model := self.model()).process_group is not group:
            ddp.change_group(model, group)
            self.drift = Drift(model, self.reduced, self._find_optimizers)

    def before_forward(self, model: DistributedDataParallel, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and not ddp.is_traced(model):
            self._begin_batch((args, kwargs))

    @torch.compiler.disable
    def _begin_batch(self, batch: Any) -> None:
        self._follow_unfreezing()
        if self.counts_steps and self.has_reduced:
            self.has_reduced = False
            self.end_step()
            if self._group.rank() == 0:
                log_notices(self._native)
        self.drift.see_batch(batch)

    def before_backward(self, loss: torch.Tensor, *, prepare: bool) -> None:
        """`prepare` says that DDP's forward pass has prepared its reducer for this one."""
        model = self.model()
        if self._follow_unfreezing() and prepare and model.require_backward_grad_sync:
            model.reducer.prepare_for_backward([loss] if model.find_unused_parameters else [])

    def _bind(self) -> None:
        model = self.model()
        self.replica = self._native.bind(
            self._group.boxed(), parameters.uses(model), (ddp.buffer_bytes(model), 1, False), self.replica
        )
        self._last_index = sys.maxsize
        own = [
            each for name, each in model.module.named_parameters() if name not in model.parameters_to_ignore
        ]
        self._frozen = [each for each in own if not each.requires_grad]
        self.reduced.clear()
        self.reduced.update(id(each) for each in own if each.requires_grad)

    def _follow_unfreezing(self) -> bool:
        """DDP reduces only what required a gradient when it was made. Returns whether that has grown."""
        if not any(parameter.requires_grad for parameter in self._frozen):
            return False
        model = self.model()
        # Where DDP can leave parameters out, it keeps those that are frozen for a while, as a GAN's are.
        resting = [each for each in model.parameters() if id(each) in self.reduced and not each.requires_grad]
        for parameter in resting if model.find_unused_parameters else ():
            parameter.requires_grad_(True)
        ddp.rebuild_reducer(model, self, _REDUCE)
        self._bind()
        for parameter in resting:
            parameter.requires_grad_(False)
        return True

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        self.has_reduced = True
        self.drift.native.count_reduction()
        if isinstance(bucket, tuple):
            return self._reduce_gradient(*bucket)
        if ddp.has_joined(self.model()):
            if self.apart:
                raise ValueError("sync_every cannot be used with join(). Remove one of them")
            self._native.ignore_steps()
        index = bucket.index()
        self._reach(index)
        if ddp.divides_by_active_ranks(self.model()):
            self._weigh_by_active_ranks(bucket.buffer())
        return future_of(self.replica.reduce(bucket.buffer(), bucket.parameters(), index, bucket.is_last()))

    def _weigh_by_active_ranks(self, gradients: torch.Tensor) -> None:
        """The average is over all ranks, and those that have joined add zeros to it."""
        active = torch.full((), float(ddp.is_in_backward()), dtype=torch.float64, device=gradients.device)
        with purpose("the count of the ranks that have not joined", "join"):
            dist.all_reduce(active, group=self._group)
        gradients.mul_(self._group.size() / active)

    def _reduce_gradient(self, gradient: torch.Tensor, parameter: torch.Tensor) -> Any:
        """With optimize_ddp="python_reducer", DDP hands over each gradient alone and waits for no future."""
        previous, self._backward_pass = self._backward_pass, torch._C._current_graph_task_id()
        index = self._last_index + 1 if self._backward_pass == previous else 0
        self._reach(index)
        self.replica.reduce_gradient(gradient, parameter, index)

    def _reach(self, index: int) -> None:
        """Before a backward pass's first bucket, hands over what the replica must know of the optimizers."""
        if index <= self._last_index:
            self._optimizers.tell(self.replica)
            if probed := self.replica.parameters_to_probe():
                moments = parameters.second_moments(probed, self._optimizers.watched)
                self.replica.assign_second_moments(moments)
        self._last_index = index


def log_notices(native: Any) -> None:
    for notice in native.take_notices():
        _log.warning(notice)


# Compiled autograd would try to trace it.
_REDUCE = torch.compiler.disable(_Hook.reduce)


def hooks_in(model: torch.nn.Module) -> list[_Hook]:
    """Returns the hook of a DDP model, also one that is compiled or otherwise wrapped, or none."""
    return list(itertools.islice((hooks[each] for each in model.modules() if each in hooks), 1))


def register_hook(ddp_model: torch.nn.Module, **compression_arguments: Any) -> GradientCompression:
    """Compresses the gradients of a DDP model, or one that fully_shard has sharded. All ranks must call.

    Takes CgxStrategy's ``bits``, ``codec``, ``block_size``, ``layer_min_size``, ``layers`` and ``transport``.
    Returns an object whose ``stats()`` is as CgxStrategy's.
    """
    is_sharded = isinstance(ddp_model, torch.nn.Module) and fsdp.sharded_modules(ddp_model)
    if not is_sharded:
        check_type("ddp_model", ddp_model, DistributedDataParallel)
    if unknown := compression_arguments.keys() - (GradientCompression.__init__.__kwdefaults__ or {}).keys():
        raise TypeError(f"register_hook() got an unexpected keyword argument {min(unknown)!r}")
    compression = GradientCompression(**compression_arguments)
    if isinstance(ddp_model, DistributedDataParallel):
        compression._attach(ddp_model)
        hooks[ddp_model].counts_steps = True
    elif compression._chooses_bits:
        raise ValueError('bits="auto" cannot be used with a sharded model. Pass a number')
    else:
        hook = ShardedHook(ddp_model, compression)
        compression._native.check_patterns()
        if not hook.is_in_use and compression_arguments.get("bits") != 32 and dist.get_rank() == 0:
            _log.warning(hook.summary())
    torch.ops.cgx._keep_plain_calls_exact()  # metrics are never compressed, whatever the variables say
    return compression
