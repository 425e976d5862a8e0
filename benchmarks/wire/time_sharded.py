"""One rank of a Trainer with a sharded model. Rank 0 prints a step's seconds and bytes, and its peak KiB."""

import argparse
import json
import resource
import sys
from pathlib import Path

import lightning.pytorch as pl
from time_training import FineTuning, batches_of, workload

from lightning_cgx import CgxShardedStrategy

sys.path.append(str(Path(__file__).parents[1] / "accuracy"))
from link import Meter
from training import StockHsdp

UNMEASURED_STEPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["small", "distilgpt2"], default="small")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--stock", action="store_true")
    options = parser.parse_args()
    model, text = workload(options.model)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        num_nodes=2,
        strategy=StockHsdp() if options.stock else CgxShardedStrategy(),
        max_steps=UNMEASURED_STEPS + options.steps,
        callbacks=[meter := Meter(UNMEASURED_STEPS - 1)],
        barebones=True,
    )
    trainer.fit(FineTuning(model), batches_of(text, context=128, batch_size=1))
    if trainer.is_global_zero:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps([meter.result["seconds"], meter.result["bytes"], peak]))


if __name__ == "__main__":
    main()
