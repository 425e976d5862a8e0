"""The command ``python -m lightning_cgx``."""

import argparse
import sys
from collections.abc import Callable

from lightning_cgx._backend import info
from lightning_cgx._launch import doctor


def _whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def _devices(text: str) -> int | None:
    return None if text in ("auto", "-1") else _whole_number(1, 1024)(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m lightning_cgx")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, what was built and the vector path in use")
    check = commands.add_parser(
        "doctor",
        help="check a launch without training",
        description="Checks a launch without training. Start it just as you would start the training script.",
    )
    add = check.add_argument
    add("--json", action="store_true", help="print a line of JSON from each process")
    add("--bandwidth", action="store_true", help="time an all-reduce, exact and compressed")
    add("--devices", type=_devices, metavar="N", help="as given to the Trainer (default: all visible GPUs)")
    add("--num-nodes", type=_whole_number(1, 1 << 17), default=1, metavar="N", help="as given to the Trainer")
    add("--assume-gpus", type=_whole_number(0, 1024), metavar="N", help="plan as if each process saw N GPUs")
    add("--timeout", type=float, metavar="SECONDS", help="how long to wait for all processes (default: 600)")
    return parser


def main() -> int:
    options = _parser().parse_args()
    if options.command == "doctor":
        return doctor.run(options)
    print(info.report())
    return 0


if __name__ == "__main__":
    sys.exit(main())
