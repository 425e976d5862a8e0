"""Puts a C++ Replica between DDP's backward pass and the process group."""

import contextlib
import sys
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_cgx._backend.collectives import future_of
from lightning_cgx._backend.native import Native
from lightning_cgx._backend.purpose import purpose
from lightning_cgx._compression import Compression
from lightning_cgx._team import Subteam, Team
from lightning_cgx._torch import ddp, parameters, stand_in
from lightning_cgx._torch.drift import Drift
from lightning_cgx._torch.model import Model


class DdpModel(Model):
    reference: weakref.ref[DistributedDataParallel]

    def __init__(self, wrapper: DistributedDataParallel, compression: Compression, team: Team) -> None:
        # DDP hides a hook's state from the garbage collector, so a cycle through it would leak.
        self.reference = weakref.ref(wrapper)
        self.compression, self.twins = compression, team.subteam(wrapper.process_group)
        self._host: Subteam | None = None  # while hosts train apart
        self._optimizers = parameters.Optimizers(compression._optimizers)
        self._backward_pass: int | None = None
        self._bind(None)
        self._check_drift_over(self.twins)

    def attach(self, on_forward: Callable[["DdpModel", object], None] | None = None) -> None:
        """`on_forward` gets this and the arguments of each forward pass that records a graph."""
        self._on_forward = on_forward
        self.wrapper().register_comm_hook(self, _REDUCE)
        self.wrapper().register_forward_pre_hook(self._before_forward, with_kwargs=True)

    def wrapper(self) -> DistributedDataParallel:
        wrapper = self.reference()
        assert wrapper is not None
        return wrapper

    def module(self) -> nn.Module:
        return self.wrapper().module

    def ranks_in_average(self) -> int:
        return self.wrapper().process_group.size()

    def keep_within(self, host: Subteam | None) -> None:
        """Such a call is DDP's broadcast of buffers, or the check for drift."""
        if host != self._host:
            self._host = host
            ddp.change_group(self.wrapper(), (host or self.twins).group)
            self._check_drift_over(host or self.twins)

    def share_state(self, *, parameters: bool) -> None:
        ddp.broadcast_state(self.wrapper(), self.twins.group, parameters=parameters)

    def follow_unfreezing(self, loss: torch.Tensor | None = None) -> None:
        """DDP reduces only what required a gradient when it was made. `loss` is of a pass that it awaits."""
        if not any(each.requires_grad for each in self.frozen):
            return
        wrapper = self.wrapper()
        # Where DDP can leave parameters out, it keeps those that are frozen for a while, as a GAN's are.
        resting = [each for each in self.trained if not each.requires_grad]
        for parameter in resting if wrapper.find_unused_parameters else ():
            parameter.requires_grad_(True)
        ddp.rebuild_reducer(wrapper, self, _REDUCE)
        self._bind(self.replica)
        for parameter in resting:
            parameter.requires_grad_(False)
        if loss is not None and wrapper.require_backward_grad_sync:
            wrapper.reducer.prepare_for_backward([loss] if wrapper.find_unused_parameters else [])

    def begin_backward(self) -> bool:
        self.has_reduced = False
        wrapper = self.reference()
        assert wrapper is not None
        # The forward pass decides, and a program may have left no_sync() since.
        awaits = wrapper.require_backward_grad_sync or wrapper.require_forward_param_sync
        return awaits and not ddp.has_joined(wrapper)

    def discarding_gradients(
        self, is_void: torch.Tensor | None = None
    ) -> contextlib.AbstractContextManager[None]:
        unused = ddp.may_go_unused(self.wrapper()) if is_void is None else []
        return stand_in.discarding_gradients(self.trained, is_void, unused)

    def take_buffers_from(self, rank: int) -> None:
        ddp.sync_buffers_now(self.wrapper(), rank)

    def _before_forward(self, wrapper: nn.Module, args: object, kwargs: object) -> None:
        if torch.is_grad_enabled() and not ddp.is_traced(wrapper):
            self._begin_batch((args, kwargs))

    @torch.compiler.disable
    def _begin_batch(self, batch: object) -> None:
        if self.frozen:
            self.follow_unfreezing()
        if self._on_forward:
            self._on_forward(self, batch)
        self.drift.see_batch(batch)

    def _bind(self, earlier: Native | None) -> None:
        wrapper = self.wrapper()
        self.replica = self.compression._native.bind(
            ranks=self.twins.native,
            timed=self.twins.native,
            uses=parameters.uses(wrapper),
            exact_bytes=ddp.buffer_bytes(wrapper),
            shards=1,
            reduces_all_shards=False,
            earlier=earlier,
        )
        self._last_index = sys.maxsize
        own = [each for _, each in ddp.own_parameters(wrapper)]
        self.frozen = [each for each in own if not each.requires_grad]
        self.trained = [each for each in own if each.requires_grad]

    def _check_drift_over(self, ranks: Subteam) -> None:
        self.drift = Drift(ranks, weakref.WeakMethod(self._compared), self.compression)

    def _compared(self) -> list[tuple[str, torch.Tensor, bool]]:
        # Under join() a rank misses steps of its optimizer, as the program has asked.
        if (wrapper := self.reference()) is None or ddp.has_joined(wrapper):
            return []
        reduced, exempt = set(self.trained), parameters.renormalised(wrapper)
        named = ddp.own_parameters(wrapper)
        return [
            (name, each, each in reduced)
            for name, each in named
            if (each.requires_grad or each in reduced) and each not in exempt
        ]

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        self.has_reduced = True
        self.drift.native.count_reduction()
        if isinstance(bucket, tuple):
            return self._reduce_gradient(*bucket)
        if ddp.has_joined(wrapper := self.wrapper()):
            self.compression._options.check("join()")
            self.compression._native.ignore_steps()
            if ddp.divides_by_active_ranks(wrapper):
                self._weigh_by_active_ranks(bucket.buffer())
        self._reach(index := bucket.index())
        return future_of(self.replica.reduce(bucket.buffer(), bucket.parameters(), index, bucket.is_last()))

    def _weigh_by_active_ranks(self, gradients: torch.Tensor) -> None:
        """The average is over all ranks, and those that have joined add zeros to it."""
        active = torch.full((), float(ddp.is_in_backward()), dtype=torch.float64, device=gradients.device)
        with purpose("the count of the ranks that have not joined", "join"):
            dist.all_reduce(active, group=self.twins.group)
        gradients.mul_(self.twins.group.size() / active)

    def _reduce_gradient(self, gradient: torch.Tensor, parameter: torch.Tensor) -> None:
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


# Compiled autograd would try to trace it.
_REDUCE = torch.compiler.disable(DdpModel.reduce)
