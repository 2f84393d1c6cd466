"""How slow must the link be before reversal's traffic costs time, and what does the planner do then?"""

import pandas as pd
from matplotlib.figure import SubFigure
from matplotlib.ticker import EngFormatter

from paper import artifacts, style

SIZE = (style.COLUMN, 4.1)
_NOTICEABLE = 0.9  # of the speed over the fastest link


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    table = tables["bandwidth"]
    for look, rows in style.lines(table, "bandwidth"):
        # Each run measured its passes at another time, so only its own curves compare in absolute terms.
        unhindered = rows["simulated_samples_per_second"].iloc[-1]
        speeds, rates = rows["bandwidth"], rows["simulated_samples_per_second"] / unhindered
        look |= {"ms": 5 if look["marker"] == "*" else 2.5, "lw": 1}
        top.plot(speeds, rates, **look)
        bottom.plot(speeds, rows["bytes_sent_per_step"] / style.MIB, drawstyle="steps-mid", **look)
        if rows["bytes_sent_per_step"].nunique() > 1:
            unchanged = rows["unchanged_samples_per_second"] / unhindered
            top.plot(speeds, unchanged, ":", color=look["color"], label="its fast-link plan, unchanged")
        slowed = speeds[rates < _NOTICEABLE].tail(1)
        mark = {"color": look["color"], "transform": top.get_xaxis_transform(), "clip_on": False}
        top.plot(slowed, [0.03] * len(slowed), "^", mfc="white", ms=5, mew=0.9, **mark)
    top.plot([], [], "^", color="0.3", mfc="white", ms=5, mew=0.9, label="a tenth slower from here down")
    top.set(
        title=style.subject(table),
        ylabel="simulated throughput, over\nits own on the fastest link",
        ylim=(0, None),
    )
    bottom.set(ylabel="MiB sent a step", xlabel="speed of the link (bytes / s)", xscale="log", ylim=(0, None))
    bottom.xaxis.set_major_formatter(EngFormatter(sep=" "))
    style.legend(figure, columns=2)


if __name__ == "__main__":
    artifacts.plot(draw, SIZE)
