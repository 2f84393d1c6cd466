"""Which runs are set against which. The figures and the claims share these choices."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from paper import speeds, variants
from revpipe.measure import intervals
from revpipe.measure.intervals import Estimate

BUDGETS = ("memory_budget", "total_memory")
# Within a budget, each method may choose these as suits it best.
TUNED = (
    *("num_microbatches", "microbatch_size", "schedule", "chunks_per_rank"),
    *(*BUDGETS, "activations", "branch_chunks", "partition"),
)
_NOT_REVERSING = ["store", "selective", "checkpoint", "nested", "offload"]
GROWING = ("depth", "num_microbatches")  # with the ranks
SERIES = {"microbatches": "num_microbatches", "blocks": "depth", "ranks": "ranks"}  # of the memory group


def per_run(table: pd.DataFrame) -> pd.DataFrame:
    """One row a run, with its fullest rank's memory."""
    peaks = ["peak_activation_bytes", "peak_rss_bytes", "state_bytes", "predicted_activation_bytes"]
    # Format version 1 does not give the state, so its totals are the activations alone.
    table = table.assign(total_bytes=table["peak_activation_bytes"] + table["state_bytes"].fillna(0))
    peaks.append("total_bytes")
    return table.drop_duplicates("run").drop(columns=peaks).join(table.groupby("run")[peaks].max(), on="run")


def contests(frontier: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """The runs on each model and batch, with their `rate` and the total memory that they `need`.

    A run's `budget` is a total too. One that was given for activations has the run's state added to it.
    """
    table = per_run(frontier)
    table["swept"] = [  # the batch's size may follow from two others that are tuned
        json.dumps(json.loads(run.swept) | {"batch_size": run.batch_size}) for run in table.itertuples()
    ]
    for label, runs in variants.comparable(table, TUNED):
        budget = np.fmin(runs["total_memory"], runs["memory_budget"] + runs["state_bytes"].fillna(0))
        rates = [speeds.rate(run).value for run in runs.itertuples()]
        yield label, runs.assign(need=runs["total_bytes"], budget=budget, rate=rates)


def rivals(runs: pd.DataFrame) -> pd.DataFrame:
    """The peers. Where there are none, as for a user's model, revpipe's methods that do not reverse."""
    peers = runs[runs["engine"] != "revpipe"]
    return peers if len(peers) else runs[runs["activations"].isin(_NOT_REVERSING)]


class Comparison(NamedTuple):
    ours: Any
    rival: Any  # the fastest that fits the same budget, or None
    ratio: Estimate


def within_budgets(runs: pd.DataFrame) -> dict[str, list[Comparison]]:
    """Of one contest: for each variant of the planner's runs, from the smallest budget up."""
    planned = runs[runs["activations"] == "auto"].dropna(subset="budget").sort_values("budget")
    fastest_first = rivals(runs).sort_values("rate", ascending=False)

    def comparison(ours: Any) -> Comparison:
        rival = next(fastest_first[fastest_first["need"] <= ours.budget].itertuples(), None)
        if ours.status != "finished" or ours.need > ours.budget:  # it counts as standing still
            return Comparison(ours, rival, Estimate.exactly(0))
        return Comparison(ours, rival, speeds.speed_ratio(ours, rival) if rival else Estimate())

    return {label: list(map(comparison, own.itertuples())) for label, own in variants.split(planned, BUDGETS)}


def tightest(runs: pd.DataFrame) -> dict[str, Comparison]:
    """For each such variant, the comparison within the smallest budget that a rival fits."""
    return {
        label: comparison
        for label, own in within_budgets(runs).items()
        for comparison in reversed(own)
        if comparison.rival
    }


def keeping(runs: pd.DataFrame, method: str) -> pd.DataFrame:
    """The ordinary model's runs under that method, or if it has no such twin, the reversible one's."""
    ordinary = runs[runs["method"] == method]
    return ordinary if len(ordinary) else runs[runs["method"] == f"reversible-{method}"]


def against_ordinary(task: pd.DataFrame, method: str, score: str) -> tuple[Estimate, int]:
    """How far a method falls behind the ordinary model, seed by seed, and the number of those seeds.

    Accuracy is compared by its difference, and a loss by its ratio. Seeds on which the ordinary model
    diverged are left out.
    """
    scores = task.drop_duplicates(["method", "seed"]).set_index(["method", "seed"])[score]
    if not {method, "store"} <= set(task["method"]):
        return Estimate(), 0
    ours, ordinary = scores[method].align(scores["store"].dropna(), join="inner")
    behind = ordinary - ours if score == "test_accuracy" else ours / ordinary - 1
    diverged = ours.isna().any()
    return Estimate.exactly(float("inf")) if diverged else intervals.mean(behind), len(behind)
