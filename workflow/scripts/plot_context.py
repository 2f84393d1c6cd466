"""How long a context fits one total memory as the model deepens, and what does each method cost in speed?"""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from paper import artifacts, comparisons, speeds, style, variants


def size(tables: dict[str, pd.DataFrame]) -> tuple[float, float]:
    return style.PAGE, 0.8 + 2.2 * len(variants.comparable(tables["context"], ["depth"]))


def _baselines(runs: pd.DataFrame) -> pd.DataFrame:
    """For each depth, torch's checkpointed pipeline, or else the first run that was timed."""
    timed = runs.dropna(subset="samples_per_second")
    return timed.sort_values(
        "method", key=lambda own: own != "torch-checkpoint", kind="stable"
    ).drop_duplicates("depth")


def _draw_variant(left: Axes, right: Axes, runs: pd.DataFrame, label: str) -> None:
    bases = {base.depth: base for base in _baselines(runs).itertuples()}
    lines = list(style.lines(runs, "depth"))
    for lane, (look, rows) in enumerate(lines):
        fits = rows["longest_context"] > 0
        left.plot(rows["depth"], rows["longest_context"].where(fits), **look)
        style.out_of_memory(
            left, rows.assign(status=rows["status"].where(fits, "")), "depth", look["color"], lane
        )
        ratios = [speeds.speed_ratio(run, bases.get(run.depth, run)) for run in rows.itertuples()]
        aside = 1.02 ** (lane - (len(lines) - 1) / 2)  # so that the intervals do not hide each other
        style.estimates(right, rows["depth"] * aside, ratios, **look)
    for axes in (left, right):
        style.counted_x(axes, runs["depth"])
        axes.set_xlabel("blocks")
    first = runs.iloc[0]
    sizes = f"width {first['width']}, {first['vocabulary']:,} words, {first['ranks']} ranks"
    total = style.amount(first["context_budget"])
    title = f"in {total} a rank, with weights and AdamW\n{variants.joined(sizes, label)}"
    left.set(title=style.text(title), ylabel="longest context (tokens)", ylim=(0, None))
    against = " or ".join(dict.fromkeys(style.name(base.method) for base in bases.values()))
    right.set(
        title=f"speed at {first['context']:,} tokens",
        ylabel=style.text(f"over that of {against}"),
        ylim=(0, None),
    )
    if runs["oversubscribed"].all():
        style.nothing(right, "not measurable:\nmore ranks than cores")


def draw(figure: SubFigure, tables: dict[str, pd.DataFrame]) -> None:
    parts = variants.comparable(comparisons.per_run(tables["context"]), ["depth"])
    for (left, right), (label, runs) in zip(
        figure.subplots(len(parts), 2, squeeze=False), parts, strict=True
    ):
        _draw_variant(left, right, runs, label)
    style.legend(figure)


if __name__ == "__main__":
    artifacts.plot(draw, size)
