"""One rank of a Trainer. Rank 0 prints the mean seconds of a step with no communication, and with sync_every.

The two take turns, a few rounds at a time, so that a drift in speed hits both alike.
"""

import json
import statistics
import time
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from time_training import FineTuning, batches_of, workload

from lightning_cgx import CgxStrategy

ROUND = 32
UNTIMED_STEPS, TIMED_STEPS, TURNS = ROUND // 2, 2 * ROUND, 3


class Clock(pl.Callback):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.starts.append(time.perf_counter())


def time_step(strategy: Any) -> float:
    model, text = workload("small")
    steps, clock = UNTIMED_STEPS + TIMED_STEPS + 1, Clock()
    options = {"accelerator": "cpu", "devices": 1, "max_steps": steps, "barebones": True}
    trainer = pl.Trainer(strategy=strategy, callbacks=[clock], **options)
    if dist.is_initialized():
        dist.barrier()
    trainer.fit(FineTuning(model), batches_of(text, context=128, batch_size=1))
    return (clock.starts[-1] - clock.starts[UNTIMED_STEPS]) / TIMED_STEPS


def main() -> None:
    turns = [
        (time_step(CgxStrategy(sync_every=ROUND, sync_warmup=0)), time_step("auto")) for _ in range(TURNS)
    ]
    apart, alone = map(statistics.mean, zip(*turns, strict=True))
    if dist.get_rank() == 0:
        print(json.dumps([alone, apart]))


if __name__ == "__main__":
    main()
