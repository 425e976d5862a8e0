"""Runs clang-tidy once on each C++ file of the checkout, as the first of the given builds compiles it.

    tidy.py STAMP_DIRECTORY BUILD_DIRECTORY...

clang-tidy spends nearly all its time in the headers of the standard library, GoogleTest and torch. So
translation units that share those are joined and checked as one, unless their names collide.
A unit that passes leaves a stamp, and is skipped until it, a header, a flag or clang-tidy changes.
"""

import collections
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / ".clang-tidy"
# The options that bear on what the code means. The builds use GCC, and clang does not know all of the others.
MEANINGFUL = re.compile(r"(?<= )(?:-isystem |-std=|-[DUI])(?:\"[^\"]*\"|\S+)")


@dataclass(frozen=True)
class Unit:
    sources: tuple[Path, ...]  # several in a unity build
    options: tuple[str, ...]

    @functools.cached_property
    def text(self) -> str:
        """Not #includes, as some checks look only at the main file."""
        return "".join(source.read_text() for source in self.sources)

    @functools.cached_property
    def arguments(self) -> list[str]:
        return shlex.split(" ".join(self.options))

    @functools.cached_property
    def stamp(self) -> str:
        """A hash of all that the verdict depends on, which is the same in every copy of the checkout."""
        listing = ["clang++", "-M", "-xc++", "-", *self.arguments]
        rule = subprocess.run(listing, input=self.text, capture_output=True, text=True).stdout
        headers = shlex.split(rule.replace("\\\n", " "))[1:]
        digest = hashlib.sha256(f"{tool_version()}{self.options}".replace(str(ROOT), "").encode())
        for path in (__file__, CONFIG, *self.sources, *filter(os.path.isfile, headers)):
            digest.update(Path(path).read_bytes())
        return digest.hexdigest()

    def kind(self) -> tuple[str, ...]:
        """Units of one kind have their costly headers in common, and resolve an #include alike."""
        libraries = [name for name in ("-DCGX_TORCH", "-DGTEST") if name in " ".join(self.options)]
        return (*libraries[:1], *(option for option in self.options if option.startswith(("-I", "-U"))))

    def scope(self) -> str:
        """Units of one scope may define the same names."""
        directory = str(self.sources[0].parent).removesuffix("/vector")
        return "fuzzer" if self.sources[0].stem.endswith("_fuzzer") else directory


@functools.cache
def tool_version() -> str:
    return subprocess.check_output(["clang-tidy", "--version"], text=True)


def find_units(builds: list[str]) -> list[Unit]:
    listed = subprocess.check_output(["git", "ls-files", "*.cpp"], cwd=ROOT, text=True)
    unchecked = {ROOT / name for name in listed.splitlines()}
    units = []
    for build in builds:
        for entry in json.loads(Path(build, "compile_commands.json").read_text()):
            sources = [Path(entry["file"])]
            if sources[0].parent.name == "Unity":
                sources = list(map(Path, re.findall(r'#include "(.+)"', sources[0].read_text())))
            if unchecked.intersection(sources):
                unchecked.difference_update(sources)
                units.append(Unit(tuple(sources), tuple(MEANINGFUL.findall(entry["command"]))))
    for source in sorted(unchecked):
        print(f"not checked, as none of these builds compiles it: {source.relative_to(ROOT)}")
    return units


def batches_of(units: list[Unit]) -> list[list[Unit]]:
    """A batch has units of one kind, and at most one of each scope. The slowest come first."""
    batches = collections.defaultdict(list)
    taken: collections.Counter[tuple[tuple[str, ...], str]] = collections.Counter()
    for unit in units:
        taken[unit.kind(), unit.scope()] += 1
        batches[unit.kind(), taken[unit.kind(), unit.scope()]].append(unit)
    return sorted(batches.values(), key=lambda batch: -sum(len(unit.text) for unit in batch))


def faults_in(units: list[Unit]) -> str:
    """Returns what clang-tidy finds in the joined units, with each place given in its own file."""
    sources = [source for unit in units for source in unit.sources]
    joined = Unit(tuple(sources), tuple(dict.fromkeys(option for unit in units for option in unit.options)))
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as file:
        print(joined.text, file=file, flush=True)
        command = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", file.name, "--", *joined.arguments]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        return ""
    places = [f"{path}:{line + 1}" for path in sources for line in range(path.read_text().count("\n"))]
    report = f"{sources[0]}:\n{result.stdout}{result.stderr}"
    return re.sub(
        rf"{re.escape(file.name)}:(\d+)", lambda at: places[min(int(at[1]), len(places)) - 1], report
    )


def check(batch: list[Unit], stamps: Path) -> int:
    """Returns how many runs of clang-tidy found faults."""
    faults = faults_in(batch)
    if not faults:
        for unit in batch:
            (stamps / unit.stamp).touch()
        return 0
    if len(batch) > 1 and "clang-diagnostic-error" in faults:
        print(
            "checking these singly, as they do not compile when joined:", *(unit.sources[0] for unit in batch)
        )
        return sum(check([unit], stamps) for unit in batch)
    print(faults, flush=True)
    return 1


def main(stamps: Path, builds: list[str]) -> int:
    stamps.mkdir(parents=True, exist_ok=True)
    units = find_units(builds)
    changed = [unit for unit in units if not (stamps / unit.stamp).exists()]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = sum(pool.map(lambda batch: check(batch, stamps), batches_of(changed)))
    print(f"clang-tidy checked {len(changed)} of {len(units)} translation units; {failures} runs failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
