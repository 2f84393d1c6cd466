"""Does a rank need more memory when more ranks train a deeper model?"""

import pandas as pd
from matplotlib.figure import SubFigure

from paper import artifacts, comparisons, style

SIZE = (style.COLUMN, 3.0)


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    axes, runs, projected = (
        figure.subplots(),
        comparisons.per_run(tables["memory_ranks"]),
        tables["projected"],
    )
    for lane, (look, rows) in enumerate(style.lines(runs, "ranks", in_step=comparisons.GROWING)):
        axes.plot(rows["ranks"], rows["peak_activation_bytes"] / style.MIB, **look)
        style.out_of_memory(axes, rows, "ranks", look["color"], lane)
        if len(beyond := projected[projected["run"].isin(rows["run"])]):
            peaks = beyond["predicted_activation_bytes"] / style.MIB
            axes.plot(beyond["ranks"], peaks, ls=(0, (2, 1.5)), color=look["color"])
    style.counted_x(axes, [*runs["ranks"], *projected.get("ranks", ())])
    style.log_y(axes, runs["peak_activation_bytes"])
    if len(projected) and (most := runs["ranks"].max()) < projected["ranks"].max():
        axes.axvspan(most, axes.get_xlim()[1], color="0.95", zorder=0)
        where = {"xycoords": axes.get_xaxis_transform(), "textcoords": "offset points", "va": "top"}
        axes.annotate("measured", (most, 1), (-3, -3), ha="right", **where)
        axes.annotate("simulated", (most, 1), (3, -3), **where)
        axes.set_xlim(right=1.1 * projected["ranks"].max())
    blocks = (runs["depth"] / runs["ranks"]).unique()
    axes.set_xlabel("ranks" + f", with {blocks[0]:g} blocks on each" * (len(blocks) == 1))
    axes.set_ylabel("fullest rank's activations (MiB)")
    style.legend(figure, columns=2)


if __name__ == "__main__":
    artifacts.plot(draw, SIZE)
