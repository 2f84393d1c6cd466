"""What fills each rank's memory in the course of a step, and is its peak where the planner expects it?"""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.patches import Patch

from paper import artifacts, style, variants

_LAYERS = {
    "parameter_bytes": ("parameters", "0.45"),
    "optimizer_bytes": ("optimizer state", "0.65"),
    "gradient_bytes": ("gradients", "0.82"),
    "activation_bytes": ("activations", style.ORANGE),
    "message_bytes": ("messages", style.WINE),
}


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    levels = tables["levels"]
    return max(style.PAGE, 2.5 * levels["run"].nunique()), 1.0 + 1.05 * levels["ranks"].max()


def _draw_rank(axes: Axes, levels: pd.DataFrame, passes: pd.DataFrame, strip: float) -> None:
    """`strip` is the height of the passes, which lie below zero."""
    names, colours = zip(*_LAYERS.values(), strict=True)
    mib, times = levels[list(_LAYERS)] / style.MIB, 1e3 * levels["seconds"]
    axes.stackplot(times, mib.to_numpy().T, labels=names, colors=colours, step="post", lw=0)
    totals, fixed = mib.sum(axis=1), mib.iloc[0, :3].sum()
    predicted = fixed + levels["predicted_activation_bytes"].iloc[0] / style.MIB
    axes.plot(times[totals.idxmax()], totals.max(), "kv", ms=3, label="measured peak")
    words = f"measured {totals.max():.1f}"
    if pd.notna(predicted):
        axes.axhline(predicted, ls="--", lw=0.7, color="black", label="predicted peak")
        words += f", predicted {predicted:.1f}"
    axes.text(0.99, 0.97, f"{words} MiB", ha="right", va="top", transform=axes.transAxes, fontsize=6)
    for kind, own in passes.groupby("kind"):
        spans = list(zip(1e3 * own["start"], 1e3 * (own["end"] - own["start"]), strict=True))
        axes.broken_barh(spans, (-1.15 * strip, strip), fc=style.PASSES[kind][1], ec="white", lw=0.3)
    axes.grid(False, axis="x")


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    levels, passes = tables["levels"], tables["level_passes"]
    runs = levels.assign(label=variants.labels(levels)).groupby("run", sort=False)
    panels = figure.subplots(levels["ranks"].max(), len(runs), sharex="col", sharey=True, squeeze=False)
    top = levels[list(_LAYERS)].sum(axis=1).max() / style.MIB
    for column, (run, rows) in zip(panels.T, runs, strict=True):
        for axes, (rank, own) in zip(column, rows.groupby("rank"), strict=False):
            _draw_rank(axes, own, passes[(passes["run"] == run) & (passes["rank"] == rank)], 0.12 * top)
        first = rows.iloc[0]
        column[0].set_title(style.look(first["method"], first["label"])["label"])
        column[-1].set_xlabel(
            "time (ms)" + "; the ranks shared cores or GPUs" * bool(first["oversubscribed"])
        )
    panels[0, 0].set_ylim(-0.15 * top, 1.22 * top)
    for rank, axes in enumerate(panels[:, 0]):
        axes.set_ylabel(f"rank {rank} (MiB)")
    kinds = (style.PASSES[kind] for kind in passes["kind"].unique())
    style.legend(figure, [Patch(color=colour, label=f"{name} pass") for name, colour in kinds], columns=5)


if __name__ == "__main__":
    artifacts.plot(draw, size)
