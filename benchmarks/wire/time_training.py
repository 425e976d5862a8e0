"""One rank of the training benchmark. Rank 0 prints each contender's median seconds per step.

The contenders wrap one model and take its steps in turn, so that a drift in speed hits all alike.
"""

import argparse
import copy
import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import lightning_cgx

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from finetune_distilgpt2 import MODEL, PYTHON_REFERENCE, FineTuning, batches_of

# DDP rebuilds its buckets for the second step, and PowerSGD starts with the third.
WARM_UP_STEPS = 3
STEPS_TO_CHOOSE_BITS = 30


class OrderedPowerSgd(powerSGD_hook.PowerSGDState):
    """PowerSGD makes calls from callbacks. Over Gloo those of two buckets race, and the ranks abort."""

    previous: torch.futures.Future[torch.Tensor] | None = None

    def hook(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if self.previous is not None:
            self.previous.wait()
        self.previous = powerSGD_hook.powerSGD_hook(self, bucket)
        return self.previous


def bf16_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Under its own name DDP takes this hook only with NCCL."""
    return default_hooks.bf16_compress_hook(group, bucket)


def contender(name: str, model: torch.nn.Module) -> DistributedDataParallel:
    if name.startswith("cgx"):
        wrapped = DistributedDataParallel(model)
        bits = name.removeprefix("cgx")
        wrapped.compression = lightning_cgx.register_hook(wrapped, bits=int(bits) if bits.isdigit() else bits)
        return wrapped
    gloo = dist.new_group(backend="gloo")
    wrapped = DistributedDataParallel(model, process_group=gloo)
    hooks = {
        "none": (None, debugging_hooks.noop_hook),
        "bf16": (gloo, bf16_hook),
        "powersgd": (OrderedPowerSgd(gloo, 4, start_powerSGD_iter=2), OrderedPowerSgd.hook),
    }
    if name != "ddp":
        wrapped.register_comm_hook(*hooks[name])
    return wrapped


def workload(name: str) -> tuple[torch.nn.Module, list[int]]:
    if name == "small":
        sizes = transformers.GPT2Config(
            vocab_size=256, n_positions=128, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
        )
        return transformers.GPT2LMHeadModel(sizes), list(PYTHON_REFERENCE.encode())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(PYTHON_REFERENCE, verbose=False).input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["small", "distilgpt2"], default="small")
    parser.add_argument(
        "--contenders", nargs="+", required=True, help="ddp, none, bf16, powersgd, cgx<bits>, cgxauto"
    )
    parser.add_argument("--steps", type=int, default=15, help="timed steps of each contender")
    parser.add_argument("--tokens", type=int, default=128, help="in each rank's batch")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    dist.init_process_group("cgx")
    torch.manual_seed(dist.get_rank())
    model, text = workload(options.model)
    apart = copy.deepcopy(model)  # replicas that do not communicate drift, and our hook would say so
    optimizers = {each: FineTuning(each).configure_optimizers() for each in (model, apart)}
    batches = itertools.cycle(batches_of(text, context=options.tokens, batch_size=1))
    contenders = {name: contender(name, apart if name == "none" else model) for name in options.contenders}

    def time_step(wrapped: DistributedDataParallel) -> float:
        (tokens,), optimizer = next(batches), optimizers[wrapped.module]
        dist.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        wrapped(tokens, labels=tokens).loss.backward()
        optimizer.step()
        return time.perf_counter() - start

    results = {}
    if auto := contenders.get("cgxauto"):
        for _ in range(STEPS_TO_CHOOSE_BITS):
            time_step(auto)
        results["chosen"] = min(each["bits"] for each in auto.compression.stats()["parameters"].values())
    steps = [[time_step(each) for each in contenders.values()] for _ in range(WARM_UP_STEPS + options.steps)]
    seconds = torch.tensor(steps[WARM_UP_STEPS:], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)  # a step lasts until its slowest rank is done
    if dist.get_rank() == 0:
        print(
            json.dumps(
                results | dict(zip(contenders, map(statistics.median, seconds.T.tolist()), strict=True))
            )
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
