"""One rank of the training benchmark. Rank 0 prints each contender's median seconds per step."""

import argparse
import gc
import itertools
import json
import logging
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook

from lightning_cgx import CgxStrategy

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from finetune_distilgpt2 import MODEL, PYTHON_REFERENCE, FineTuning, batches_of

# DDP rebuilds its buckets for the second step, and PowerSGD starts with the third.
WARM_UP_STEPS = 3


class HookedDdp(DDPStrategy):
    """Stock Lightning ignores `ddp_comm_hook` on the CPU."""

    def _register_ddp_hooks(self) -> None:
        if self._ddp_comm_hook:
            self.model.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)


class StepTimer(pl.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.ends.append(time.perf_counter())

    def seconds(self) -> list[float]:
        return [end - start for start, end in itertools.pairwise(self.ends[WARM_UP_STEPS - 1 :])]


class OrderedPowerSgd(powerSGD_hook.PowerSGDState):
    """PowerSGD makes calls from callbacks. Over Gloo those of two buckets race, and the ranks abort."""

    previous: torch.futures.Future[torch.Tensor] | None = None

    def hook(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if self.previous is not None:
            self.previous.wait()
        self.previous = powerSGD_hook.powerSGD_hook(self, bucket)
        return self.previous


def strategy_for(name: str) -> DDPStrategy:
    if name.startswith("cgx"):
        return CgxStrategy(bits=int(name.removeprefix("cgx")))
    gloo = dist.new_group(backend="gloo")
    state, hook = {
        "ddp": (None, None),
        "none": (None, debugging_hooks.noop_hook),
        "bf16": (gloo, default_hooks.bf16_compress_hook),
        "powersgd": (OrderedPowerSgd(gloo, 4, start_powerSGD_iter=2), OrderedPowerSgd.hook),
    }[name]
    return HookedDdp(process_group=gloo, ddp_comm_state=state, ddp_comm_hook=hook)


def workload(name: str) -> tuple[Callable[[], torch.nn.Module], list[int]]:
    if name == "small":
        sizes = transformers.GPT2Config(
            vocab_size=256, n_positions=128, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
        )
        return lambda: transformers.GPT2LMHeadModel(sizes), list(PYTHON_REFERENCE.encode())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(PYTHON_REFERENCE, verbose=False).input_ids
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(MODEL), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["small", "distilgpt2"], default="small")
    parser.add_argument("--contenders", nargs="+", required=True, help="the first must be cgx<bits>")
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each fit")
    parser.add_argument("--rounds", type=int, default=1, help="fits of each contender, taking turns")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    make_model, tokens = workload(options.model)
    seconds: dict[str, list[float]] = {name: [] for name in options.contenders}
    for name in options.contenders * options.rounds:
        pl.seed_everything(0, verbose=False)
        timer = StepTimer()
        pl.Trainer(
            strategy=strategy_for(name),
            accelerator="cpu",
            devices=1,
            num_nodes=2,
            max_steps=WARM_UP_STEPS + options.steps,
            callbacks=timer,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(FineTuning(make_model()), batches_of(tokens, context=128, batch_size=1))
        seconds[name] += timer.seconds()
        gc.collect()
    medians = torch.tensor([statistics.median(each) for each in seconds.values()])
    dist.all_reduce(medians, dist.ReduceOp.MAX)  # with no communication, the ranks keep their own pace
    if dist.get_rank() == 0:
        print(json.dumps(dict(zip(seconds, medians.tolist(), strict=True))))


if __name__ == "__main__":
    main()
