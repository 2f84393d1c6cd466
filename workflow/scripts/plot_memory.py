"""What makes a rank's activation memory grow: depth, ranks or microbatches, each varied alone?"""

import pandas as pd
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D

from paper import artifacts, comparisons, style

SIZE = (style.COLUMN, 2.7)


def _is_flat(peaks: pd.Series) -> bool:
    return peaks.max(skipna=False) <= 1.1 * peaks.min()


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    runs, columns = comparisons.per_run(tables["memory"]), comparisons.SERIES
    drawn = [series for series in columns if (runs["series"] == series).any()] or list(columns)
    counted = style.lines(runs[runs["series"] == "microbatches"], "num_microbatches")
    if len(drawn) > 1 and all(_is_flat(rows["peak_activation_bytes"]) for _, rows in counted):
        drawn = [
            series for series in drawn if series != "microbatches"
        ]  # as under 1F1B; it would say nothing
    panels = figure.subplots(1, len(drawn), sharey=True, squeeze=False)[0]
    for axes, series in zip(panels, drawn, strict=True):
        column, shown = columns[series], runs[runs["series"] == series]
        if shown.empty:
            style.nothing(axes, f"no runs with\nseries: {series}")
            continue
        for lane, (look, rows) in enumerate(style.lines(shown, column)):
            axes.plot(rows[column], rows["peak_activation_bytes"] / style.MIB, **look)
            axes.plot(rows[column], rows["peak_rss_bytes"] / style.MIB, "_", color="black", ms=8, mew=0.6)
            style.out_of_memory(axes, rows, column, look["color"], lane)
        fixed = [f"{shown[c].iloc[0]} {name}" for name, c in columns.items() if shown[c].nunique() == 1]
        axes.set(title=",\n".join(fixed), xlabel=series)
        style.counted_x(axes, shown[column])
    panels[0].set_ylabel("peak activation memory (MiB)")
    style.log_y(panels[0], runs["peak_activation_bytes"])
    resident = [Line2D([], [], ls="", marker="_", color="black", ms=8, mew=0.6, label="by resident size")]
    style.legend(figure, resident * int(runs["peak_rss_bytes"].notna().any()), columns=2)


if __name__ == "__main__":
    artifacts.plot(draw, SIZE)
