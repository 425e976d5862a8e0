"""Makes the table of the methods that exchange rarely, and draws their time to a target loss."""

import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from report import load, loss_changes, plus_minus, relative_curve, steps_to_target
from training import WARM_UP
from wire.page import table

LABELS = {
    "ddp": "stock DDP",
    "cgx-4": "cgx, default",
    "sync": "cgx, sync_every=32",
    "post-local": "post-local SGD, every 32 steps",
    "accumulate": "stock DDP, accumulating 32 batches",
}
DRAWN = ("ddp", "cgx-4", "sync")
TARGET = 1.05  # of stock DDP's final loss


def seconds_for(steps: float, method: str, link: dict[str, dict[str, float]]) -> float:
    if method != "sync":
        return steps * link[method]["mean_seconds"]
    return WARM_UP * link["cgx-4"]["mean_seconds"] + (steps - WARM_UP) * link["sync-warm"]["mean_seconds"]


def rare_runs(results: Path, images: Path) -> str:
    """`results` has paired.py's runs of the GPT, and link.py's output for each rate, as in 100mbit.json."""
    runs = load(results, "gpt", LABELS)
    paths = {int(path.name.removesuffix("mbit.json")): path for path in results.glob("*mbit.json")}
    links = {rate: json.loads(paths[rate].read_text())["gpt"] for rate in sorted(paths)}
    slowest = links[min(links)]
    steps = {method: steps_to_target(relative_curve(runs, method), TARGET) for method in DRAWN}

    figure, axes = plt.subplots(figsize=(6.5, 3.4), layout="constrained")
    for method in filter(steps.get, DRAWN):
        seconds = [seconds_for(steps[method], method, link) for link in links.values()]
        axes.plot([*links], seconds, "o-", label=LABELS[method])
    axes.set(xscale="log", yscale="log", xlabel="link rate, Mbit/s", ylabel="seconds to the target loss")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(images / "time-to-target.png", dpi=90)

    rows = []
    for method, curves in runs.items():
        loss = statistics.mean(curve[-1]["loss"] for curve in curves.values())
        change = "" if method == "ddp" else plus_minus(loss_changes(runs, method))
        arrival = "" if method not in steps else f"{steps[method]:.0f}" if steps[method] else "not reached"
        rows.append([LABELS[method], len(curves), f"{loss:.4f}", change, arrival])
    ratio = slowest["ddp"]["bytes"] / slowest["sync-warm"]["bytes"]
    header = ["Method", "Seeds", "Loss", "Against stock DDP, %", "Steps to the target"]
    return (
        f"{table(header, rows)}\n\nOnce warm, `sync_every=32` sends {ratio:.0f}x fewer bytes than stock DDP."
    )
