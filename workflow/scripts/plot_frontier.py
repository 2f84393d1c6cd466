"""Given a total memory, who trains fastest? Every peer may choose its own microbatch and schedule."""

from itertools import cycle

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from paper import artifacts, comparisons, speeds, style

_LABEL = {
    **{"ha": "center", "va": "bottom", "fontsize": 6, "color": style.WINE, "textcoords": "axes fraction"},
    "arrowprops": {"arrowstyle": "-", "color": style.PURPLE, "lw": 0.4, "shrinkA": 0},
}


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    return style.COLUMN * len(list(comparisons.contests(tables["frontier"]))), 3.2


def _verdict(match: comparisons.Comparison) -> str:
    if not match.rival:
        return "no peer\nfits"
    reach = f" ±{match.ratio.high / match.ratio.value - 1:.0%}" if match.ratio.high > 0 else ""
    return f"{match.ratio.value:.2f}×{reach}" + ("\npeer wins" if match.ratio.high < 1 else "")


def _draw_contest(axes: Axes, runs: pd.DataFrame) -> None:
    timed = runs.dropna(subset=["rate", "need"]).sort_values("need")
    if timed.empty:
        style.nothing(axes, "not measurable on this hardware")
        return
    planned, rivals = comparisons.within_budgets(timed), comparisons.rivals(timed)
    for method, rows in style.by_method(rivals if planned else timed):
        axes.plot(rows["need"] / style.MIB, rows["rate"], ls="", ms=3, **style.look(method))
    if len(rivals):
        right = 1.3 * max(timed["need"].max(), timed["budget"].fillna(0).max())
        needs, best = pd.Series([*rivals["need"], right]) / style.MIB, rivals["rate"].cummax()
        axes.step(
            needs, [*best, best.max()], where="post", color="0.3", lw=0.9, label="best of those that fit"
        )
    for row, (dashes, (variant, matches)) in enumerate(zip(cycle(style.DASHES), planned.items())):
        budgets = [match.ours.budget / style.MIB for match in matches]
        rates = [speeds.rate(match.ours) for match in matches]
        style.estimates(axes, budgets, rates, **style.look("auto", variant), ls=dashes, ms=8, zorder=4)
        for number, (budget, rate, match) in enumerate(zip(budgets, rates, matches, strict=True)):
            # The labels are spread evenly above the points, so that close budgets stay legible.
            place = (0.08 + 0.92 * (number + 0.5) / len(matches), 0.86 - 0.1 * row)
            axes.annotate(_verdict(match), (budget, rate.value), place, **_LABEL)
    axes.set(xscale="log", ylim=(0, 1.3 * timed["rate"].max()))
    axes.margins(x=0.1)
    if (state := timed["state_bytes"].min() / style.MIB) > 0:
        axes.axvspan(state / 1.3, state, color="0.85", lw=0, label="weights and optimizer")
        axes.set_xlim(left=state / 1.3)
    style.plain_log(axes.xaxis)


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    contests = list(comparisons.contests(tables["frontier"]))
    for axes, (label, runs) in zip(
        figure.subplots(1, len(contests), squeeze=False)[0], contests, strict=True
    ):
        _draw_contest(axes, runs)
        if len(failed := runs[runs["status"] != "finished"]):
            names = ", ".join(style.look(method)["label"] for method in failed["method"].unique())
            axes.text(0.98, 0.04, f"out of memory: {names}", ha="right", transform=axes.transAxes, fontsize=6)
        axes.set(title=style.subject(runs, label), xlabel=style.memory_label(runs), ylabel="samples / s")
    style.legend(figure, columns=2)


if __name__ == "__main__":
    artifacts.plot(draw, size)
