"""One rank of a training run. Rank 0 prints the seconds of a step, and of the drift check's parts.

The check costs far less than a step varies, so it is timed by itself, through its private name.
"""

import argparse
import gc
import json
import statistics
import time
import timeit

import torch
import torch.distributed as dist
from time_training import FineTuning, batches_of, contender, workload

from lightning_cgx._torch.hook import DdpModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["small", "distilgpt2"], default="small")
    dist.init_process_group("cgx")
    torch.manual_seed(dist.get_rank())
    model, text = workload(parser.parse_args().model)
    wrapped, optimizer = contender("cgx4", model), FineTuning(model).configure_optimizers()
    steps = []
    for _, (tokens,) in zip(range(12), batches_of(text, context=128, batch_size=1), strict=False):
        start = time.perf_counter()
        optimizer.zero_grad()
        wrapped(tokens, labels=tokens).loss.backward()
        optimizer.step()
        steps.append(time.perf_counter() - start)
    drift = next(each for each in gc.get_objects() if type(each) is DdpModel).drift
    comparisons = timeit.repeat(lambda: drift.compare("in a benchmark"), number=1, repeat=7)
    others = timeit.repeat(drift.end_step, number=1, repeat=100)  # of which few compare
    if dist.get_rank() == 0:
        print(json.dumps([statistics.median(each) for each in (steps, comparisons, others)]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
