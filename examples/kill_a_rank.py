"""Trains the GPT of language_model.py on four ranks, which you can kill from another terminal.

The others go on within seconds. This script stands for the scheduler: it starts a rank again when it has
died, and the rank returns. The held-out loss at the end is nearly the same whatever you do, while two live.
"""

import argparse
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from language_model import LanguageModel, windows_of

from lightning_cgx import CgxStrategy

RANKS, BATCH = 4, 32


def train(steps: int) -> None:
    warnings.filterwarnings("ignore", ".*does not have many workers")  # the text is in memory
    pl.seed_everything(0, verbose=False)
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    split = len(text) * 9 // 10
    trainer = pl.Trainer(
        strategy=CgxStrategy(min_ranks=2, global_batch_size=BATCH),
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(), windows_of(text[:split], steps * BATCH), windows_of(text[split:], 512))
    trainer.print(f"Held-out loss: {trainer.callback_metrics['held_out_loss']:.3f}")


def keep_alive(rank: int, port: int) -> int:
    """Starts the rank again for as long as a signal ends it. Returns its last status."""
    variables = {"RANK": rank, "WORLD_SIZE": RANKS, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environment = {
        "OMP_NUM_THREADS": "1",
        **os.environ,
        **{name: str(each) for name, each in variables.items()},
    }
    while True:
        with subprocess.Popen([sys.executable, *sys.argv], env=environment) as process:
            print(f"To lose rank {rank}, run: kill -KILL {process.pid}", flush=True)
        if process.returncode >= 0 and process.returncode != 143:
            return process.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--port", type=int, default=29500)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        return train(arguments.steps)
    with ThreadPoolExecutor(RANKS) as pool:
        sys.exit(max(pool.map(keep_alive, range(RANKS), [arguments.port] * RANKS)))


if __name__ == "__main__":
    main()
