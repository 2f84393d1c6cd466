"""The predicted memory of each method at real sizes, and the longest context or largest microbatch that fits.

A size is the tokens of one sequence, or the images of a microbatch. "Predicted GB" is the fullest device's
total at the row's size, and "Predicted max." the largest size that fits; "(host)" says that the host's memory
is full first. "Reversal loses" marks each rival that does better. predict_fit.py lists the assumptions.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from paper import artifacts

_NAMES = {"vit-l": "ViT-L", "llama-8b": "Llama 8B", "llama-70b": "Llama 70B"}
_TOTAL, _LARGEST, _LOSES = "Predicted GB", "Predicted max.", "Reversal loses"
_NO_FIT = "does not fit"
_NOTES = {"host": " (host)", "sizes tried": " (or more)"}


def _gigabytes(row: Any) -> float:
    """Return its total as it is printed, so that no loss is claimed that the reader cannot see."""
    return round(int(row.total_bytes) / 1e9, 1)


def _losses(reverse: Any, rival: Any) -> str:
    in_total, in_size = _gigabytes(rival) < _gigabytes(reverse), rival.largest_size > reverse.largest_size
    if in_total and in_size:
        return "in both"
    return "in GB" if in_total else "in size" if in_size else ""


def _cells(row: Any, reverse: Any) -> dict[str, str]:
    over = " (over)" if row.total_bytes > row.device_bytes else ""
    largest = f"{row.largest_size:,}{_NOTES.get(row.limited_by, '')}"
    return {
        _TOTAL: f"{_gigabytes(row):.1f}{over}",
        _LARGEST: largest if row.largest_size else _NO_FIT,
        _LOSES: _losses(reverse, row),
    }


def _label(row: Any, method: str) -> dict[str, str]:
    return {
        "Model": _NAMES.get(row.model, row.model),
        "Ranks × replicas": f"{row.ranks} × {row.replicas} = {row.devices}",
        "Method": method,
        "Size": f"{row.usual_size:,} {row.unit}",
    }


def rows(tables: dict[str, pd.DataFrame]) -> Iterator[dict[str, str]]:
    for _, group in tables["fit"].groupby(["model", "devices"], sort=False):
        methods = {str(row.method): row for row in group.itertuples()}
        reverse = methods["reverse"]
        if (group["limited_by"] == "state").all():
            yield _label(reverse, "any") | {_TOTAL: _NO_FIT, _LARGEST: _NO_FIT, _LOSES: ""}
            continue
        for method, row in methods.items():
            yield _label(row, method) | _cells(row, reverse)


if __name__ == "__main__":
    artifacts.tabulate(rows)
