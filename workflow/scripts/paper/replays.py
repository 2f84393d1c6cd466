"""The tidy tables that come from traces."""

from collections import defaultdict
from statistics import fmean

from paper.tidy import Result, Rows
from revpipe.measure import traces
from revpipe.schedule.simulator import timeline
from revpipe.schedule.transfers import Link, StageCost


def _spans(result: Result) -> list[list[traces.Span]]:
    return traces.spans(result.folder / "traces", result.ranks) if result.finished else []


def breakdown(result: Result) -> Rows:
    for rank, spans in enumerate(_spans(result)):
        for part, seconds in traces.breakdown(spans).items():
            yield {**result.label("schedule", "ranks"), "rank": rank, "part": part, "seconds": seconds}


def passes(result: Result) -> Rows:
    """The traced passes, and the simulator's given only each kind's mean length on each stage."""
    label = result.label("schedule", "ranks")
    traced = [(rank, span) for rank, spans in enumerate(_spans(result)) for span in traces.passes(spans)]
    if not traced:
        return
    schedule = result.schedule
    known = {str(action): action for order in schedule.orders for action in order}
    origin, lengths = min(span.start for _, span in traced), defaultdict(list)
    for rank, span in traced:
        action = known[span.label]
        lengths[action.stage, action.kind].append(span.end - span.start)
        yield {
            **label,
            "source": "measured",
            "rank": rank,
            **action._asdict(),
            "start": span.start - origin,
            "end": span.end - origin,
        }
    costs = [
        StageCost({kind: fmean(lengths[stage, kind] or [0]) for kind in "FBIW"})
        for stage in range(schedule.stages)
    ]
    for rank, (order, starts) in enumerate(
        zip(schedule.orders, timeline(schedule, costs, Link()).starts, strict=True)
    ):
        for action, start in zip(order, starts, strict=True):
            end = start + costs[action.stage].seconds[action.kind]
            yield {
                **label,
                "source": "simulated",
                "rank": rank,
                **action._asdict(),
                "start": start,
                "end": end,
            }
