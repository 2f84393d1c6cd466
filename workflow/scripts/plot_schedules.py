"""A diagram of each schedule, drawn from the data that the executor runs."""

import pandas as pd
from matplotlib.figure import SubFigure

from paper import artifacts, style
from revpipe.policies.estimates import uniform_costs
from revpipe.schedule.generators import SCHEDULES, generate
from revpipe.schedule.simulator import timeline
from revpipe.schedule.transfers import Link

SIZE = (style.PAGE, 7.8)
_RANKS, _MICROBATCHES = 3, 9  # tapered-v is made for three microbatches a rank


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    panels = figure.subplots(len(SCHEDULES), sharex=True)
    for axes, name in zip(panels, SCHEDULES, strict=True):
        schedule = generate(name, _RANKS, _MICROBATCHES, SCHEDULES[name].usual_chunks)
        costs = uniform_costs(schedule, "store", 1, 1, 1)
        result = timeline(schedule, costs, Link())
        passes = [
            {
                "rank": rank,
                **action._asdict(),
                "start": start,
                "end": start + costs[action.stage].seconds[action.kind],
            }
            for rank, (order, starts) in enumerate(zip(schedule.orders, result.starts, strict=True))
            for action, start in zip(order, starts, strict=True)
        ]
        style.draw_passes(axes, pd.DataFrame(passes), _RANKS, numbered=True)
        axes.set_title(f"{name}: bubble rate {result.bubble_rate:.0%}", loc="left", pad=2)
        axes.set_ylabel("rank")
    panels[-1].set_xlabel(
        "simulated time, in forward passes (digits are microbatches; a rank's second stage is paler)"
    )
    style.pass_legend(figure)


if __name__ == "__main__":
    artifacts.plot(draw, SIZE)
