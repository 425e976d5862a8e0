"""Writes tables and plots into docs/."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[2] / "docs"
# Each contender's label and colour.
STYLES = {
    "gloo": ("Gloo", "tab:gray"),
    "ddp": ("stock DDP", "tab:gray"),
    "mpi": ("Open MPI", "tab:olive"),
    "bf16": ("bf16 hook", "tab:orange"),
    "powersgd": ("PowerSGD, rank 4", "tab:purple"),
    "none": ("no communication", "black"),
    "cgx32": ("cgx, exact", "tab:green"),
    "cgx4": ("cgx, 4 bits", "tab:blue"),
    "cgx2": ("cgx, 2 bits", "tab:cyan"),
}


def label(contender: str) -> str:
    return STYLES[contender][0]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def byte_count(size: int) -> str:
    unit = min(2, (size.bit_length() - 1) // 10)
    return f"{size / 1024**unit:.3g} {['B', 'KiB', 'MiB'][unit]}"


def link(mbit: int | None) -> str:
    return "one host" if mbit is None else f"{mbit / 1000:g} Gbit/s"


def draw(axes: Axes, series: dict[int, dict[str, float]]) -> None:
    for contender in next(iter(series.values())):
        name, colour = STYLES[contender]
        axes.plot([*series], [point[contender] for point in series.values()], ".-", label=name, color=colour)
    axes.grid(alpha=0.3)


def save(figure: Figure, name: str) -> None:
    figure.axes[0].legend(frameon=False)
    figure.savefig(DOCS / "images" / f"{name}.png", dpi=90, bbox_inches="tight")


def replace_section(name: str, text: str, page: Path = DOCS / "performance.md") -> None:
    between_markers = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    content, found = between_markers.subn(lambda _: text + "\n", page.read_text(), count=1)
    if not found:
        raise ValueError(f"{page} has no section marked <!-- {name} -->")
    page.write_text(content)
