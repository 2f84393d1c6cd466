"""The tidy tables in which the simulator carries measured costs to more ranks than were run."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from paper import variants
from paper.tidy import Result, Rows
from revpipe.errors import ConfigError
from revpipe.experiments.sources import is_spec
from revpipe.policies.estimates import uniform_costs
from revpipe.schedule.actions import Schedule
from revpipe.schedule.generators import buffer_bound, generate
from revpipe.schedule.lowering import lower
from revpipe.schedule.simulator import levels, timeline
from revpipe.schedule.transfers import Link, StageCost

_BYTES_PER_PARAMETER = 16  # weight, gradient and AdamW's two moments, in fp32
_MOST_RANKS_LOWERED = 256


def _variants(results: list[Result], **how: Any) -> Iterator[list[Result]]:
    """The finished runs with a measured peak, parted by what else was swept."""
    done = [result for result in results if result.finished and "peak_activation_bytes" in result.summary]
    labels = pd.DataFrame([result.label() for result in done], columns=["method", "swept"])
    for _, rows in variants.split(labels, **how):
        yield [done[index] for index in rows.index]


def projected(results: list[Result], settings: dict[str, Any]) -> Rows:
    """Each method's widest run under 1F1B, with a middle stage repeated to fill more ranks."""
    bases: list[Result] = []
    for own in _variants(results, shown=["ranks"], in_step=["depth", "num_microbatches"]):
        usable = (r for r in own if r.record["plan"] and r.record["plan"]["schedule"] == "1f1b")
        usable = (r for r in usable if len(r.summary.get("stage_costs", ())) == r.ranks > 2)
        bases += {result.method: result for result in sorted(usable, key=lambda r: r.ranks)}.values()
    most = min(settings["most_ranks"], _MOST_RANKS_LOWERED)
    for ranks in (2**n for n in range(2, most.bit_length())):
        wider = [base for base in bases if base.ranks <= ranks]
        # No rank holds more with further microbatches, once every stage has seen its steady state.
        schedule = generate("1f1b", ranks, ranks + 4)
        programs = lower(schedule) if wider else ()
        for base in wider:
            costs = [StageCost(**cost) for cost in base.summary["stage_costs"]]
            middle = len(costs) // 2
            costs[middle:middle] = [costs[middle]] * (ranks - len(costs))
            nccl = base.record["backend"] == "nccl"
            peak = max(max(levels(schedule, program, costs, nccl=nccl)) for program in programs)
            yield {**base.label(), "ranks": ranks, "predicted_activation_bytes": peak}


def simulated(results: list[Result], settings: dict[str, Any]) -> Rows:
    for own in _variants(results, shown=["ranks", "depth"], in_step=["num_microbatches"]):
        yield from _scaling(own, settings)


def _scaling(done: list[Result], settings: dict[str, Any]) -> Rows:
    """Depth growing with ranks under 1F1B, with each method's costs taken from its runs on the fewest ranks.

    Rows whose source is "measured" put a line through the peaks measured at two or more depths.
    """
    budget, link = settings["memory"], Link(settings["latency"], settings["bandwidth"])
    groups: dict[tuple[str, int], list[Result]] = defaultdict(list)
    for result in sorted(done, key=lambda r: (r.ranks, r.record["architecture"]["depth"])):
        groups[result.method, result.ranks].append(result)
    weights = _BYTES_PER_PARAMETER * _block_parameters(done)

    def row(
        result: Result, source: str, ranks: int, slope: float, fixed: float, efficiency: float | None
    ) -> dict[str, Any]:
        deepest = ranks * max(math.floor((budget - fixed) / (weights + slope)), 0)
        figures = {"efficiency": efficiency, "budget_bytes": budget, "deepest": deepest}
        return {**result.label(), "source": source, "ranks": ranks, **figures}

    bases: dict[str, Result] = {}
    slopes: dict[str, float] = {}
    for (method, ranks), group in groups.items():
        # The simulator's costs are for these policies under 1F1B, and its `reverse` for invertible blocks.
        known = ["store", "checkpoint", *["reverse"] * group[0].record["architecture"]["reversible"]]
        if group[0].settings.activations in known and group[0].settings.schedule == "1f1b":
            bases.setdefault(method, group[0])
        blocks = [result.record["architecture"]["depth"] / ranks for result in group]
        if len(set(blocks)) > 1:
            slope, fixed = np.polyfit(blocks, [max(r.summary["peak_activation_bytes"]) for r in group], 1)
            in_flight = min(ranks, group[0].settings.replica_microbatches)
            slopes.setdefault(group[0].settings.activations, slope / in_flight)
            yield row(group[0], "measured", ranks, max(slope, 0), fixed, None)

    stream = _stream_bytes(done)
    block = round(slopes.get("store", 16 * stream))
    first = done[0]
    for ranks in (2**n for n in range(settings["most_ranks"].bit_length()) if 2**n >= first.ranks):
        schedule = generate("1f1b", ranks, max(first.settings.replica_microbatches * ranks // first.ranks, 1))
        for base in bases.values():
            mode, blocks_a_rank = (
                base.settings.activations,
                base.record["architecture"]["depth"] / base.ranks,
            )
            one, two = (_first_rank_peak(schedule, mode, n, block, stream) for n in (1, 2))
            efficiency = None
            if "seconds_per_step" in base.summary and not base.summary["oversubscribed"]:
                slots = base.settings.replica_microbatches + base.ranks - 1
                unit = base.summary["seconds_per_step"] / slots / (3 + (mode != "store"))
                costs = uniform_costs(schedule, mode, unit, unit, unit, blocks_a_rank, block, stream)
                per_microbatch = base.summary["seconds_per_step"] / base.settings.replica_microbatches
                efficiency = (
                    per_microbatch * schedule.microbatches / timeline(schedule, costs, link).step_time
                )
            yield row(base, "simulated", ranks, two - one, 2 * one - two, efficiency)


def _block_parameters(done: list[Result]) -> float:
    first = done[0].record["architecture"]
    if not is_spec(done[0].settings.model):
        return 12 * first["width"] ** 2
    for other in (result.record["architecture"] for result in done if result.method == done[0].method):
        if other["depth"] != first["depth"]:
            return (other["parameters"] - first["parameters"]) / (other["depth"] - first["depth"])
    return first["parameters"] / first["depth"]


def _sent_bytes(done: list[Result]) -> int:
    """Of one stream and microbatch. Under 1F1B, the first rank sends nothing but its outputs."""
    for result in done:
        settings = result.settings
        if result.ranks > (settings.data_parallel or 1) and result.record["plan"]["schedule"] == "1f1b":
            streams = 1 + result.record["architecture"]["reversible"]
            return result.summary["bytes_sent_per_step"][0] // (streams * settings.replica_microbatches)
    raise ConfigError("to simulate a model of your own, the group scaling needs a 1f1b run on several ranks")


def _stream_bytes(done: list[Result]) -> int:
    result = done[0]
    if is_spec(result.settings.model):
        return _sent_bytes(done)
    arch, shape = result.record["architecture"], result.record["data"]["shape"]
    tokens = (
        shape[0]
        if result.settings.architecture.is_language_model
        else (shape[1] // result.settings.architecture.patch_for(shape[1])) ** 2
    )
    return 4 * arch["width"] * tokens * result.record["settings"]["microbatch_size"]


def _first_rank_peak(schedule: Schedule, mode: str, blocks: int, block: int, stream: int) -> int:
    """Under 1F1B no rank holds more. Messages in flight are counted at the checker's bound."""
    costs = uniform_costs(schedule, mode, 1, 1, 1, blocks, block, stream)
    in_flight = buffer_bound(schedule) * costs[0].forward_message * (schedule.ranks > 1)
    return max(levels(schedule, schedule.orders[0], costs, messages=False)) + in_flight
