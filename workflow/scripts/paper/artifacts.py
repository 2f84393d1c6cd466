"""The command line that every figure's and table's script has: a file to write, and tidy tables to read."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import pandas as pd

from paper import formats
from revpipe import results
from revpipe.errors import RevpipeError
from revpipe.files import write_atomically

_REHEARSAL = "rehearsal of "
_MAY_BE_EMPTY = ("projected", "bubble_simulated")  # they need a run on three ranks, or an emulated one
Size = tuple[float, float] | Callable[[dict[str, pd.DataFrame]], tuple[float, float]]


class _Tables(dict[str, pd.DataFrame]):
    def __missing__(self, name: str) -> NoReturn:
        sys.exit(f"revpipe: error: this also needs the tidy table {name}.csv")


def is_rehearsal(scale: str) -> bool:
    return scale.startswith(_REHEARSAL)


def _scale(folder: Path) -> str:
    folder = folder.absolute()
    return _REHEARSAL * (folder.parent.name == "rehearsal") + folder.name


def _given(out: str) -> tuple[argparse.Namespace, dict[str, _Tables]]:
    """The arguments, and the tables of each scale."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("out", type=Path, help=out)
    parser.add_argument("tables", type=Path, nargs="*", help="such as results/reference/memory.csv")
    parser.add_argument("--results", type=Path, help="the scale's folder, for a figure that reads no table")
    parser.add_argument(
        "--settings", type=json.loads, default={}, help="as JSON, such as the claims' thresholds"
    )
    given, scales = parser.parse_args(), defaultdict(_Tables)
    if given.out.exists() and given.out.read_bytes().startswith(b"format_version,"):
        parser.error(f"the first argument is the file to write, and {given.out} is a tidy table")
    for file in given.tables:
        try:
            table = results.load(str(file.parent.absolute()), tables=[file.stem])[file.stem]
        except RevpipeError as error:
            sys.exit(f"revpipe: error: cannot use {file}: {error}")
        scales[_scale(file.parent)][file.stem] = table.assign(scale=_scale(file.parent))
    return given, scales or {_scale(given.results) if given.results else "none": _Tables()}


def plot(draw: Callable[..., None], size: Size) -> None:
    """`draw(figure, tables)` fills a figure of `size` inches. Further scales are drawn below the first."""
    from paper import style  # a table need not wait for matplotlib

    given, scales = _given("the figure, as .pdf, .png or .svg")
    drawn = {
        s: own
        for s, own in scales.items()
        if not any(t.empty for n, t in own.items() if n not in _MAY_BE_EMPTY)
    }
    sizes = [size(tables) if callable(size) else size for tables in drawn.values()] or [(style.COLUMN, 2)]
    width, height = map(max, zip(*sizes, strict=True))
    with style.canvas(given.out, (width, height), len(scales)) as parts:
        for part, (scale, tables) in zip(parts, scales.items(), strict=True):
            if scale in drawn:
                draw(part, tables)
            else:
                style.nothing(
                    part.subplots(), "every run for this figure ran out of memory,\nor did not measure this"
                )
            style.provenance(part, scale, tables.values())
            if is_rehearsal(scale):
                style.watermark(part, "REHEARSAL")


def tabulate(rows: Callable[..., Iterator[dict[str, str]]], compares: bool = False) -> None:
    """`rows(tables, **settings)` gives the cells as text. Further scales' rows follow the first's.

    A table that `compares` instead gets the second scale's tables as its second argument.
    """
    given, scales = _given("the table, which is written as .csv, .tex and .md")
    if compares:
        calls = {next(iter(scales)): list(scales.values())[:2]}
    else:
        calls = {name: [tables] for name, tables in scales.items()}
    cells = [{"Scale": name, **row} for name, own in calls.items() for row in rows(*own, **given.settings)]
    used = [column for column in cells[0] if any(row[column] for row in cells)]
    cells = [{column: row[column] for column in used} for row in cells]
    for kind, render in formats.RENDERERS.items():
        write_atomically(given.out.with_suffix(f".{kind}"), render(cells))
