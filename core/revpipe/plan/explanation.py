"""The planner's sentences on a plan. All their figures are predictions."""

from revpipe.plan.search import Proposal
from revpipe.schedule.transfers import Link

_NOTICEABLE = 0.03  # of a step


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
