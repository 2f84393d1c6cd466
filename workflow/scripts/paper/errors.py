"""What the error figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import SubFigure

from paper import style, variants


def stream_look(stream: str) -> dict[str, Any]:
    colour, marker = style.STREAMS[stream]
    # The exact stream lies on the zero line, often with fp64, so it is drawn larger.
    sizes = {"ms": 5, "lw": 2.2, "zorder": 2} if stream == "exact" else {"ms": 2.5, "lw": 1, "zorder": 3}
    return {"color": colour, "marker": marker, "label": f"{stream} stream", **sizes}


def cases(errors: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Each group and variant. The group `stages` has a figure of its own, unless there is no other."""
    others = errors[errors["group"] != "stages"]
    found = []
    for label, rows in variants.by_group(others if len(others) else errors, ["stream", "precision", "depth"]):
        # On trained weights the training step takes the axis that depth otherwise has.
        apart = rows["trained"].any() and rows["depth"].nunique() > 1
        found += (
            [(f"{label}, depth {n}", own) for n, own in rows.groupby("depth")] if apart else [(label, rows)]
        )
    return found


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    errors = tables["errors"]
    return max(style.PAGE, 2 * len(cases(errors))), 0.9 + 1.45 * errors["precision"].nunique()


def draw_grid(
    figure: SubFigure, views: Sequence[tuple[str, str, str, pd.DataFrame]], measure: str, y: str
) -> None:
    """A column for each view (its title, column and label of x, and rows), and a row for each precision."""
    everything = pd.concat(view[-1] for view in views)
    precisions = everything["precision"].unique()
    panels = figure.subplots(len(precisions), len(views), sharey=True, sharex="col", squeeze=False)
    for column, (title, x, x_label, rows) in zip(panels.T, views, strict=True):
        for axes, precision in zip(column, precisions, strict=True):
            for stream, own in rows[rows["precision"] == precision].sort_values(x).groupby("stream"):
                axes.plot(own[x], own[measure], markevery=max(len(own) // 8, 1), **stream_look(stream))
            axes.xaxis.get_major_locator().set_params(integer=True)
        column[0].set_title(style.text(title))
        column[-1].set_xlabel(x_label)
        if x == "depth":
            style.counted_x(column[-1], rows[x])
    for axes, precision in zip(panels[:, 0], precisions, strict=True):
        axes.set_ylabel(f"{y},\n{precision} compute")
    style.log_with_zero(panels[0, 0], everything[measure])
    style.legend(figure, columns=5, title=on_fp64(everything, measure))


def on_fp64(rows: pd.DataFrame, measure: str) -> str | None:
    """A sentence on whether the wider float stream does as well as the exact one."""
    worst = rows[measure].fillna(np.inf).groupby([rows["stream"], rows["run"]]).max()
    if not {"exact", "fp64"} <= set(rows["stream"]) or worst["exact"].any():
        return None
    if not worst["fp64"].any():
        return "Here fp64 is as good as exact: neither has any error. It takes twice the bytes."
    share = f"{(worst['fp64'] == 0).sum()} of {len(worst['fp64'])}"
    return f"fp64 is as good as exact in {share} runs. Its largest error is {worst['fp64'].max():.0e}."
