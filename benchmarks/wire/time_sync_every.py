"""One rank of a Trainer. Rank 0 prints the mean seconds of a step with no communication, and with sync_every.

The two take turns, a few rounds at a time, so that a drift in speed hits both alike.
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from time_training import FineTuning, batches_of, workload

from lightning_cgx import CgxStrategy

sys.path.append(str(Path(__file__).parents[1] / "accuracy"))
from link import Meter
from training import ROUND

UNTIMED_STEPS, TIMED_STEPS, TURNS = ROUND // 2, 2 * ROUND, 3


def measure(strategy: Any) -> tuple[float, float]:
    """Returns a step's seconds, and the size of its gradients over the bytes that left this host."""
    model, text = workload("small")
    options = {"accelerator": "cpu", "devices": 1, "max_steps": UNTIMED_STEPS + TIMED_STEPS + 1}
    trainer = pl.Trainer(
        strategy=strategy, callbacks=[meter := Meter(UNTIMED_STEPS)], barebones=True, **options
    )
    if dist.is_initialized():
        dist.barrier()
    trainer.fit(FineTuning(model), batches_of(text, context=128, batch_size=1))
    gradients = sum(each.nbytes for each in model.parameters())
    return meter.result["mean_seconds"], gradients / max(1, meter.result["bytes"])


def main() -> None:
    turns = [
        (*measure(CgxStrategy(sync_every=ROUND, sync_warmup=0)), measure("auto")[0]) for _ in range(TURNS)
    ]
    if dist.get_rank() == 0:
        print(json.dumps([statistics.mean(each) for each in zip(*turns, strict=True)]))


if __name__ == "__main__":
    main()
