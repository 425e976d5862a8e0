"""Fine-tunes distilgpt2 with compressed gradients. Needs the `transformers` package.

Start it with any launcher: `srun python finetune_distilgpt2.py`, or alone with `--devices 2`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_cgx import CgxStrategy

MODEL = "distilbert/distilgpt2"
PYTHON_REFERENCE = "\n".join(topics.values())


class FineTuning(pl.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.model(batch[0], labels=batch[0]).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


def batches_of(tokens: list[int], context: int, batch_size: int) -> DataLoader:
    windows = torch.tensor(tokens).unfold(0, context, context)
    return DataLoader(TensorDataset(windows), batch_size=batch_size, shuffle=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, help="a file to learn from; by default Python's language reference"
    )
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=1)
    options = parser.parse_args()

    text = options.text.read_text() if options.text else PYTHON_REFERENCE
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    trainer = pl.Trainer(strategy=CgxStrategy(), devices=options.devices, max_steps=options.steps)
    trainer.fit(
        FineTuning(AutoModelForCausalLM.from_pretrained(MODEL)), batches_of(tokens, 128, options.batch_size)
    )


if __name__ == "__main__":
    main()
