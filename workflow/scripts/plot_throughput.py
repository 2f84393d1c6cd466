"""What does each method cost in speed when all run the same microbatch? A panel for each schedule."""

import pandas as pd
from matplotlib.figure import SubFigure

from paper import artifacts, comparisons, speeds, style, variants

_SHOWN = ["schedule", "num_microbatches"]


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    return style.PAGE, 0.7 + 1.9 * len(variants.comparable(tables["throughput"], _SHOWN))


def _baselines(runs: pd.DataFrame) -> pd.DataFrame:
    """For each number of microbatches, the stored model under 1F1B, or else the nearest that was timed."""
    timed = runs.dropna(subset="samples_per_second")
    unlike = 2 * ~timed["run"].isin(comparisons.keeping(timed, "store")["run"]) + (
        timed["schedule"] != "1f1b"
    )
    return timed.loc[unlike.sort_values(kind="stable").index].drop_duplicates("num_microbatches")


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    table = comparisons.per_run(tables["throughput"])
    replicated = table["method"] == "data-parallel"  # it has no schedule, so it stands in every panel
    schedules = table.loc[~replicated if (~replicated).any() else replicated, "schedule"].unique()
    parts = variants.comparable(table, _SHOWN)
    grid = figure.subplots(len(parts), len(schedules), sharey=True, squeeze=False)
    for panels, (label, runs) in zip(grid, parts, strict=True):
        bases = {base.num_microbatches: base for base in _baselines(runs).itertuples()}
        for axes, schedule in zip(panels, schedules, strict=True):
            shown = runs[(runs["schedule"] == schedule) | replicated[runs.index]]
            lines = list(style.lines(shown, "num_microbatches", ["schedule"]))
            for lane, (look, rows) in enumerate(lines):
                ratios = [speeds.speed_ratio(r, bases.get(r.num_microbatches, r)) for r in rows.itertuples()]
                aside = 1.035 ** (lane - (len(lines) - 1) / 2)  # so that the intervals do not hide each other
                style.estimates(axes, rows["num_microbatches"] * aside, ratios, **look)
                style.out_of_memory(axes, rows, "num_microbatches", look["color"], lane)
            if shown["oversubscribed"].all():
                style.nothing(axes, "not measurable:\nmore ranks than cores")
            axes.axhline(1, color="0.5", lw=0.6, zorder=1)
            style.counted_x(axes, runs["num_microbatches"])
            axes.set(title=style.text(variants.joined(schedule, label)), xlabel="microbatches")
        against = dict.fromkeys(f"{style.name(base.method)}, {base.schedule}" for base in bases.values())
        panels[0].set_ylabel(style.text("speed over that of\n" + " or ".join(against)))
    grid[0, 0].set_ylim(0, None)
    style.legend(figure, columns=3)


if __name__ == "__main__":
    artifacts.plot(draw, size)
