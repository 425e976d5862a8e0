"""Makes tables and plots of what paired.py and link.py have written."""

import itertools
import json
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from wire.page import table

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
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return statistics.mean(values), error


def plus_minus(values: list[float]) -> str:
    return "{:+.2f} ± {:.2f}".format(*mean_and_error(values)) if len(values) > 1 else f"{values[0]:+.2f}"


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


def short_table(runs: Runs, link: dict[str, Any]) -> str:
    final = [curve[-1] for curve in runs["ddp"].values()]
    loss, accuracy = (statistics.mean(point[key] for point in final) for key in ("loss", "accuracy"))
    rows = []
    for method in runs:
        both, seconds = pairs(runs, method), link[method]["seconds"]
        answers = [100 * (ours[-1]["accuracy"] - stock[-1]["accuracy"]) for ours, stock in both]
        changes = [
            "" if method == "ddp" else plus_minus(each) for each in (loss_changes(runs, method), answers)
        ]
        steps = steps_to_target(relative_curve(runs, method))
        ratio = link["ddp"]["bytes"] / link[method]["bytes"]
        arrival = f"{steps * seconds:.1f}" if steps else "not reached"
        rows.append([LABELS[method], len(both), *changes, f"{ratio:.1f}x", f"{1000 * seconds:.0f}", arrival])
    header = [
        "Method",
        "Seeds",
        "Loss, %",
        "Right answers, points",
        "Fewer bytes",
        "Step, ms",
        "To the target, s",
    ]
    return (
        f"Stock DDP ends at a loss of {loss:.4f}, with {100 * accuracy:.2f} % right.\n\n{table(header, rows)}"
    )


def table_by_step(runs: Runs) -> str:
    """Shows whether the distance from stock DDP grows as training goes on."""
    steps = [point["step"] for point in next(iter(runs["ddp"].values()))]
    rows = []
    for method, curves in runs.items():
        cells = [
            f"{statistics.mean(curve[index]['loss'] for curve in curves.values()):.4f}"
            if method == "ddp"
            else f"{plus_minus(loss_changes(runs, method, index))} %"
            for index in range(len(steps))
        ]
        rows.append([LABELS[method], len(curves), *cells])
    return table(["Method", "Seeds", *(f"Step {step}" for step in steps)], rows)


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


def short_runs(results: Path, images: Path) -> str:
    link = json.loads((results / "link.json").read_text())
    changes, times = (plt.figure(figsize=(11, 3.6), layout="constrained") for _ in range(2))
    parts = []
    for column, (task, title) in enumerate(TITLES.items(), 1):
        runs = load(results, task)
        parts.append(f"### {title}\n\n{short_table(runs, link[task])}")
        plot_changes(changes.add_subplot(1, 2, column, title=title), runs)
        plot_times(times.add_subplot(1, 2, column, title=title), runs, link[task])
    changes.savefig(images / "accuracy-loss.png", dpi=90)
    times.savefig(images / "accuracy-time.png", dpi=90)
    return "\n\n".join(parts)


def sharded_runs(results: Path) -> str:
    runs = load(results, "gpt", {"hsdp": "", "cgx-sharded": ""})
    changes = loss_changes({**runs, "ddp": runs["hsdp"]}, "cgx-sharded")
    return table(["Seeds", "Loss against stock HSDP, %"], [[len(changes), plus_minus(changes)]])
