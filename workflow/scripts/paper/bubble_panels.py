"""The panels of the figure `scaling` that set the schedules beside each other."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from paper import comparisons, speeds, style, variants
from revpipe.measure.intervals import Estimate

_SHOWN = ["schedule", "ranks", "steps"]
_BOUND = {"lw": 3.5, "alpha": 0.22, "solid_capstyle": "butt"}


def keys() -> list[Line2D]:
    return [
        Line2D([], [], ls="", marker="o", color="0.3", mfc="white", label="emulated"),
        Line2D([], [], color="0.3", label="bound", **_BOUND),
    ]


def _parts(runs: pd.DataFrame) -> list[tuple[dict[str, str], pd.DataFrame]]:
    """Return the look and the rows of each schedule, and of each variant of it."""
    runs = runs.assign(variant=variants.labels(runs, _SHOWN, comparisons.GROWING))
    several = runs["method"].nunique() > 1
    return [
        (
            style.schedule_look(schedule, variants.joined(style.name(method) * several, variant)),
            rows.sort_values("ranks"),
        )
        for (schedule, method, variant), rows in runs.groupby(["schedule", "method", "variant"], sort=False)
    ]


def _draw_real(axes: Axes, runs: pd.DataFrame) -> None:
    """A rank's work is the blocks that it passes each sample through. On the fewest ranks it counts as 1."""
    runs = runs[~runs["oversubscribed"]].dropna(subset="samples_per_second")
    if runs.empty:
        return
    base = next(runs.sort_values("ranks", kind="stable").itertuples())
    unit = speeds.rate(base).value * base.depth / base.ranks
    parts = _parts(runs[runs["ranks"] > base.ranks])
    for lane, (look, rows) in enumerate(parts):
        shares = [
            Estimate(*(end * r.depth / r.ranks / unit for end in speeds.rate(r))) for r in rows.itertuples()
        ]
        aside = 1.06 ** (lane - (len(parts) - 1) / 2)
        style.estimates(axes, rows["ranks"] * aside, shares, ls="", zorder=4, **look)


def draw(left: Axes, right: Axes, table: pd.DataFrame, simulated: pd.DataFrame) -> None:
    runs = comparisons.per_run(table)
    for look, rows in _parts(runs[runs["emulate"].notna()]):
        shares = [speeds.share(run, run.busy_seconds) for run in rows.itertuples()]
        style.estimates(
            left,
            rows["ranks"],
            shares,
            **look | {"ls": "", "mfc": "white", "mew": 1, "zorder": 4, "label": None},
        )
        right.plot(rows["ranks"], rows["peak_activation_bytes"] / style.MIB, ls="", zorder=4, **look)
        if len(own := simulated[simulated["run"].isin(rows["run"])]):
            left.plot(own["ranks"], own["bound_efficiency"], color=look["color"], **_BOUND)
            left.plot(own["ranks"], own["efficiency"], "--", color=look["color"], lw=0.9)
            right.plot(
                own["ranks"], own["predicted_activation_bytes"] / style.MIB, "--", color=look["color"], lw=0.9
            )
    _draw_real(left, runs[runs["emulate"].isna()])
    for axes in (left, right):
        style.counted_x(axes, [*runs.loc[runs["ranks"] > 1, "ranks"], *simulated["ranks"]])
        axes.set_xlabel("ranks")
    left.set(title="efficiency of each schedule", ylabel="share of a step spent working")
    right.set(title="memory of each schedule, on real layers", ylabel="fullest rank's activations (MiB)")
    style.log_y(right, runs["peak_activation_bytes"])
