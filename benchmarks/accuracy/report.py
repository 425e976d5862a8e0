"""Prints the tables of docs/accuracy.md and draws its plots, from what paired.py and link.py have written.

    python benchmarks/accuracy/report.py RESULTS docs/images

The long runs are those in RESULTS/long, and the sharded ones those in RESULTS/sharded.
"""

import argparse
import itertools
import json
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Curve = list[dict[str, float]]
Runs = dict[str, dict[int, Curve]]  # by method and seed

TITLES = {"gpt": "GPT, AdamW", "convnet": "Convolutional net, SGD"}
LABELS = {
    "ddp": "stock DDP",
    "cgx-4": "cgx, default",
    "cgx-2": "cgx, bits=2",
    "minmax-4": "minmax, 4 bits, blocks of 1024",
    "bf16": "bf16 hook",
    "powersgd": "PowerSGD, rank 4",
}
COLOURS = {method: f"C{number}" for number, method in enumerate(LABELS)}
# A run has arrived when its loss is within this factor of stock DDP's final loss on the same seed.
TARGET = 1.03


def load(results: Path, task: str, labels: dict[str, str] = LABELS) -> Runs:
    runs: Runs = defaultdict(dict)
    for path in results.glob(f"{task}_*.json"):
        run = json.loads(path.read_text())
        runs[run["method"]][run["seed"]] = run["curve"]
    return {method: runs[method] for method in labels if method in runs}


def pairs(runs: Runs, method: str) -> list[tuple[Curve, Curve]]:
    return [(curve, runs["ddp"][seed]) for seed, curve in runs[method].items() if seed in runs["ddp"]]


def loss_changes(runs: Runs, method: str, index: int = -1) -> list[float]:
    return [100 * (ours[index]["loss"] / stock[index]["loss"] - 1) for ours, stock in pairs(runs, method)]


def mean_and_error(values: list[float]) -> tuple[float, float]:
    return statistics.mean(values), statistics.stdev(values) / math.sqrt(len(values))


def relative_curve(runs: Runs, method: str) -> list[tuple[float, float]]:
    """Returns each evaluated step, with the mean loss over stock DDP's final one."""
    both = pairs(runs, method)
    return [
        (point["step"], statistics.mean(ours[index]["loss"] / stock[-1]["loss"] for ours, stock in both))
        for index, point in enumerate(both[0][0])
    ]


def steps_to_target(curve: list[tuple[float, float]], target: float = TARGET) -> float | None:
    for (step, loss), (next_step, next_loss) in itertools.pairwise(curve):
        if loss > target >= next_loss:
            return step + (next_step - step) * (loss - target) / (loss - next_loss)
    return None


def print_table(task: str, runs: Runs, link: dict[str, Any]) -> None:
    final = [curve[-1] for curve in runs["ddp"].values()]
    loss, accuracy = (statistics.mean(point[key] for point in final) for key in ("loss", "accuracy"))
    print(f"\n{TITLES[task]}: stock DDP ends at a loss of {loss:.4f}, with {100 * accuracy:.2f} % right\n")
    print("| Method | Seeds | Loss, % | Right answers, points | Fewer bytes | Step, ms | To the target, s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for method in runs:
        both, seconds = pairs(runs, method), link[method]["seconds"]
        answers = [100 * (ours[-1]["accuracy"] - stock[-1]["accuracy"]) for ours, stock in both]
        changes = [
            "" if method == "ddp" else "{:+.2f} ± {:.2f}".format(*mean_and_error(values))
            for values in (loss_changes(runs, method), answers)
        ]
        steps = steps_to_target(relative_curve(runs, method))
        ratio = link["ddp"]["bytes"] / link[method]["bytes"]
        arrival = f"{steps * seconds:.1f}" if steps else "not reached"
        cells = [LABELS[method], str(len(both)), *changes, f"{ratio:.1f}x", f"{1000 * seconds:.0f}", arrival]
        print("|", " | ".join(cells), "|")


def print_long_table(task: str, runs: Runs) -> None:
    """Shows whether the distance from stock DDP grows as training goes on."""
    steps = [point["step"] for point in next(iter(runs["ddp"].values()))]
    print(f"\n{TITLES[task]}, the long runs\n")
    print("| Method | Seeds |", " | ".join(f"Step {step}" for step in steps), "|")
    print("|---|--:|" + "--:|" * len(steps))
    for method, curves in runs.items():
        cells = [
            f"{statistics.mean(curve[index]['loss'] for curve in curves.values()):.4f}"
            if method == "ddp"
            else "{:+.2f} ± {:.2f} %".format(*mean_and_error(loss_changes(runs, method, index)))
            for index in range(len(steps))
        ]
        print("|", " | ".join([LABELS[method], str(len(curves)), *cells]), "|")


def plot_changes(axes: Any, runs: Runs) -> None:
    methods = [method for method in runs if method != "ddp"]
    for row, method in enumerate(methods):
        changes = loss_changes(runs, method)
        mean, error = mean_and_error(changes)
        axes.scatter(changes, [row + 0.2] * len(changes), s=10, color=COLOURS[method], alpha=0.5)
        axes.errorbar(mean, row, xerr=error, fmt="o", color=COLOURS[method], capsize=4)
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(methods)), [LABELS[method] for method in methods])
    axes.invert_yaxis()
    axes.set_xlabel("held-out loss against stock DDP, %")


def plot_times(axes: Any, runs: Runs, link: dict[str, Any]) -> None:
    for method in runs:
        steps, losses = zip(*relative_curve(runs, method), strict=True)
        seconds = [step * link[method]["seconds"] for step in steps]
        axes.plot(seconds, losses, "o-", markersize=3, color=COLOURS[method], label=LABELS[method])
    axes.axhline(TARGET, color="grey", linewidth=0.8, linestyle="--")
    axes.set(xlabel="seconds on the slow link", ylabel="held-out loss / stock DDP's final loss", xlim=0)
    axes.legend(fontsize=7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("images", type=Path)
    arguments = parser.parse_args()
    link = json.loads((arguments.results / "link.json").read_text())
    changes, times = (plt.figure(figsize=(11, 3.6), layout="constrained") for _ in range(2))
    for column, (task, title) in enumerate(TITLES.items(), 1):
        runs = load(arguments.results, task)
        print_table(task, runs, link[task])
        if long_runs := load(arguments.results / "long", task):
            print_long_table(task, long_runs)
        plot_changes(changes.add_subplot(1, 2, column, title=title), runs)
        plot_times(times.add_subplot(1, 2, column, title=title), runs, link[task])
    if sharded := load(arguments.results / "sharded", "gpt", {"hsdp": "", "cgx-sharded": ""}):
        change = mean_and_error(loss_changes({**sharded, "ddp": sharded["hsdp"]}, "cgx-sharded"))
        print("\nSharded, against stock HSDP: {:+.2f} ± {:.2f} %".format(*change))
    arguments.images.mkdir(exist_ok=True)
    changes.savefig(arguments.images / "accuracy-loss.png", dpi=90)
    times.savefig(arguments.images / "accuracy-time.png", dpi=90)


if __name__ == "__main__":
    main()
