"""Keeps runs apart that differ in a swept setting, so that no line or row pools them."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

_BUDGETS = {"memory_budget": "budget", "total_memory": "total", "context_budget": "total"}


def _text(key: str, value: Any) -> str:
    if key == "schedule":
        return value
    if word := _BUDGETS.get(key):
        rounded = round(value / 2**20, 2)
        return f"{word} {rounded:g} MiB" if abs(rounded * 2**20 - value) < 1 else f"{word} {value} bytes"
    return f"{key} {value:.12g}" if isinstance(value, float) else f"{key} {value}"


def _settings(
    swept: Sequence[str], shown: Sequence[str], in_step: Sequence[str]
) -> dict[str, dict[str, Any]]:
    given = {text: {k: v for k, v in json.loads(text).items() if v is not None} for text in swept}
    for key in in_step:
        runs = [own for own in given.values() if "ranks" in own and isinstance(own.get(key), int)]
        follows = len({(own["ranks"], own[key]) for own in runs}) == len({own["ranks"] for own in runs})
        for own in runs:
            value = own.pop(key)
            own |= {} if follows else {f"{key} a rank": value / own["ranks"]}
    return {text: {k: v for k, v in own.items() if k not in shown} for text, own in given.items()}


def labels(table: pd.DataFrame, shown: Sequence[str] = (), in_step: Sequence[str] = ()) -> pd.Series:
    """For each row, the swept settings in which the table's runs differ, as text.

    The `shown` ones are left out, since an axis or a column has them. Those `in_step` grow with the ranks.
    They count only if one number of ranks has several values, and then by their value for one rank.
    """
    found = _settings(table["swept"].unique(), shown, in_step)
    keys = dict.fromkeys(key for settings in found.values() for key in settings)
    differing = [key for key in keys if len({str(own.get(key)) for own in found.values()}) > 1]
    texts = {
        swept: ", ".join(_text(key, own[key]) for key in differing if key in own)
        for swept, own in found.items()
    }
    return table["swept"].map(texts)


def split(
    table: pd.DataFrame, shown: Sequence[str] = (), in_step: Sequence[str] = ()
) -> list[tuple[str, pd.DataFrame]]:
    """The rows of each label, in the order of the sweep."""
    return list(table.groupby(labels(table, shown, in_step), sort=False))


def comparable(table: pd.DataFrame, shown: Sequence[str] = ()) -> list[tuple[str, pd.DataFrame]]:
    """As `split`. But a method for which a setting was not swept joins each of that setting's values."""
    parts, joined_parts, lent = split(table, shown), [], set()
    for label, rows in parts:
        for other_label, other in parts:
            if set(other_label.split(", ")) - {""} < set(label.split(", ")) - {""}:
                lacking = other[~other["method"].isin(rows["method"])]
                rows, lent = pd.concat([rows, lacking]), lent | set(lacking.index)
        joined_parts.append((label, rows))
    return [(label, rows) for label, rows in joined_parts if not lent.issuperset(rows.index)]


def by_group(table: pd.DataFrame, shown: Sequence[str] = ()) -> Iterator[tuple[str, pd.DataFrame]]:
    """As `comparable`, for a table with several groups. A label begins with its group's name."""
    for group, rows in table.groupby("group", sort=False):
        for label, own in comparable(rows, shown):
            yield joined(group, label), own


def joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))
