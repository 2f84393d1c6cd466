"""The one style of all figures. The colours are Okabe and Ito's, and each method also has its own marker."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from paper import variants
from paper.comparisons import BUDGETS
from paper.formats import number
from revpipe.measure.intervals import Estimate

BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#F0E442",
)
GREY, BLACK, WINE = "#999999", "#000000", "#882255"
MIB = 2**20
COLUMN, PAGE = 3.4, 7.0  # inches of a paper. Figures are drawn at the size at which they are printed.
DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))

METHODS = {
    "store": ("ordinary, stored", ORANGE, "s"),
    "checkpoint": ("ordinary, checkpointed", GREEN, "^"),
    "reversible-store": ("reversible, stored", SKY, "D"),
    "reversible-checkpoint": ("reversible, checkpointed", GREEN, "<"),
    "recompute": ("ordinary, recomputed", RED, ">"),
    "reverse-float": ("float reversal", RED, "v"),
    "reverse-stage": ("reversal by stage", RED, "d"),
    "reverse": ("exact reversal", BLUE, "o"),
    "auto": ("planner", PURPLE, "*"),
    "nested": ("ordinary, nested", PURPLE, "v"),
    "offload": ("ordinary, offloaded", SKY, ">"),
    "torch-store": ("torch, stored", GREY, "P"),
    "torch-checkpoint": ("torch, checkpointed", BLACK, "X"),
    "torch-nested": ("torch, nested", WINE, "v"),
    "torch-offloaded": ("torch, offloaded", RED, "<"),
    "data-parallel": ("data parallel", WINE, "d"),
    "ddp": ("torch, DDP", SKY, "d"),
    "ddp-checkpoint": ("torch, DDP, checkpointed", GREEN, "d"),
    "torch-selective": ("torch, selective", ORANGE, "P"),
    "fsdp": ("torch, FSDP2", RED, "h"),
    "deepspeed": ("DeepSpeed, checkpointed", WINE, "X"),
}
SCHEDULES = {"1f1b": (BLACK, "s"), "interleaved": (PURPLE, "^"), "zb-v": (RED, "v"), "tapered-v": (SKY, "D")}
STREAMS = {
    "exact": (BLUE, "o"),
    "fp64": (GREY, "s"),
    "fp32": (RED, "v"),
    "fp16": (WINE, "d"),
    "bf16": (BLACK, "^"),
}
PASSES = {
    "F": ("forward", SKY),
    "B": ("backward", GREEN),
    "I": ("input gradient", ORANGE),
    "W": ("weight gradient", PURPLE),
}


@contextmanager
def canvas(out: Path, size: tuple[float, float], parts: int) -> Iterator[list[SubFigure]]:
    settings = {
        **dict.fromkeys(("font.size", "axes.labelsize", "axes.titlesize"), 7),
        **dict.fromkeys(
            ("xtick.labelsize", "ytick.labelsize", "legend.fontsize", "legend.title_fontsize"), 6.5
        ),
        "legend.columnspacing": 1.0,
        "legend.handletextpad": 0.5,
        "font.family": "DejaVu Sans",
        "pdf.fonttype": 42,  # embedded TrueType, not Type 3
        "axes.linewidth": 0.8,
        "lines.linewidth": 1.2,
        "xtick.major.pad": 3,
        "ytick.major.pad": 3,
        "grid.color": "0.92",
        "legend.frameon": False,
        "lines.markersize": 4,
        "lines.markeredgewidth": 0.6,
    }
    with matplotlib.style.context(["seaborn-v0_8-whitegrid", "seaborn-v0_8-paper", settings]):
        figure = Figure((size[0], size[1] * parts), layout="constrained")
        yield list(np.atleast_1d(figure.subfigures(parts)))
        figure.savefig(out, metadata={"CreationDate": None} if out.suffix == ".pdf" else None, dpi=200)


def text(value: object) -> str:
    """Keeps a user's dollar signs from being read as mathematics."""
    return str(value).replace("$", r"\$")


def provenance(figure: SubFigure, scale: str, tables: Iterable[pd.DataFrame]) -> None:
    hardware = ", ".join(dict.fromkeys(name for table in tables for name in table["hardware"].unique()))
    line = f"scale: {scale}" + f"; measured on: {hardware}" * bool(hardware)
    figure.supxlabel(text(line), x=0.995, ha="right", fontsize=5.5, color="0.35")


def watermark(figure: SubFigure, word: str) -> None:
    look = {"fontsize": 40, "color": RED, "alpha": 0.25, "rotation": 20, "in_layout": False, "zorder": 10}
    figure.text(0.5, 0.5, word, ha="center", va="center", **look)


def look(method: str, variant: str = "") -> dict[str, Any]:
    spare = f"C{zlib.crc32(method.encode()) % 10}"
    _, colour, marker = METHODS.get(method, ("", spare, "h"))
    return {"label": text(variants.joined(name(method), variant)), "color": colour, "marker": marker}


def schedule_look(schedule: str, variant: str = "") -> dict[str, Any]:
    colour, marker = SCHEDULES.get(schedule, (look(schedule)["color"], "h"))
    return {"label": text(variants.joined(schedule, variant)), "color": colour, "marker": marker}


def amount(size: float) -> str:
    return f"{size / 2**30:.4g} GiB" if size >= 2**30 else f"{size / MIB:.4g} MiB"


def name(method: str) -> str:
    return METHODS[method][0] if method in METHODS else method or "revpipe"


def by_method(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    found = list(table["method"].unique())
    for method in [m for m in METHODS if m in found] + [m for m in found if m not in METHODS]:
        yield method, table[table["method"] == method]


def lines(
    table: pd.DataFrame, x: str, shown: Sequence[str] = (), in_step: Sequence[str] = ()
) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """The look and the rows of a line for each method and variant. The arguments are `variants.labels`'s."""
    table = table.assign(variant=variants.labels(table, [x, *shown], in_step))
    for method, own in by_method(table):
        for dashes, (variant, rows) in zip(cycle(DASHES), own.groupby("variant", sort=False)):
            yield look(method, variant) | {"ls": dashes}, rows.sort_values(x)


def estimates(axes: Axes, x: Iterable[float], found: Sequence[Estimate], **look: Any) -> None:
    """A line through the values, with a bar for each interval."""
    values, lows, highs = np.array(found).reshape(-1, 3).T
    axes.plot(list(x), values, **look)
    axes.vlines(list(x), lows, highs, color=look["color"], lw=0.7)


def subject(runs: pd.DataFrame, variant: str = "") -> str:
    """A title of the sizes that the runs share."""
    forms = {"depth": "{} blocks", "ranks": "{} ranks", "batch_size": "batch of {}"}
    shared = (form.format(runs[key].iloc[0]) for key, form in forms.items() if runs[key].nunique() == 1)
    return text(variants.joined(*shared, variant))


def memory_label(runs: pd.DataFrame) -> str:
    """Format version 1 does not give the weights and the optimizer's state."""
    return f"a rank's {'total memory' if runs['state_bytes'].notna().any() else 'activations'} (MiB)"


def described(runs: pd.DataFrame, variant: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """Each run, with the cells of a table that tell it from the others."""
    runs = runs.assign(variant=variants.labels(runs, ["schedule", "num_microbatches", *BUDGETS]))
    for method, own in by_method(runs):
        for run in own.itertuples():
            cells = {
                "Method": name(method),
                "Settings": variants.joined(variant, run.variant),
                "Schedule": run.planned_schedule if isinstance(run.planned_schedule, str) else run.schedule,
                "Microbatches": str(run.num_microbatches),
                "Total budget (MiB)": number(run.budget / MIB, ".1f"),
            }
            yield run, cells


def out_of_memory(axes: Axes, rows: pd.DataFrame, x: str, colour: Any, lane: int = 0) -> None:
    """Runs that did not fit are crosses along the top edge."""
    places = rows.loc[rows["status"] != "finished", x]
    if len(places):
        heights = [0.97 - 0.04 * lane] * len(places)
        axes.plot(
            places,
            heights,
            "x",
            color=colour,
            mew=1.4,
            transform=axes.get_xaxis_transform(),
            label="out of memory",
        )


def nothing(axes: Axes, reason: str) -> None:
    axes.text(0.5, 0.5, reason, ha="center", va="center", transform=axes.transAxes, color="0.35")
    axes.grid(False)


def counted_x(axes: Axes, values: Iterable[float]) -> None:
    """A logarithmic axis, ticked at the counts that were tried."""
    ticks = sorted(set(values))
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:.4g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def plain_log(axis: Any) -> None:
    """Ticks of a logarithmic axis as ordinary numbers."""
    low, high = axis.get_data_interval()
    axis.set_major_locator(
        LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5) if high > 4 * low else range(1, 10))
    )
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def log_y(axes: Axes, values: pd.Series) -> None:
    if (values > 0).any():
        axes.set_yscale("log")
        plain_log(axes.yaxis)


def log_with_zero(axes: Axes, values: pd.Series) -> None:
    """A logarithmic y axis with a place for exact zeros below its smallest decade."""
    positive = values[(values > 0) & np.isfinite(values)]
    low, high = (
        (int(np.floor(np.log10(positive.min()))), int(np.ceil(np.log10(positive.max()))))
        if len(positive)
        else (-8, 0)
    )
    step = -(-(high - low + 1) // 6)
    axes.set_yscale("symlog", linthresh=10.0**low, linscale=step)
    axes.set_yticks([0, *(10.0**power for power in range(high, low - 1, -step))])
    axes.set_ylim(-0.4 * 10.0**low, 2 * 10.0**high)


def legend(
    figure: SubFigure, extra: Iterable[Line2D | Patch] = (), columns: int = 4, title: str | None = None
) -> None:
    handles = {}
    for axes in figure.axes:
        found, labels = axes.get_legend_handles_labels()
        handles |= dict(zip(labels, found, strict=True))
    handles |= {str(handle.get_label()): handle for handle in extra}
    if handles:
        figure.legend(
            handles.values(), handles.keys(), loc="outside upper center", ncols=columns, title=title
        )


def draw_passes(axes: Axes, passes: pd.DataFrame, ranks: int, numbered: bool) -> None:
    """A row a rank. A rank's later stages are paler."""
    for rank, own in passes.groupby("rank"):
        stages = sorted(own["stage"].unique())
        for row in own.itertuples():
            alpha = 1 - 0.55 * stages.index(row.stage) / max(len(stages) - 1, 1)
            axes.barh(
                rank,
                row.end - row.start,
                0.86,
                row.start,
                color=PASSES[row.kind][1],
                alpha=alpha,
                ec="white",
                lw=0.3,
            )
            if numbered:
                axes.text(
                    (row.start + row.end) / 2, rank, row.microbatch, ha="center", va="center", fontsize=4.5
                )
    axes.set_yticks(range(0, ranks, -(-ranks // 4)))
    axes.set_ylim(ranks - 0.5, -0.5)
    axes.tick_params(axis="y", labelsize=6)
    axes.grid(False)


def pass_legend(figure: SubFigure) -> None:
    legend(figure, [Patch(color=colour, label=label) for label, colour in PASSES.values()])
