"""The tidy tables of the pipeline's bubble: runs on real and emulated layers, and the simulator beyond."""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import pandas as pd

from paper import tidy, variants
from paper.comparisons import GROWING
from paper.tidy import Result, Rows
from revpipe.schedule.actions import Schedule
from revpipe.schedule.generators import SCHEDULES, generate
from revpipe.schedule.simulator import can_be_lowered, lower_bound, peak_memory, timeline
from revpipe.schedule.transfers import Link, StageCost

_MOST_RANKS = 128  # beyond them, a step has too many passes to follow each transfer


def _costs(result: Result) -> list[StageCost]:
    """Return each stage's waits, with the bytes that the planner measured on the real layers if it did."""
    waits = result.summary["waits"]
    measured = result.summary.get("stage_costs") or [{"seconds": {}}] * len(waits)
    return [
        replace(StageCost(**cost), seconds=own, ahead=0.0) for cost, own in zip(measured, waits, strict=True)
    ]


def _busy_seconds(schedule: Schedule, costs: list[StageCost]) -> float:
    """Return how long a rank works in a step, on average."""
    return (
        schedule.microbatches * sum(cost.seconds["F"] + cost.seconds["B"] for cost in costs) / schedule.ranks
    )


def runs(result: Result) -> Rows:
    times = {"busy_seconds": None, "bound_seconds": None}
    if "waits" in result.summary:
        schedule, costs = result.schedule, _costs(result)
        times = {
            "busy_seconds": _busy_seconds(schedule, costs),
            "bound_seconds": lower_bound(schedule, costs, Link()),
        }
    return (row | times for row in tidy.profile(result))


def _stretched(costs: list[StageCost], base: Schedule, wider: Schedule) -> list[StageCost]:
    """Return the stages of the wider schedule. Its inner ranks repeat those of the base."""
    inner = range(1, base.ranks - 1) or range(base.ranks)
    like = [0, *islice(cycle(inner), wider.ranks - 2), base.ranks - 1]
    by_place = {(stage // base.ranks, rank): costs[stage] for stage, rank in enumerate(base.placement)}
    return [by_place[stage // wider.ranks, like[rank]] for stage, rank in enumerate(wider.placement)]


def simulated(results: list[Result], settings: dict[str, Any]) -> Rows:
    """Each emulated schedule from 2 ranks up, with each rank's work as in its narrowest run."""
    link = Link(settings["latency"], settings["bandwidth"])
    emulated = [r for r in results if "waits" in r.summary and r.settings.schedule in SCHEDULES]
    # A run on two ranks has no inner rank to repeat, so it comes last.
    emulated.sort(key=lambda result: (result.ranks < 3, result.ranks))
    labels = pd.DataFrame([result.label() for result in emulated], columns=["swept"])
    bases: dict[tuple[str, str], Result] = {}
    for result, variant in zip(emulated, variants.labels(labels, ["ranks", "steps"], GROWING), strict=True):
        bases.setdefault((result.method, variant), result)
    for result in bases.values():
        base, most = result.schedule, min(settings["most_ranks"], _MOST_RANKS)
        for ranks in (2**n for n in range(1, most.bit_length())):
            microbatches = max(base.microbatches * ranks // base.ranks, 1)
            schedule = generate(
                base.name, ranks, microbatches, result.record["plan"]["chunks_per_rank"], base.lag
            )
            costs = _stretched(_costs(result), base, schedule)
            busy = _busy_seconds(schedule, costs)
            has_peak = "stage_costs" in result.summary and can_be_lowered(schedule)
            yield {
                **result.label("schedule"),
                "ranks": ranks,
                "efficiency": busy / timeline(schedule, costs, link).step_time,
                "bound_efficiency": busy / lower_bound(schedule, costs, Link()),
                "predicted_activation_bytes": max(peak_memory(schedule, costs, link)) if has_peak else None,
            }
