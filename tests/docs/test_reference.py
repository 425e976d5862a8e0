"""The manual's tables say what the code does, and its links lead somewhere."""

import inspect
import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import lightning_cgx
from docs.unasked_features import try_all
from lightning_cgx import fabric
from lightning_cgx._compression import Compression
from support.ranks import run_ranks

CHECKOUT = Path(__file__).parents[2]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])
STRATEGIES = {
    "Trainer": lightning_cgx.CgxStrategy,
    "Fabric": fabric.CgxStrategy,
    "Sharded Trainer": lightning_cgx.CgxShardedStrategy,
    "Sharded Fabric": fabric.CgxShardedStrategy,
}


def rows_under(heading, page="reference.md"):
    """Returns the rows of a section's tables, with their heads."""
    section = (CHECKOUT / "docs" / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    return [[cell.strip().strip("`") for cell in line.split("|")[1:-1]] for line in lines]


def works(column, request):
    """`request` is some arguments, or the call of a method."""
    strategy = STRATEGIES.get(column)
    if request.endswith("()"):
        return hasattr(strategy or Compression, request.removesuffix("()"))
    arguments = eval(f"dict({request})")
    if strategy is None:
        return arguments.keys() <= inspect.signature(lightning_cgx.register_hook).parameters.keys()
    try:
        strategy(**arguments)
    except ValueError as error:
        assert any(name in str(error) for name in arguments), error
        return False
    return True


@pytest.mark.parametrize("column", [*STRATEGIES, "register_hook"])
def test_what_works_where(column):
    head, *rows = rows_under("What works where")
    stated = {row[1]: row[head.index(column)] for row in rows if row[1]}
    assert stated and stated == {each: "Yes" if works(column, each) else "No" for each in stated}


@pytest.mark.parametrize("column", [*STRATEGIES, "register_hook"])
def test_what_works_without_being_asked_for(column, tmp_path):
    if "Sharded" in column and torch.__version__ < "2.11.dev0":
        pytest.skip("needs torch 2.11")
    head, *rows = rows_under("What works where")
    stated = {re.match(r"\[(.*)\]", row[0])[1]: row[head.index(column)] for row in rows if not row[1]}
    strategy = STRATEGIES.get(column)
    for found in run_ranks(try_all, 2, column, strategy, tmp_path, backend=None if strategy else "cgx"):
        assert stated == {name: "Yes" if does_work else "No" for name, does_work in found.items()}


def test_every_argument_is_listed_with_its_default():
    rows = rows_under("Arguments")
    listed = {name: eval(default, {"timedelta": timedelta}) for name, default, _ in rows if name.islower()}
    taken = set()
    for function in (*STRATEGIES.values(), lightning_cgx.register_hook):
        parameters = inspect.signature(function).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
        assert defaults == {name: listed.get(name, "not listed") for name in defaults}
        taken |= defaults.keys()
    assert taken == listed.keys()


def test_the_versions_of_the_formats():
    rows = [row for row in rows_under("Stored formats", "architecture.md") if row[-1].startswith("k")]
    assert rows
    for _, version, _, constant in rows:
        name, path = constant.split("` in `")
        assert f"{name} = {version};" in (CHECKOUT / path).read_text()


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_has_its_target():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken, "\n".join(broken)
