"""Fine-tunes GPT-2, sharded within each host and compressed between them. Needs the `transformers` package.

Start it with any launcher: `srun python finetune_gpt2_sharded.py`, or alone with `--devices 2`.
"""

import argparse

import lightning.pytorch as pl
from finetune_distilgpt2 import PYTHON_REFERENCE, FineTuning, batches_of
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_cgx import CgxShardedStrategy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="or gpt2-medium, -large or -xl")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(options.model)(PYTHON_REFERENCE, verbose=False).input_ids
    model = FineTuning(AutoModelForCausalLM.from_pretrained(options.model))
    trainer = pl.Trainer(strategy=CgxShardedStrategy(), devices=options.devices, max_steps=options.steps)
    trainer.fit(model, batches_of(tokens, context=128, batch_size=1))


if __name__ == "__main__":
    main()
