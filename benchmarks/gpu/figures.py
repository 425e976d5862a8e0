"""Measures on this machine's GPUs, and rewrites the tables of docs/gpu.md. `make gpu-figures` runs it.

Each table is written as soon as it is known. A run that fails or is out of time is shown as such, the
others go on, and the exit status is then 1.
"""

import argparse
import dataclasses
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import gpu_routes
import pretraining
import step_time
import torch
from gpt import Shape, count_parameters
from gpu_routes import Route

CHECKOUT = Path(__file__).resolve().parents[2]
FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class Plan:
    hardware: str
    step_route: Route
    step_ranks: int
    step_shape: Shape
    step_batch: int  # of each rank
    compressed_route: Route
    exact_route: Route
    recipe: pretraining.Recipe


def plan_for(gpus: int, name: str) -> Plan:
    # NVLink would leave nothing to measure, so the routes over NCCL all insist on compression.
    step_route = gpu_routes.CUDA_NCCL if gpus > 1 else gpu_routes.CUDA_LOOPBACK
    if gpus >= 4:
        compressed = exact = dataclasses.replace(gpu_routes.CUDA_NCCL, ranks=gpus, gpus=gpus)
    else:
        # NCCL's kernels would spin while the other ranks of their GPU wait for a turn. One process
        # computes the exact average sooner than these could exchange it.
        compressed = dataclasses.replace(gpu_routes.CUDA_SHARED, ranks=max(4, 2 * gpus), gpus=gpus)
        exact = dataclasses.replace(gpu_routes.CUDA_NCCL, ranks=1)
    batch = max(1, 48 // compressed.ranks) * compressed.ranks
    recipe = pretraining.Recipe(Shape(11, 512, 16384, 256), batch, steps=1000, warm_up=60, held_out=512)
    hardware = f"{gpus} x {name}, with torch {torch.__version__}"
    return Plan(hardware, step_route, max(2, gpus), Shape(12, 768, 50257, 1024), 4, compressed, exact, recipe)


def table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ("| " + " | ".join(map(str, line)) + " |" for line in (header, ["---"] * len(header), *rows))
    return "\n".join([caption, "", *lines])


def millions(shape: Shape) -> str:
    return f"{count_parameters(shape) / 1e6:.3g} M parameters"


class Figures:
    def __init__(self, plan: Plan, page: Path, seconds: float) -> None:
        self.plan, self.page, self.end = plan, page, time.time() + seconds
        self.has_failed = False

    def share(self, fraction: float) -> float:
        """Of the seconds that are left."""
        return fraction * (self.end - time.time())

    def attempt(self, measure: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Returns None if it fails."""
        try:
            return measure(*args, **options)
        except (AssertionError, subprocess.SubprocessError):
            traceback.print_exc()
            self.has_failed = True
            return None

    def on_ranks(self, route: Route, function: Callable[..., Any], *args: Any, seconds: float) -> Any:
        results = self.attempt(gpu_routes.run_on_gpus, route, function, *args, deadline=seconds)
        return results and results[0]

    def write(self, section: str, text: str) -> None:
        marked = re.compile(rf"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
        content = self.page.read_text()
        if not marked.search(content):
            raise ValueError(f"{self.page} has no section marked <!-- {section} -->")
        self.page.write_text(marked.sub(lambda old: f"{old[1]}{text}\n{old[2]}", content))
        print("\n".join(f"figure: {line}" for line in ["", *text.splitlines()]), flush=True)

    def kernels(self) -> None:
        command = [
            sys.executable,
            CHECKOUT / "benchmarks/kernels.py",
            "--device",
            "cuda",
            "--codecs",
            "hadamard",
        ]
        output = self.attempt(subprocess.check_output, command, text=True, timeout=self.share(0.15))
        self.write("kernels", output.strip() if output else f"The kernels' benchmark {FAILED}.")

    def steps(self) -> None:
        plan = self.plan
        timings = {
            contender: self.on_ranks(
                plan.step_route,
                step_time.time_steps,
                contender,
                plan.step_shape,
                plan.step_batch,
                seconds=self.share(0.2),
            )
            for contender in step_time.CONTENDERS
        }
        caption = (
            f"On {plan.hardware}: {plan.step_ranks} ranks, {millions(plan.step_shape)}, and "
            f"{plan.step_batch * plan.step_shape.length} tokens for each rank."
        )
        if plan.step_route.ranks_per_host:
            caption += "\nThe ranks take turns on one GPU and talk through sockets, unlike a cluster's."
        stock = timings[step_time.STOCK]
        rows = [
            (name, f"{1e3 * each.seconds:.1f} ms", f"{stock.seconds / each.seconds:.2f}x" if stock else "")
            if each
            else (name, FAILED, "")
            for name, each in timings.items()
        ]
        text = table(caption, ["Gradients", "A step", "Speed over stock DDP's"], rows)
        if ours := timings[step_time.OURS]:
            caption = (
                f"Under the profiler, a bucket takes {1e3 * ours.host_seconds:.2f} ms of the host's time."
            )
            rows = [
                (name, count, f"{1e3 * seconds:.2f} ms") for name, (count, seconds) in ours.kernels.items()
            ]
            text += "\n\n" + table(caption, ["Kernel", "Launches in a step", "GPU's time"], rows)
        self.write("step", text)

    def accuracy(self, rows: Path) -> None:
        plan, recipe = self.plan, self.plan.recipe
        pretraining.write_rows(recipe, rows)

        def run(route: Route, seed: int, bits: int, steps: int | None, share: float) -> Any:
            arguments = recipe, rows, seed, bits, steps, time.time() + self.share(0.65 * share)
            return self.on_ranks(route, pretraining.pretrain, *arguments, seconds=self.share(share))

        # It is the slowest, and the others take as many steps as it has had time for.
        if not (ours := run(plan.compressed_route, 0, 4, None, 0.6)):
            self.write("pretraining", f"The pretraining {FAILED}.")
            return
        exact = run(plan.exact_route, 0, 32, ours.steps, 0.7)
        other = run(plan.exact_route, 1, 32, ours.steps, 0.95)

        def row(name: str, route: Route, outcome: pretraining.Outcome | None) -> tuple[object, ...]:
            if not outcome:
                return name, route.ranks, FAILED, "", ""
            change = (
                f"{100 * (outcome.loss / exact.loss - 1):+.2f} %" if exact and outcome is not exact else ""
            )
            return name, route.ranks, f"{outcome.loss:.4f}", change, f"{outcome.saving:.1f}x"

        caption = (
            f"On {plan.hardware}: {millions(recipe.shape)}, and {ours.steps} steps of "
            f"{recipe.batch * recipe.shape.length} tokens."
        )
        header = ["Gradients", "Ranks", "Held-out loss", "Against exact", "Fewer bytes"]
        lines = (
            row("Exact", plan.exact_route, exact),
            row("4 bits", plan.compressed_route, ours),
            row("Exact, with another seed", plan.exact_route, other),
        )
        self.write("pretraining", table(caption, header, lines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=400, help="within which it ends")
    seconds = parser.parse_args().seconds
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    figures = Figures(
        plan_for(torch.cuda.device_count(), torch.cuda.get_device_name()), CHECKOUT / "docs/gpu.md", seconds
    )
    figures.kernels()
    figures.steps()
    with tempfile.TemporaryDirectory() as directory:
        figures.accuracy(Path(directory, "rows.pt"))
    return int(figures.has_failed)


if __name__ == "__main__":
    sys.exit(main())
