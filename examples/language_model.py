"""Trains a small byte-level GPT on several processes, with its gradients compressed.

It runs on GPUs if there is one for each process, and else on the CPU.
The model is an ordinary LightningModule: only the Trainer's `strategy` knows of lightning-cgx.
"""

import argparse
import math
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_cgx import CgxStrategy

CONTEXT = 64
WIDTH = 128
BATCH = 16
SHORTEST_TEXT = 20_000


class LanguageModel(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        nn.init.normal_(self.tokens.weight, std=0.1)
        nn.init.normal_(self.positions.weight, std=0.1)

    def loss(self, windows: torch.Tensor) -> torch.Tensor:
        inputs, targets = windows[:, :-1].long(), windows[:, 1:].long()
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=self.device)
        hidden = self.tokens(inputs) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.loss(batch[0])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("held_out_loss", self.loss(batch[0]), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def windows_of(text: torch.Tensor, most: int) -> DataLoader:
    """Returns at most `most` windows of the text, evenly spaced."""
    windows = text.unfold(0, CONTEXT + 1, 1)
    return DataLoader(TensorDataset(windows[:: max(1, len(windows) // most)][:most]), batch_size=BATCH)


def parse_arguments() -> tuple[argparse.Namespace, bytes]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, help="a file to learn from; by default Python's language reference"
    )
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--bits", type=int, default=4, choices=[*range(1, 9), 32], help="32 is exact")
    arguments = parser.parse_args()
    if arguments.processes < 2 or arguments.steps < 1:
        parser.error("--processes must be at least 2, and --steps at least 1")
    try:
        text = arguments.text.read_bytes() if arguments.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read {arguments.text}: {error.strerror}")
    if len(text) < SHORTEST_TEXT:
        parser.error(f"{arguments.text} has {len(text)} bytes; at least {SHORTEST_TEXT} are needed")
    return arguments, text


def main() -> None:
    arguments, content = parse_arguments()
    warnings.filterwarnings("ignore", ".*does not have many workers")  # the text is in memory
    pl.seed_everything(0, verbose=False)
    text = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    split = len(text) * 9 // 10
    training = windows_of(text[:split], most=arguments.steps * arguments.processes * BATCH)
    held_out = windows_of(text[split:], most=512)

    strategy = CgxStrategy(bits=arguments.bits)
    trainer = pl.Trainer(
        strategy=strategy,
        accelerator="cuda" if torch.cuda.device_count() >= arguments.processes else "cpu",
        devices=arguments.processes,
        max_steps=arguments.steps,
        val_check_interval=arguments.steps,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(), training, held_out)

    loss, stats = trainer.callback_metrics["held_out_loss"], strategy.stats()
    raw, sent = stats["raw_bytes"], stats["sent_bytes"]
    if trainer.is_global_zero:
        print(
            f"Held-out loss after {stats['steps']} steps: {loss:.3f} (a blind guess has {math.log(256):.3f})"
        )
        print(
            f"Gradient bytes sent: {sent / 1e6:.1f} MB instead of {raw / 1e6:.1f} MB, {raw / sent:.1f}x fewer"
        )


if __name__ == "__main__":
    main()
