"""Where does a step's time go? The parts are means over the ranks."""

import pandas as pd
from matplotlib.figure import SubFigure

from paper import artifacts, style, variants

_COLOURS = {
    "forward": style.SKY,
    "rebuild": style.BLUE,
    "backward": style.GREEN,
    "transfer": style.RED,
    "idle": "0.85",
    "other": style.GREY,
}


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    return style.COLUMN, 1.0 + 0.27 * tables["breakdown"]["run"].nunique()


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    axes, table = figure.subplots(), tables["breakdown"]
    runs = table.assign(label=variants.labels(table, ["schedule"])).drop_duplicates("run")
    parts = 1e3 * table.pivot_table("seconds", "run", "part").loc[runs["run"], list(_COLOURS)]
    totals = 1e3 * table.groupby(["run", "rank"])["seconds"].sum().groupby("run").mean()[runs["run"]]
    left = parts.cumsum(axis=1) - parts
    for part, colour in _COLOURS.items():
        bars = axes.barh(range(len(runs)), parts[part], 0.7, left[part], color=colour, label=part, lw=0)
        shares = [f"{share:.0%}" if share >= 0.13 else "" for share in parts[part] / totals]
        axes.bar_label(
            bars, shares, label_type="center", fontsize=6, color="white" if part == "rebuild" else "black"
        )
    names = [
        f"{style.look(run.method, run.label)['label']}\n{style.text(run.schedule)}"
        for run in runs.itertuples()
    ]
    axes.set_yticks(range(len(runs)), names)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set_xlabel("ms in one traced step, mean of the ranks")
    style.legend(figure, columns=3)


if __name__ == "__main__":
    artifacts.plot(draw, size)
