"""Does a real step follow the simulator? Each rank's passes in one traced step, beside the simulated."""

import pandas as pd
from matplotlib.figure import SubFigure

from paper import artifacts, style, variants


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    runs = tables["passes"].drop_duplicates("run")
    return style.PAGE, 0.8 + (0.35 + 0.08 * runs["ranks"].clip(upper=8)).sum()


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    passes = tables["passes"].assign(start=lambda t: 1e3 * t["start"], end=lambda t: 1e3 * t["end"])
    runs = passes.assign(label=variants.labels(passes, ["schedule"])).groupby("run", sort=False)
    panels = figure.subplots(len(runs), 2, sharex=True, squeeze=False)
    for pair, (_, rows) in zip(panels, runs, strict=True):
        first = rows.iloc[0]
        for axes, source in zip(pair, ("measured", "simulated"), strict=True):
            own = rows[rows["source"] == source]
            style.draw_passes(axes, own, first["ranks"], numbered=len(own) <= 100)
            name = f"{style.text(first['schedule'])}, {style.look(first['method'], first['label'])['label']}"
            axes.set_title(f"{name}: {source}, {own['end'].max():.0f} ms", loc="left", fontsize=6.5, pad=2)
        pair[0].set_ylabel("rank")
    for axes in panels[-1]:
        axes.set_xlabel("time (ms)")
    style.pass_legend(figure)


if __name__ == "__main__":
    artifacts.plot(draw, size)
