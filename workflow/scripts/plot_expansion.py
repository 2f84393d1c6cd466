"""Why is reversal faster within a tight budget? It fits a larger microbatch, which runs more efficiently."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D

from paper import artifacts, comparisons, speeds, style

_RING = {"marker": "o", "ms": 10, "mfc": "none", "mew": 1.1, "ls": ""}


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    return style.COLUMN * len(list(comparisons.contests(tables["frontier"]))), 4.1


def _draw_contest(top: Axes, bottom: Axes, runs: pd.DataFrame) -> None:
    match = next(iter(comparisons.tightest(runs).values()), None)
    budget = match.ours.budget if match else float("inf")
    fixed = runs[runs["activations"] != "auto"].assign(size=lambda t: t["batch_size"] / t["num_microbatches"])
    lines = list(style.lines(fixed, "size", ["num_microbatches", "microbatch_size", *comparisons.BUDGETS]))
    lines = [line for line in lines if len(line[1]) > 1] or lines
    for lane, (look, rows) in enumerate(lines):
        style.estimates(top, rows["size"], list(map(speeds.rate, rows.itertuples())), mfc="white", **look)
        bottom.plot(rows["size"], rows["need"] / style.MIB, mfc="white", **look)
        fits, filled = rows[rows["need"] <= budget], look | {"ls": "", "label": None}
        top.plot(fits["size"], fits["rate"], zorder=4, **filled)
        bottom.plot(fits["size"], fits["need"] / style.MIB, **filled)
        best = fits.dropna(subset="rate").nlargest(1, "rate")
        top.plot(best["size"], best["rate"], color=look["color"], zorder=5, **_RING)
        for run in best.itertuples():
            place = {"xytext": (7, -8), "textcoords": "offset points", "weight": "bold", "zorder": 6}
            place["bbox"] = {"facecolor": "white", "lw": 0, "pad": 0.3}
            top.annotate(f"{run.rate:.3g}", (run.size, run.rate), color=look["color"], **place)
        style.out_of_memory(bottom, rows, "size", look["color"], lane)
    if fixed["rate"].isna().all():
        style.nothing(top, "not measurable on this hardware")
    style.log_y(bottom, fixed["need"])
    if match:
        bottom.axhspan(0, budget / style.MIB, color=style.YELLOW, alpha=0.25, lw=0, zorder=0)
        words = f"budget: {style.amount(budget)}"
        bottom.text(0.98, 0.04, words, ha="right", transform=bottom.transAxes)
    top.set(ylabel="samples / s", ylim=(0, None))
    bottom.set(ylabel=style.memory_label(runs), xlabel="samples in a microbatch")
    style.counted_x(bottom, fixed["size"])


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    contests = list(comparisons.contests(tables["frontier"]))
    panels = figure.subplots(2, len(contests), sharex="col", squeeze=False, height_ratios=(3, 2))
    for (top, bottom), (label, runs) in zip(panels.T, contests, strict=True):
        _draw_contest(top, bottom, runs)
        top.set_title(style.subject(runs, label))
    marks = [
        Line2D([], [], color="0.3", ls="", marker="o", mfc="white", label="over the budget"),
        Line2D([], [], color="0.3", label="best within it", **_RING | {"ms": 7}),
    ]
    style.legend(figure, marks, columns=2)


if __name__ == "__main__":
    artifacts.plot(draw, size)
