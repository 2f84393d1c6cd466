"""Does the error grow as the rebuilt input travels from the last stage to the first?"""

import numpy as np
import pandas as pd
from matplotlib.figure import SubFigure

from paper import artifacts, errors, style, variants


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    return max(style.PAGE, 2.3 * len(variants.split(tables["sample_errors"], ["stream"]))), 2.7


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    table = tables["sample_errors"]
    cases = variants.split(table, ["stream"])
    panels = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    for axes, (label, rows) in zip(panels, cases, strict=True):
        streams = rows.groupby("stream", sort=False)
        width = 0.8 / len(streams)
        for order, (stream, own) in enumerate(streams):
            colour, stages = style.STREAMS[stream][0], own.groupby("stage")["activation_error"]
            places = np.array(list(stages.groups)) + (order + 0.5) * width - 0.4
            pen = {"color": colour, "lw": 0.7}
            pens = {f"{part}props": pen for part in ("box", "whisker", "cap", "median")}
            samples = [each.dropna() for _, each in stages]
            axes.boxplot(
                samples, positions=places, widths=0.9 * width, whis=(0, 100), manage_ticks=False, **pens
            )
            axes.plot(places, stages.median(), **errors.stream_look(stream) | {"lw": 0.5, "ms": 2.5})
        first = rows.iloc[0]
        title = variants.joined(label, f"{first['depth']} blocks", f"{first['precision']} compute")
        axes.set(title=style.text(title), xlabel="stage (rebuilding runs from right to left)")
        axes.set_xticks(rows["stage"].unique())
    panels[0].set_ylabel("relative error of a sample's\nrebuilt input to the stage")
    style.log_with_zero(panels[0], table["activation_error"])
    style.legend(figure, columns=5, title=errors.on_fp64(table, "activation_error"))


if __name__ == "__main__":
    artifacts.plot(draw, size)
