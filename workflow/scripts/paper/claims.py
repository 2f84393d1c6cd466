"""What the runs say of each claim: a value, and where it was sampled, its interval."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd

from paper import comparisons, speeds, variants
from paper.comparisons import GROWING, per_run
from revpipe.measure.intervals import Estimate

Tables = dict[str, pd.DataFrame]
Ratio = Callable[[Any, Any], Estimate]  # of one run to another


class Finding(NamedTuple):
    key: str  # of its threshold and its tolerance in config.yaml
    measure: str
    estimate: Estimate = Estimate()
    settings: str = ""
    has_runs: bool = True


def findings(tables: Tables) -> Iterator[Finding]:
    """At least one for each claim, in the order of the table."""
    memory = per_run(tables["memory"])
    for series, column in comparisons.SERIES.items():
        parts = variants.split(memory[memory["series"] == series], [column])
        yield from _growth("memory_growth", f"growth of the peak with {series}", parts, "reverse", column)
    scaled = per_run(tables["memory_ranks"]) if "memory_ranks" in tables else memory[:0]
    parts = variants.split(scaled, ["ranks"], GROWING)
    yield from _growth("memory_growth", "growth with ranks and depth together", parts, "reverse", "ranks")
    for method, name in (("store", "stored"), ("checkpoint", "checkpointed")):
        yield from _growth(
            "rivals_growth", f"growth for each doubling of the ranks, {name}", parts, method, "ranks"
        )

    whole = tables["errors"].query("stream == 'exact' and name == 'all'")
    worst = whole["gradient_error"].fillna(math.inf).max()  # an error that was not finite is an empty cell
    measure = "largest error against stored activations"
    yield Finding("gradient_error", measure, Estimate.exactly(worst), has_runs=bool(len(whole)))

    for key, measure, found in (
        ("accuracy_drop", "test accuracy below the ordinary model's", _scores(tables, "test_accuracy")),
        (
            "language_loss_rise",
            "language loss above the ordinary model's",
            _scores(tables, "test_perplexity"),
        ),
        ("throughput_share", "share of the stored model's speed under 1F1B", _shares(tables)),
        ("budget_speedup", "speed over the best peer's, in the tightest budget", _speedups(tables)),
        ("context_gain", "longest context over the best peer's", _contexts(tables, _gain, peers=True)),
        (
            "context_gain",
            "the same over revpipe's best without reversal",
            _contexts(tables, _gain, peers=False),
        ),
        (
            "context_speed",
            "speed over the peer with the longest context",
            _contexts(tables, speeds.speed_ratio, peers=True),
        ),
        ("bubble_speedup", "speed of tapered-v over 1F1B's", _tapered(tables, speeds.speed_ratio)),
        ("bound_share", "speed of tapered-v over its bound's", _tapered(tables, _of_the_bound)),
    ):
        yield from [Finding(key, measure, *each) for each in found] or [Finding(key, measure, has_runs=False)]


def _growth(
    key: str, measure: str, parts: list[tuple[str, pd.DataFrame]], method: str, column: str
) -> Iterator[Finding]:
    """Of the peak, from the first run to the fullest."""
    parts = [(label, comparisons.keeping(runs, method)) for label, runs in parts]
    parts = [(label, runs) for label, runs in parts if len(runs)]
    if not parts:
        yield Finding(key, measure, has_runs=False)
    for label, runs in parts:
        if column == "ranks":  # a rank between two others has the most messages, and needs three ranks
            runs = runs[runs["ranks"] >= 3]
        runs = runs.sort_values(column)
        # Running out of memory is growth without bound.
        peaks = runs["peak_activation_bytes"].mask(runs["status"] != "finished", math.inf).dropna()
        growth = math.nan
        if len(peaks) > 1 and math.isfinite(peaks.iloc[0]):
            sizes = runs.loc[peaks.index, column]
            doublings = math.log2(sizes.max() / sizes.min()) if key == "rivals_growth" else 1
            growth = (peaks.max() / peaks.iloc[0]) ** (1 / doublings) - 1
        yield Finding(key, measure, Estimate.exactly(growth), label)


def _scores(tables: Tables, kind: str) -> Iterator[tuple[Estimate, str]]:
    """For each task that has a score of that kind."""
    score = "test_loss" if kind == "test_perplexity" else kind
    for label, task in variants.by_group(tables["training"], ["seed"]):
        estimate, seeds = comparisons.against_ordinary(task, "reverse", score)
        if seeds and task[kind].notna().any():
            yield estimate, label


def _shares(tables: Tables) -> Iterator[tuple[Estimate, str]]:
    runs = per_run(tables["throughput"]).query("schedule == '1f1b'")
    for label, own in variants.comparable(runs, ["schedule", "num_microbatches"]):
        for number, pair in own.groupby("num_microbatches"):
            ours = pair[pair["method"] == "reverse"]
            for run, other in zip(
                ours.itertuples(), comparisons.keeping(pair, "store").itertuples(), strict=False
            ):
                yield speeds.speed_ratio(run, other), variants.joined(f"{number} microbatches", label)


def _speedups(tables: Tables) -> Iterator[tuple[Estimate, str]]:
    for label, runs in comparisons.contests(tables["frontier"]) if "frontier" in tables else ():
        tightest, rivals = comparisons.tightest(runs), comparisons.rivals(runs)
        all_too_large = len(rivals) and (rivals["need"].notna() | (rivals["status"] != "finished")).all()
        for variant, matches in comparisons.within_budgets(runs).items():
            if variant in tightest:
                yield tightest[variant].ratio, variants.joined(label, variant)
            elif all_too_large and any(match.ours.need <= match.ours.budget for match in matches):
                yield Estimate.exactly(math.inf), variants.joined(label, variant, "no peer fits")


def _gain(ours: Any, other: Any) -> Estimate:
    if not ours.longest_context > 0:  # it is empty for a run that was out of memory
        return Estimate.exactly(0)
    return Estimate.exactly(
        ours.longest_context / other.longest_context if other.longest_context > 0 else math.inf
    )


def _contexts(tables: Tables, ratio: Ratio, peers: bool) -> Iterator[tuple[Estimate, str]]:
    """Of reversal on the deepest model, to the peer or to revpipe's other method with the longest context."""
    for label, runs in (
        variants.comparable(per_run(tables["context"]), ["depth"]) if "context" in tables else ()
    ):
        runs = runs[runs["depth"] == runs["depth"].max()].sort_values("longest_context", ascending=False)
        others = comparisons.rivals(runs[(runs["engine"] != "revpipe") == peers])
        for ours, best in zip(
            runs.query("method == 'reverse'").itertuples(), others.itertuples(), strict=False
        ):
            yield ratio(ours, best), variants.joined("the deepest model", label)


def _of_the_bound(run: Any, _: Any) -> Estimate:
    return speeds.share(run, run.bound_seconds)


def _tapered(tables: Tables, ratio: Ratio) -> Iterator[tuple[Estimate, str]]:
    """Of tapered-v to 1F1B, on the most ranks that were emulated."""
    if "bubble" not in tables:
        return
    runs = per_run(tables["bubble"]).dropna(subset="emulate").query("method == 'reverse'")
    for label, own in variants.split(runs[runs["ranks"] == runs["ranks"].max()], ["schedule", "steps"]):
        pair = (own[own["schedule"] == name].itertuples() for name in ("tapered-v", "1f1b"))
        for ours, plain in zip(*pair, strict=False):
            yield ratio(ours, plain), variants.joined(f"emulated, {ours.ranks} ranks", label)
