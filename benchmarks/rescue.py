"""What rescue_dir and min_ranks add to a step in which nothing fails. Two ranks take turns with each."""

import argparse
import itertools
import statistics
import tempfile
import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_cgx import CgxStrategy

WORDS, WIDTH, CONTEXT, WARM_UP_STEPS = 256, 256, 64, 5


class Model(pl.LightningModule):
    """A transformer with 3.3 M parameters."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(4)]
        self.layers = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
        self.starts: list[float] = []

    def training_step(self, words: torch.Tensor) -> torch.Tensor:
        self.starts.append(time.perf_counter())
        loss = nn.functional.cross_entropy(self.layers(words).flatten(0, 1), words.flatten())
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def fastest_step(steps: int, **arguments: object) -> float:
    """Noise only adds time, and every step pays for the rescue."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = CgxStrategy(global_batch_size=8, **arguments)
    trainer = pl.Trainer(
        strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, enable_model_summary=False, **quiet
    )
    words = torch.arange(8 * (WARM_UP_STEPS + steps + 1) * CONTEXT).view(-1, CONTEXT) % WORDS
    trainer.fit(model := Model(), DataLoader(words, batch_size=4))
    return min(end - start for start, end in itertools.pairwise(model.starts[WARM_UP_STEPS:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=90)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        features = {"nothing": {}, "rescue_dir": {"rescue_dir": directory}, "min_ranks": {"min_ranks": 1}}
        rounds = [
            {name: fastest_step(options.steps, **features[name]) for name in order}
            for order in itertools.islice(itertools.cycle(itertools.permutations(features)), options.rounds)
        ]
    if torch.distributed.get_rank() == 0:
        print(f"a step takes {1000 * statistics.median(each['nothing'] for each in rounds):.0f} ms")
        for name in ("rescue_dir", "min_ranks"):
            low, ratio, high = statistics.quantiles(each[name] / each["nothing"] for each in rounds)
            print(f"with {name} it takes {ratio:.3f}x that, with quartiles of {low:.3f} and {high:.3f}")


if __name__ == "__main__":
    main()
