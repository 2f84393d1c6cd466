"""Keeps runs apart that differ in a swept setting, so that no line or row pools them."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd


def _text(key: str, value: Any) -> str:
    if key == "schedule":
        return value
    if key == "memory_budget":
        rounded = round(value / 2**20, 2)
        return f"budget {rounded:g} MiB" if abs(rounded * 2**20 - value) < 1 else f"budget {value} bytes"
    return f"{key} {value:.12g}" if isinstance(value, float) else f"{key} {value}"


def _settings(swept: str, shown: Sequence[str], in_step: Sequence[str]) -> dict[str, Any]:
    given = json.loads(swept)
    settings = {key: value for key, value in given.items() if key not in shown and value is not None}
    for key in in_step:
        if "ranks" in given and isinstance(settings.get(key), int):
            settings[f"{key} a rank"] = settings.pop(key) / given["ranks"]
    return settings


def labels(table: pd.DataFrame, shown: Sequence[str] = (), in_step: Sequence[str] = ()) -> pd.Series:
    """For each row, the swept settings in which the table's runs differ, as text.

    The `shown` ones are left out, since an axis or a column has them. Those `in_step` grow with the ranks,
    and so count by their value for one rank.
    """
    found = {swept: _settings(swept, shown, in_step) for swept in table["swept"].unique()}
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


def by_group(table: pd.DataFrame, shown: Sequence[str] = ()) -> Iterator[tuple[str, pd.DataFrame]]:
    """As `split`, for a table with several groups. A label begins with its group's name."""
    for group, rows in table.groupby("group", sort=False):
        for label, own in split(rows, shown):
            yield joined(group, label), own


def joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))
