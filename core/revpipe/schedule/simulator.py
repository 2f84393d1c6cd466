"""Predicts a step's time and memory by replaying the schedule data that the executor runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from revpipe.schedule.actions import Action, Program, Progress, Reduce, Schedule, Transfer
from revpipe.schedule.generators import buffer_bound
from revpipe.schedule.lowering import lower
from revpipe.schedule.pace import Pace
from revpipe.schedule.timing import start_times
from revpipe.schedule.transfers import Link, Simulation, StageCost, message_bytes

_MOST_PASSES_LOWERED = 300_000


@dataclass(frozen=True)
class Timeline:
    starts: Sequence[Sequence[float]]  # laid out like the schedule's orders
    step_time: float
    bubble_rate: float  # 1 − a rank's mean work / the longest span of any one rank
    idle_share: list[float]  # of the step, by rank


def can_be_lowered(schedule: Schedule) -> bool:
    return sum(map(len, schedule.orders)) <= _MOST_PASSES_LOWERED


def _programs(schedule: Schedule, costs: Sequence[StageCost], link: Link) -> tuple[Program, ...]:
    return lower(schedule, Pace.of([cost.seconds for cost in costs], link.delay(costs[0].forward_message)))


def _work(schedule: Schedule, costs: Sequence[StageCost]) -> list[float]:
    return [sum(costs[stage].seconds[kind] for stage, kind, _ in order) for order in schedule.orders]


def lower_bound(schedule: Schedule, costs: Sequence[StageCost], link: Link) -> float:
    """Return a time that no order of these passes on these ranks can beat.

    A rank waits for the first microbatch, and does all its work. Unless it can end with passes for the
    weights, its last gradient then has to go back through the stages before it.
    """
    work, places = _work(schedule, costs), schedule.placement
    bound, way, seen = work[places[0]], 0.0, {places[0]}
    for stage, (before, cost) in enumerate(pairwise(costs), start=1):
        is_remote = places[stage] != places[stage - 1]
        way += before.seconds["F"] + is_remote * link.delay(before.forward_message)
        if not schedule.splits_backward:
            way += before.seconds["B"] - before.ahead + is_remote * link.delay(cost.backward_message)
        if places[stage] not in seen:
            seen.add(places[stage])
            bound = max(bound, way + work[places[stage]])
    return bound


def timeline(
    schedule: Schedule, costs: Sequence[StageCost], link: Link, progress: Progress = int
) -> Timeline:
    """It follows the programs. Transfers never wait for each other if there are too many passes for that."""
    durations = {kind: [cost.seconds[kind] for cost in costs] for kind in "FBIW"}
    starts: Sequence[Sequence[float]]
    if link != Link() and can_be_lowered(schedule):
        starts = Simulation(
            schedule, _programs(schedule, costs, link), costs, [link] * schedule.stages
        ).starts
        progress(sum(map(len, starts)))
    else:
        forward = [link.delay(cost.forward_message) for cost in costs]
        backward = [link.delay(cost.backward_message) for cost in costs]
        starts = start_times(schedule, durations, forward, backward, progress)
    work = _work(schedule, costs)
    ends = [s[-1] + durations[o[-1].kind][o[-1].stage] for s, o in zip(starts, schedule.orders, strict=True)]
    span, step = max(end - began[0] for began, end in zip(starts, ends, strict=True)), max(ends)
    return Timeline(starts, step, 1 - sum(work) / len(work) / span, [1 - busy / step for busy in work])


def levels(
    schedule: Schedule, program: Sequence[Action], costs: Any, messages: bool = True, nccl: bool = False
) -> Iterator[int]:
    """Yield one rank's memory at the height of each pass. It is linear in `costs[stage]`.

    On NCCL, a freed message's memory may not be reusable until the pass ends. That holds for the message
    that the pass received, and for those that were released just before it.
    """
    size, level, lingering = partial(message_bytes, costs), 0, 0
    places = schedule.placement
    for action in program:
        if isinstance(action, Reduce):
            continue
        if isinstance(action, Transfer):
            level += {"recv": 1, "send": 0, "release": -1}[action.kind] * size(action.message)
            if action.kind == "release":
                lingering += size(action.message)
            continue
        stage, kind, _ = action
        cost = costs[stage]
        # A pass's peak includes the message that it works on, and whatever it is about to free.
        if messages:
            level -= size(schedule.consumes(action))
        if kind != "F":
            level -= cost.held_for_w if kind == "W" else cost.held
        if nccl and (taken := schedule.consumes(action)) and places[taken.source] != places[stage]:
            lingering += size(taken)
        yield level + cost.peak[kind] + (lingering if nccl else 0)
        lingering = 0
        if kind in "FI":
            level += cost.held if kind == "F" else cost.held_for_w
        if messages:
            level += size(schedule.produces(action))


def peak_memory(
    schedule: Schedule, costs: Sequence[StageCost], link: Link, progress: Progress = int
) -> list[int]:
    """Return each rank's peak. For very long schedules, messages are counted at the checker's bound."""
    if can_be_lowered(schedule):
        return [max(levels(schedule, program, costs)) for program in _programs(schedule, costs, link)]
    in_flight = buffer_bound(schedule) * max(
        max(cost.forward_message, cost.backward_message) for cost in costs
    )
    peaks = []
    for order in schedule.orders:
        peaks.append(max(levels(schedule, order, costs, messages=False)) + in_flight)
        progress(len(order))
    return peaks
