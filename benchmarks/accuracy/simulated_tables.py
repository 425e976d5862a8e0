"""The tables that come from simulated ranks. Settings were tuned on seeds that none of them uses."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from remedies import BITS, REMEDIES
from report import plus_minus
from simulated_ranks import fewer_bytes
from simulated_runs import apart, outer_defaults, rounding_errors, start, together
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
HOSTS = 2, 4, 8
SEEDS_APART = 2
LONG_RATE, SEEDS_OF_REMEDIES = 0.004, 2
UNTRAINED_REMEDIES = {"stratified rounding"}  # as it adds to the error


class Simulations:
    """A run that is already in `results` is not repeated. `trial` makes them few and short."""

    def __init__(self, results: Path, trial: bool) -> None:
        self.results, self.trial = results, trial

    def result(self, train: Callable[..., Any], **arguments: Any) -> Any:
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
        exact = functools.partial(self.result, together, **shared, ranks=1, bits=(32, 32), steps=steps)
        ours = functools.partial(self.result, train, **arguments, steps=steps)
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

    def remedies(self) -> str:
        shared = {"model": "long", "rate": LONG_RATE, "ranks": 4}
        errors = self.result(rounding_errors, **shared, steps=40 if self.trial else 400, seed=1)
        train = functools.partial(self.change, together, SEEDS_OF_REMEDIES, 2000, optimizer="AdamW", **shared)
        rows = []
        for name, make in REMEDIES.items():
            remedy = make()
            ratio = fewer_bytes(start("long", 0), (BITS + remedy.sum_bits) / 2)
            error = "" if remedy.feedback else f"{errors[name]:.2f}"
            loss = "" if name in UNTRAINED_REMEDIES else train(remedy=name)
            rows.append([name.capitalize(), f"{ratio:.1f}x", error, loss])
        return table(["What is changed", "Fewer bytes", "Squared error", "Loss, %"], rows)

    def hosts(self) -> str:
        rows = []
        for model, rate in RATES.items():
            for every, bits in (32, 4), (16, 2):
                arguments = {"model": model, "rate": rate, "every": every, "bits": bits}
                cells = [
                    self.change(
                        apart, SEEDS_APART, 1000, hosts=hosts, **outer_defaults(hosts, every), **arguments
                    )
                    for hosts in HOSTS
                ]
                setting = f"`sync_every={every}`" if bits == 4 else f"`sync_every={every}, bits={bits}`"
                ratio = every * fewer_bytes(start(model, 0), bits)
                rows.append([model.capitalize(), setting, f"{ratio:.0f}x", SEEDS_APART, *cells])
        return table(
            ["GPT", "Setting", "Fewer bytes", "Seeds", *(f"{hosts} hosts, %" for hosts in HOSTS)], rows
        )
