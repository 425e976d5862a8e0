"""Prints the table of the methods that exchange rarely, and draws the time to a target loss against the link.

    python benchmarks/accuracy/rarely.py RESULTS docs/images

RESULTS has paired.py's runs of the GPT, and link.py's output for each rate, as in 100mbit.json.
"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from report import load, loss_changes, mean_and_error, relative_curve, steps_to_target
from training import WARM_UP

LABELS = {
    "ddp": "stock DDP",
    "cgx-4": "cgx, default",
    "sync": "cgx, sync_every=32",
    "sync-momentum": "the same with outer_momentum=0.65",
    "post-local": "post-local SGD, every 32 steps",
    "accumulate": "stock DDP, accumulating 32 batches",
}
DRAWN = ("ddp", "cgx-4", "sync")
TARGET = 1.05  # of stock DDP's final loss


def seconds_for(steps: float, method: str, link: dict[str, dict[str, float]]) -> float:
    if method != "sync":
        return steps * link[method]["mean_seconds"]
    return WARM_UP * link["cgx-4"]["mean_seconds"] + (steps - WARM_UP) * link["sync-warm"]["mean_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("images", type=Path)
    arguments = parser.parse_args()
    runs = load(arguments.results, "gpt", LABELS)
    paths = {int(path.name.removesuffix("mbit.json")): path for path in arguments.results.glob("*mbit.json")}
    links = {rate: json.loads(paths[rate].read_text())["gpt"] for rate in sorted(paths)}

    print("| Method | Seeds | Loss | Against stock DDP, % |\n|---|--:|--:|--:|")
    for method, curves in runs.items():
        loss = statistics.mean(curve[-1]["loss"] for curve in curves.values())
        change = (
            "" if method == "ddp" else "{:+.2f} ± {:.2f}".format(*mean_and_error(loss_changes(runs, method)))
        )
        print(f"| {LABELS[method]} | {len(curves)} | {loss:.4f} | {change} |")
    slowest = links[min(links)]
    print(f"Once warm, {slowest['ddp']['bytes'] / slowest['sync-warm']['bytes']:.0f}x fewer bytes")

    figure, axes = plt.subplots(figsize=(6.5, 3.4), layout="constrained")
    for method in DRAWN:
        steps = steps_to_target(relative_curve(runs, method), TARGET)
        seconds = [seconds_for(steps, method, link) for link in links.values()]
        print(LABELS[method], f"{steps:.0f} steps:", ", ".join(f"{each:.1f} s" for each in seconds))
        axes.plot([*links], seconds, "o-", label=LABELS[method])
    axes.set(xscale="log", yscale="log", xlabel="link rate, Mbit/s", ylabel="seconds to the target loss")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(arguments.images / "time-to-target.png", dpi=90)


if __name__ == "__main__":
    main()
