"""The tables that come from simulated ranks. Settings were tuned on seed 0, which none of them uses."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from report import plus_minus
from simulated_ranks import fewer_bytes
from simulated_runs import apart, start, together
from wire.page import table

# Each optimizer's best learning rate, the bits that the strategy gives under it, and its seeds.
OPTIMIZERS = {
    "AdamW": (0.008, (4, 4), 3),
    "SGD": (0.3, (4, 4), 16),
    "Adafactor": (0.08, (4, 4), 3),
    "Lion": (0.002, (4, 4), 3),
    "Schedule-free AdamW": (0.016, (4, 4), 3),
    "Muon": (0.02, (6, 4), 3),
    "SOAP": (0.016, (6, 6), 3),
}
RATES = {"small": 0.008, "wide": 0.004}
OUTER_RATES = {2: 0.6, 4: 0.8, 8: 0.8}  # the strategy's, by the number of hosts
OUTER_MOMENTUM = 0.7
SEEDS_APART = {"small": 2, "wide": 1}


class Simulations:
    """A run that is already in `results` is not repeated. `trial` makes them few and short."""

    def __init__(self, results: Path, trial: bool) -> None:
        self.results, self.trial = results, trial

    def loss(self, train: Callable[..., float], **arguments: Any) -> float:
        path = self.results / ("_".join(f"{key}={arguments[key]}" for key in sorted(arguments)) + ".json")
        if not path.exists():
            path.write_text(json.dumps(train(**arguments)))
            print(path.stem, path.read_text(), flush=True)
        return json.loads(path.read_text())

    def change(self, train: Callable[..., float], seeds: int, steps: int, **arguments: Any) -> str:
        """Returns the held-out loss against that with exact gradients, in per cent."""
        if self.trial:
            seeds, steps = 1, steps // 8
        shared = {"optimizer": "AdamW"} | {
            key: arguments[key] for key in {"model", "optimizer", "rate"} & {*arguments}
        }
        exact = functools.partial(self.loss, together, **shared, ranks=1, bits=(32, 32), steps=steps)
        ours = functools.partial(self.loss, train, **arguments, steps=steps)
        return plus_minus([100 * (ours(seed=seed) / exact(seed=seed) - 1) for seed in range(1, seeds + 1)])

    def optimizers(self) -> str:
        rows = []
        for name, (rate, default, seeds) in OPTIMIZERS.items():
            change = functools.partial(
                self.change, together, seeds, 500, model="small", optimizer=name, rate=rate, ranks=4
            )
            at_four = "" if default == (4, 4) else change(bits=(4, 4))
            rows.append([name, rate, seeds, default[0], change(bits=default), at_four])
        return table(
            ["Optimizer", "Learning rate", "Seeds", "Default bits", "Loss, %", "With `bits=4`, %"], rows
        )

    def hosts(self) -> str:
        rows = []
        for model, seeds in SEEDS_APART.items():
            for every, bits in (32, 4), (16, 2):
                arguments = {"model": model, "rate": RATES[model], "every": every, "bits": bits}
                cells = [
                    self.change(
                        apart,
                        seeds,
                        1000,
                        hosts=hosts,
                        outer_lr=rate,
                        outer_momentum=OUTER_MOMENTUM,
                        **arguments,
                    )
                    for hosts, rate in OUTER_RATES.items()
                ]
                setting = f"`sync_every={every}`" if bits == 4 else f"`sync_every={every}, bits={bits}`"
                ratio = every * fewer_bytes(start(model, 0), bits)
                rows.append([model.capitalize(), setting, f"{ratio:.0f}x", seeds, *cells])
        return table(
            ["GPT", "Setting", "Fewer bytes", "Seeds", *(f"{hosts} hosts, %" for hosts in OUTER_RATES)], rows
        )
