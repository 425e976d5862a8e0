"""Runs clang-tidy once on each C++ file of the checkout, as the first of the given builds compiles it.

    tidy.py BUILD_DIRECTORY...

In a unity build the files that include torch are checked together, which saves parsing its headers for each.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The builds use GCC, and clang does not know all of its options.
OPTIONS = [
    "--quiet",
    "--extra-arg=-Wno-unknown-warning-option",
    "--extra-arg=-Wno-ignored-optimization-argument",
]


def sources_in(unit: Path) -> set[Path]:
    if unit.parent.name != "Unity":
        return {unit}
    return {Path(name) for name in re.findall(r'#include "(.+)"', unit.read_text())}


def check(unit: Path, build: str) -> bool:
    unity = ["--checks=-bugprone-suspicious-include"] if unit.parent.name == "Unity" else []
    command = ["clang-tidy", "-p", build, f"--config-file={ROOT / '.clang-tidy'}", *OPTIONS, *unity, unit]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(f"{unit}:\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode == 0


def main(builds: list[str]) -> int:
    listed = subprocess.check_output(["git", "ls-files", "*.cpp"], cwd=ROOT, text=True)
    unchecked = {ROOT / name for name in listed.splitlines()}
    units = {}
    for build in builds:
        for entry in json.loads(Path(build, "compile_commands.json").read_text()):
            unit = Path(entry["file"])
            if sources_in(unit) & unchecked:
                unchecked -= sources_in(unit)
                units[unit] = build
    for source in sorted(unchecked):
        print(f"not checked, as none of these builds compiles it: {source.relative_to(ROOT)}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, units, units.values()))
    print(f"clang-tidy found faults in {passed.count(False)} of {len(passed)} translation units")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
