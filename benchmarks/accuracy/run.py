"""Repeats the measurements of docs/accuracy.md, and rewrites its tables and plots.

Needs user namespaces, Fashion-MNIST, and for the times a machine that does nothing else. Finished runs are
kept in --results, so it can be stopped and started again. Delete them after a change to the library.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import rarely  # noqa: E402
import report  # noqa: E402
import torch  # noqa: E402
from simulated_tables import Simulations  # noqa: E402
from wire import page  # noqa: E402

SLOW_LINK = HERE.parents[1] / "tests" / "tools" / "slow-link"


class Sections:
    """Each method that is named in ALL measures one part of the page, and returns its text."""

    ALL = ("short", "long", "remedies", "optimizers", "pretrained", "unlike", "rare", "hosts", "sharded")

    def __init__(self, results: Path, images: Path, trial: bool) -> None:
        self.results, self.images, self.trial = results, images, trial
        simulations = Simulations(self.folder("simulated"), trial)
        self.remedies, self.optimizers, self.hosts = (
            simulations.remedies,
            simulations.optimizers,
            simulations.hosts,
        )

    def folder(self, name: str) -> Path:
        (path := self.results / name).mkdir(parents=True, exist_ok=True)
        return path

    def paired(self, name: str, arguments: str, *, seeds: int, steps: int, trial_steps: int = 10) -> Path:
        if self.trial:
            seeds, steps = 1, trial_steps
        counts = f"--seeds {seeds} --steps {steps}"
        command = [sys.executable, HERE / "paired.py", self.folder(name), *f"{arguments} {counts}".split()]
        subprocess.run(command, check=True)
        return self.folder(name)

    def keep_output(self, path: Path, *command: object) -> str:
        if not path.exists():
            lines = []
            with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
                for line in process.stdout or ():
                    print(line, end="", flush=True)  # minutes of silence would look like a hang
                    lines.append(line)
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, process.args)
            path.write_text("".join(lines))
        return path.read_text().strip()

    def on_link(self, path: Path, rate: str, arguments: str = "") -> None:
        self.keep_output(path, SLOW_LINK, rate, "1,1", sys.executable, HERE / "link.py", *arguments.split())

    def short(self) -> str:
        folder = self.paired("short", "", seeds=12, steps=200)
        self.on_link(folder / "link.json", "100mbit")
        return report.short_runs(folder, self.images)

    def long(self) -> str:
        folder = self.paired("long", "--tasks gpt --methods ddp cgx-4 cgx-2 --ranks 4", seeds=3, steps=2000)
        return report.table_by_step(report.load(folder, "gpt"))

    def pretrained(self) -> str:
        folder = self.paired("pretrained", "--tasks distilgpt2 --methods ddp cgx-4 cgx-2", seeds=1, steps=40)
        return report.table_by_step(report.load(folder, "distilgpt2"))

    def unlike(self) -> str:
        torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
        seeds = 1 if self.trial else 5
        return self.keep_output(self.results / "unlike.md", *torchrun, HERE / "unlike.py", "--seeds", seeds)

    def rare(self) -> str:
        arguments = f"--tasks gpt --methods {' '.join(rarely.LABELS)} --rate-factor 1.5"
        folder = self.paired("rare", arguments, seeds=3, steps=1000, trial_steps=160)
        for rate in ["100mbit"] if self.trial else ["5mbit", "20mbit", "100mbit", "1000mbit"]:
            self.on_link(
                folder / f"{rate}.json", rate, "--tasks gpt --methods ddp cgx-4 sync-warm --steps 45"
            )
        return rarely.rare_runs(folder, self.images)

    def sharded(self) -> str:
        arguments = "--tasks gpt --methods hsdp cgx-sharded --ranks 4"
        return report.sharded_runs(self.paired("sharded", arguments, seeds=4, steps=200))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=Sections.ALL, default=Sections.ALL, help="the sections")
    parser.add_argument("--results", type=Path, default=HERE.parents[1] / "build" / "accuracy")
    parser.add_argument("--trial", action="store_true", help="makes a few short runs, for a copy of the page")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    results, docs = options.results, page.DOCS
    if options.trial:
        results = docs = results / "trial"
        (docs / "images").mkdir(parents=True, exist_ok=True)
        shutil.copy(page.DOCS / "accuracy.md", docs)
    sections = Sections(results, docs / "images", options.trial)
    for name in options.only:
        text = getattr(sections, name)()
        print(f"{name}\n\n{text}\n", flush=True)
        page.replace_section(name, text, docs / "accuracy.md")


if __name__ == "__main__":
    main()
