"""The arguments and the methods that the strategies offer, under the Trainer and Fabric alike."""

import abc
import contextlib
import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Literal, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_cgx._compression import Compression, Stats
from lightning_cgx._lightning import checkpoints, ddp_arguments
from lightning_cgx._lightning.launch import Launch, StartMethod
from lightning_cgx._lightning.private.strategies import StrategyBase
from lightning_cgx._options import Options
from lightning_cgx._run import Run, check_weight
from lightning_cgx._team import Generation, Layout, Team
from lightning_cgx._torch import fsdp, sharding


class Strategy(StrategyBase):
    """Holds a Launch and a Compression, and a Run while there is one."""

    _run: Run | None = None
    _layout: Layout | None = None  # of a sharded strategy that has been launched
    _way_to_save: checkpoints.Way = "plugin"
    _of_run: tuple[str, ...]  # the attributes that only a run needs

    def __init__(
        self,
        *,
        bits: int | Literal["auto"] | None = None,
        codec: str = "hadamard",
        block_size: int | None = None,
        layer_min_size: int = 1024,
        layers: Mapping[str, int] | None = None,
        transport: str = "auto",
        global_batch_size: int | None = None,
        balance: bool = False,
        exact_evaluation: bool = False,
        min_ranks: int | None = None,
        rescue_dir: str | os.PathLike[str] | None = None,
        rescue_every: float | None = 600,
        sync_every: int = 1,
        sync_warmup: int = 100,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        outer_on_cpu: bool = False,
        process_group_backend: str | None = None,
        timeout: timedelta | None = dist.default_pg_timeout,
        start_method: StartMethod = "popen",
        **kwargs: object,
    ) -> None:
        """Takes these arguments. Any other goes to DDPStrategy, and from there to DistributedDataParallel.

        Args:
            bits: 1 to 8 for each value, or 32 for exact gradients. "auto" finds the most exact that
                does not hold a step up. None takes CGX_COMPRESSION_QUANTIZATION_BITS, or else 4, and 6
                for the parameters of an optimizer that needs more, as Muon does.
            codec: "hadamard" or "minmax".
            block_size: How many values share a scale. By default 256 for hadamard and 512 for minmax.
            layer_min_size: Parameters with fewer values stay exact, as 1-D ones do.
            layers: Bits by a glob on the parameter's name. The first match wins.
            transport: "auto" for Gloo on CPUs and NCCL on GPUs, or "mpi".
            global_batch_size: The samples in one training batch of all ranks together. It replaces the
                loader's batch size.
            balance: With global_batch_size, faster ranks get more of each batch.
            exact_evaluation: Validation and test steps are never called for padding, so the ranks may have
                different numbers of batches.
            min_ranks: The fit goes on in place while this many ranks live, and takes back those that return.
            rescue_dir: A fault or a signal saves the last whole step there, and the next start goes on.
            rescue_every: The seconds between rescues that are written although nothing has failed.
            sync_every: Above 1, hosts train apart and synchronise once in so many optimizer steps.
            sync_warmup: The steps before that, in which all ranks average their gradients.
            outer_lr: The learning rate with which the hosts' mean change is applied. By default 0.5 to 0.8,
                by the number of hosts and sync_every.
            outer_momentum: Its Nesterov momentum. By default 0.7 or 0.8, likewise.
            outer_on_cpu: Keeps the two copies of the weights that this needs in the host's memory.
            process_group_backend: The backend of the default group. By default "cgx".
            timeout: How long a collective may wait for the other ranks.
            start_method: How a job without a launcher starts its processes.
        """
        groups = [name for name in ("process_group", "device_mesh") if kwargs.get(name) is not None]
        groups += ["process_group_backend"] * (str(process_group_backend).lower() not in ("none", "cgx"))
        options = self._accept(Options.among(locals()), *groups)
        ddp_arguments.check_hooks(kwargs)
        launch = Launch(self._environment_class, process_group_backend, timeout, start_method)
        super().__init__(options, launch, start_method=start_method, **kwargs)

    def stats(self) -> Stats:
        """Returns the steps, the bytes before and after packing, and figures for each parameter and rank.

        Under the Trainer they count from the start of the latest fit.
        """
        return self._compression.stats()

    @torch.compiler.disable
    def set_batch_weight(self, weight: float | torch.Tensor) -> None:
        """Says how much the mean loss of this rank's batch counts, such as its number of tokens.

        Call it on every rank, before the backward pass. The step then takes the true mean over all ranks and
        accumulated batches. 0 leaves the batch out.
        """
        check_weight(weight)
        if self._run:  # a model's step may also be called by hand
            self._run.weigh(weight)

    @torch.compiler.disable
    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the rows of all ranks, in the order of the ranks, with gradients. Call it on every rank.

        The ranks may have different numbers of rows, and a stand-in adds none.
        """
        return (self._run or self._make_run()).gather(tensor)

    def synchronize(self) -> None:
        """With sync_every, gives all hosts the mean of their weights. Call it on every rank.

        The Trainer does so by itself, and Fabric does whenever a training loader ends.
        """
        if self._run:
            self._run.synchronize()

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Returns the whole model's weights on rank 0, on the CPU, and {} elsewhere. All ranks must call."""
        self.synchronize()
        return sharding.full_state_dict(self._latest_module())

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        if self._layout:
            return self._layout.sampler_arguments()
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def setup_environment(self) -> None:
        with self._launch.starting(self.accelerator.auto_device_count, outlasts_launch=self._is_fabrics):
            if self._is_sharded:
                self._set_up_with_mesh(self._lay_out)
            else:
                super().setup_environment()

    def __getstate__(self) -> dict[str, object]:
        """A spawned loader worker may be sent the strategy, and has no use for the run."""
        state = vars(self) if self._is_fabrics else super().__getstate__()
        return {name: each for name, each in state.items() if name not in self._of_run}

    def _accept(self, options: Options, *facts: str) -> Options:
        options.check("Fabric" if self._is_fabrics else "the Trainer", *facts)
        self._compression = Compression(options)
        return options

    def _lay_out(self) -> DeviceMesh:
        shard_size = cast(int | None, self._options.shard_size)
        self._layout = Layout.plan(self.root_device, shard_size, self._options.tensor_parallel_size)
        return self._layout.mesh

    def _make_run(self, generation: Generation | None = None) -> Run:
        team = Team(
            timeout=self._launch.timeout,
            trains_apart=self._options.sync_every > 1,
            layout=self._layout,
            generation=generation,
        )
        return Run(self._compression, team, self.root_device)

    @abc.abstractmethod
    def _latest_module(self) -> nn.Module: ...

    def _saving(self, path: str | Path) -> contextlib.AbstractContextManager[str | Path]:
        return checkpoints.saving(self, path, self._way_to_save, are_alike=self._options.sync_every == 1)

    def _check_model(self, module: nn.Module) -> None:
        if fsdp.sharded_modules(module):
            raise TypeError(
                "CgxStrategy cannot take a model that fully_shard has sharded. Use CgxShardedStrategy"
            )
        if any(isinstance(each, nn.SyncBatchNorm) for each in module.modules()):
            self._options.check("SyncBatchNorm")
