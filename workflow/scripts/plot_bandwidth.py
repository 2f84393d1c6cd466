"""How slow must the link be before reversal's traffic costs time, and what does the planner do then?"""

import pandas as pd
from matplotlib.figure import SubFigure

from paper import artifacts, style

SIZE = (style.COLUMN, 4.1)
_NOTICEABLE = 0.9  # of the speed over the fastest link


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    table = tables["bandwidth"]
    for look, rows in style.lines(table, "bandwidth"):
        speeds, rates = rows["bandwidth"] / 1e6, rows["simulated_samples_per_second"]
        look |= {"ms": 5 if look["marker"] == "*" else 2.5, "lw": 1}
        top.plot(speeds, rates, **look)
        bottom.plot(speeds, rows["bytes_sent_per_step"] / style.MIB, drawstyle="steps-mid", **look)
        if rows["bytes_sent_per_step"].nunique() > 1:
            unchanged = rows["unchanged_samples_per_second"]
            top.plot(speeds, unchanged, ":", color=look["color"], label="its fast-link plan, unchanged")
        slowed = speeds[rates < _NOTICEABLE * rates.iloc[-1]].tail(1)
        mark = {"color": look["color"], "transform": top.get_xaxis_transform(), "clip_on": False}
        top.plot(slowed, [0.03] * len(slowed), "^", mfc="white", ms=5, mew=0.9, **mark)
    top.plot([], [], "^", color="0.3", mfc="white", ms=5, mew=0.9, label="a tenth slower from here down")
    top.set(title=style.subject(table), ylabel="simulated samples / s", ylim=(0, None))
    bottom.set(ylabel="MiB sent a step", xlabel="speed of the link (MB / s)", xscale="log", ylim=(0, None))
    style.plain_log(bottom.xaxis)
    style.legend(figure, columns=2)


if __name__ == "__main__":
    artifacts.plot(draw, SIZE)
