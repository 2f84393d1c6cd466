"""The planner's sentences on a plan. All their figures are predictions."""

from itertools import pairwise

import numpy as np

from revpipe.byte_sizes import readable
from revpipe.plan.costs import FIELDS, HELD, PEAK
from revpipe.plan.search import Proposal
from revpipe.schedule.transfers import Link

_NOTICEABLE = 0.03  # of a step
_JITTER = 256  # bytes, for the few small tensors by which two measurements may differ
_WAITS = (
    ". The loss needs the whole batch's outputs at once; pass a smaller batch, or loss_weight if a weighted "
    "mean of the microbatches' losses is meant"
)


def explain(proposal: Proposal, doubled: Proposal | None) -> tuple[str, ...]:
    """`doubled` is the best within twice the budget, if there is a budget."""
    search, step = proposal.search, proposal.seconds
    busy = search.microbatches * sum(proposal.work) / search.ranks
    unhindered = proposal.seconds_over([Link()] * len(proposal.stages))
    shares = {
        "reruns": max(busy - search.least_seconds, 0) / step,
        "waiting for other stages": max(unhindered - busy, 0) / step,
        "transfers": max(step - unhindered, 0) / step,
    }
    gain = step / doubled.seconds if doubled else 1.0
    bound = max(list(shares)[1:], key=shares.__getitem__)
    if gain > 1 + _NOTICEABLE or (doubled and shares["reruns"] > max(shares[bound], 3 * _NOTICEABLE)):
        bound = "memory"
    elif shares[bound] < 3 * _NOTICEABLE:
        bound = "computation"
    lines = [f"bound by {bound}; of a step, " + ", ".join(f"{name} {s:.0%}" for name, s in shares.items())]
    if doubled and gain > 1.01:
        schedule = doubled.candidate.schedule
        lines.append(
            f"twice the budget would be {gain:.2f} times as fast, "
            f"with {schedule.microbatches} microbatches under {schedule.name}"
        )
    elif doubled:
        lines.append("twice the budget would be no faster")
    return tuple(lines)


def shortfall(proposal: Proposal) -> str:
    """Say what the plan that needs least needs, and what takes that on its fullest rank."""
    is_total = max(proposal.totals) > proposal.budget.total
    name, needs = ("total_memory", proposal.totals) if is_total else ("memory_budget", proposal.peaks)
    rank = int(np.argmax(needs))
    parts = _activations(proposal, rank) | (_state(proposal, rank) if is_total else {})
    largest = sorted((text for text in parts if parts[text] > 0.02 * needs[rank]), key=parts.__getitem__)
    listed = (f"{readable(parts[text])} for {text}" for text in reversed(largest))
    budget = proposal.budget.total if is_total else proposal.budget.activations
    return (
        f"{name} of {budget} bytes cannot be met; the smallest that can is {needs[rank] + _JITTER} bytes "
        f"({readable(needs[rank])}). Rank {rank} needs about {', '.join(listed)}"
        + (_WAITS if proposal.search.waits else "")
    )


def _layers_of(proposal: Proposal, rank: int) -> list[int]:
    spans = zip(proposal.candidate.schedule.placement, pairwise(proposal.bounds), strict=True)
    return [index for home, span in spans if home == rank for index in range(*span)]


def _state(proposal: Proposal, rank: int) -> dict[str, float]:
    search, lasting = proposal.search, proposal.lasting[rank]
    largest = search.costs.layers[max(_layers_of(proposal, rank), key=search.footprint.by_layer().item)]
    parts: dict[str, float] = {
        f"weights, gradients and optimizer state (most in {largest.name})": lasting.state
    }
    if lasting.afterwards > proposal.peaks[rank]:
        parts["the optimizer's step, beyond the activations' room"] = (
            lasting.afterwards - proposal.peaks[rank]
        )
    return parts


def _activations(proposal: Proposal, rank: int) -> dict[str, float]:
    costs, schedule, own = proposal.search.costs, proposal.candidate.schedule, _layers_of(proposal, rank)
    rows = costs.table[np.arange(len(costs)), proposal.strategies]
    peaks = rows[:, [FIELDS.index("peak F"), PEAK]].max(1)
    running, keeping = (costs.layers[max(own, key=figures.item)] for figures in (peaks, rows[:, HELD]))
    stages = [stage for stage, home in enumerate(schedule.placement) if home == rank]
    parts = {
        "the second gradients of tied weights": proposal.lasting[rank].tied,
        "the outputs that wait for the loss": (schedule.placement[-1] == rank)
        * (proposal.search.waiting_bytes or 0),
        f"the {'logits and ' if running.is_last else ''}activations of {running.name} as it runs": peaks[
            running.index
        ],
    }
    rest = max(proposal.peaks[rank] - sum(parts.values()), 0)
    kept = min(sum(proposal.stages[stage].held * schedule.in_flight[stage] for stage in stages), rest)
    parts[f"what its layers keep for backward (most in {keeping.name})"] = kept
    parts["messages"] = rest - kept
    return parts
