"""A table's rows as LaTeX, CSV and Markdown. Every cell stays text in each."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

Rows = Sequence[dict[str, str]]

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "[": "{[}",
        "*": "{*}",
    },
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ", "\r": " "},
    **{"±": r"$\pm$", "×": r"$\times$", "≤": r"$\le$", "≥": r"$\ge$", "–": "--"},
}
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?( ?± ?[\d.]+)?[%×]?( \(.*\))?|–")


def number(value: Any, form: str) -> str:
    return "–" if value is None or math.isnan(value) else format(value, form)


def _latex(text: str) -> str:
    def spelt(character: str) -> str:
        # pdflatex sets Latin letters with accents by itself, and stops at other scripts.
        latin = character.isascii() or (
            ord(character) < 0x100 and len(unicodedata.normalize("NFD", character)) > 1
        )
        return _LATEX.get(character, character if latin else f"U+{ord(character):04X}")

    return "".join(map(spelt, text))


def _numeric(rows: Rows) -> list[bool]:
    return [all(_NUMBER.fullmatch(row[column]) for row in rows) for column in rows[0]]


def latex(rows: Rows) -> str:
    """A tabular, for a document that loads booktabs."""
    head, *body = (
        " & ".join(map(_latex, cells)) + r" \\" for cells in (rows[0], *(row.values() for row in rows))
    )
    columns = "".join("r" if numeric else "l" for numeric in _numeric(rows))
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            head,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )


def as_csv(rows: Rows) -> str:
    def inert(cell: str) -> str:  # a spreadsheet would run it as a formula
        return (
            f"'{cell}"
            if cell.startswith(("=", "+", "-", "@", "\t")) and not _NUMBER.fullmatch(cell)
            else cell
        )

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows[0], *(map(inert, row.values()) for row in rows)])
    return text.getvalue()


def markdown(rows: Rows) -> str:
    def line(cells: Any) -> str:
        return (
            "| "
            + " | ".join(re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(c.split())) for c in cells)
            + " |\n"
        )

    rule = "|" + "|".join("---:" if numeric else "---" for numeric in _numeric(rows)) + "|\n"
    return line(rows[0]) + rule + "".join(line(row.values()) for row in rows)


RENDERERS = {"tex": latex, "csv": as_csv, "md": markdown}
