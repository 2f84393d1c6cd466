"""How efficient and how deep can a pipeline be as ranks are added? Schedules are above, and methods below."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D

from paper import artifacts, bubble_panels, comparisons, speeds, style, variants
from revpipe.measure.intervals import Estimate

_PARTED = {"shown": ["ranks", "depth"], "in_step": ["num_microbatches"]}


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    return style.PAGE, 0.7 + 2.0 * (len(variants.split(tables["scaling"], **_PARTED)) + ("bubble" in tables))


def _draw_variant(left: Axes, right: Axes, runs: pd.DataFrame, projected: pd.DataFrame) -> None:
    for lane, (method, rows) in enumerate(style.by_method(runs)):
        look = style.look(method)
        style.out_of_memory(left, rows, "ranks", look["color"], lane)
        rows = rows[~rows["oversubscribed"]].dropna(subset="samples_per_second")
        if len(rows := rows.sort_values(["ranks", "depth"]).drop_duplicates("ranks")):
            # A rank's work is the blocks that it passes each sample through.
            work = [[end * r.depth / r.ranks for end in speeds.rate(r)] for r in rows.itertuples()]
            shares = [Estimate(*(end / work[0][0] for end in own)) for own in work]
            style.estimates(left, rows["ranks"], shares, **look | {"ls": ""})
    for method, rows in style.by_method(projected):
        look, simulated = style.look(method), rows[rows["source"] == "simulated"]
        measured, deepest = rows[rows["source"] == "measured"], simulated["deepest"]
        left.plot(simulated["ranks"], simulated["efficiency"], "--", color=look["color"])
        right.plot(simulated["ranks"], deepest.where(deepest > 0), "--", color=look["color"])
        right.plot(measured["ranks"], measured["deepest"], ls="", **look)
    for axes in (left, right):
        style.counted_x(axes, [*runs["ranks"], *projected["ranks"]])
        axes.set_xlabel("ranks")
    left.set(ylabel=f"work a rank, relative to {runs['ranks'].min()} rank(s)", ylim=(0, 1.15))
    right.set_ylabel("blocks")
    style.log_y(right, projected["deepest"])


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    parts, projected = variants.split(comparisons.per_run(tables["scaling"]), **_PARTED), tables["simulated"]
    deepest = f"deepest model in {projected['budget_bytes'].iloc[0] / 2**30:g} GiB a rank, weights included"
    panels = list(figure.subplots(len(parts) + ("bubble" in tables), 2, squeeze=False))
    keys = [
        Line2D([], [], ls="", marker="o", color="0.3", label="measured"),
        Line2D([], [], ls="--", color="0.3", label="simulated"),
    ]
    if "bubble" in tables:
        simulated = tables.get("bubble_simulated", pd.DataFrame(columns=["run", "ranks"]))
        bubble_panels.draw(*panels.pop(0), tables["bubble"], simulated)
        keys += bubble_panels.keys()
    for (left, right), (label, runs) in zip(panels, parts, strict=True):
        _draw_variant(left, right, runs, projected[projected["run"].isin(runs["run"])])
        left.set_title(style.text(variants.joined("efficiency of each method under 1f1b", label)))
        right.set_title(deepest)
    style.legend(figure, keys)


if __name__ == "__main__":
    artifacts.plot(draw, size)
