"""The pace of a plan's passes, where none has been measured."""

from collections.abc import Sequence
from itertools import pairwise

from revpipe.plan.partition import EstimatedWork
from revpipe.policies.registry import reruns
from revpipe.schedule.generators import record_of
from revpipe.schedule.pace import Pace


def estimated_pace(
    estimate: EstimatedWork, schedule: str, bounds: Sequence[int], policies: Sequence[str]
) -> Pace:
    """Judge it from the weights. All ranks come to the same."""
    known, stages = estimate.by_index(len(bounds) - 1), []
    for start, end in pairwise(bounds):
        work = {index: known.get(index, 0) for index in range(start, end)}
        stages.append(
            (sum(work.values()), sum(own for index, own in work.items() if reruns(policies[index])))
        )
    return Pace.estimated(stages, record_of(schedule).latency)
