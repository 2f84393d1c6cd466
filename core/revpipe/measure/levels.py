"""One rank's memory in the course of a step, from the allocator's events in the profiler."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from revpipe.measure.memory import changes
from revpipe.measure.traces import Span, passes

_SLICES = 300  # of a step. Each keeps its highest reading, so the peak survives.


class Level(NamedTuple):
    seconds: float  # since the step began
    activations: int  # bytes above the level before the step, other than messages
    messages: int  # bytes that the transport holds


def record_levels(device: torch.device, step: Callable[[], object]) -> dict[str, Any]:
    """Return the `levels` and the `passes` of a pipeline's step. On a GPU, times are those of the host."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    assert profile.kineto_results is not None
    own = [event for event in profile.kineto_results.events() if event.name().startswith("revpipe.")]
    whole = next(event for event in own if event.name() == "revpipe.step")
    began, length = whole.start_ns(), whole.duration_ns()
    moments: list[tuple[int, Any]] = [(event.start_ns(), event) for event in own]
    moments += changes(profile.kineto_results, device)

    total = messages = 0
    spans: list[Span] = []
    highest: dict[int, Level] = {}
    for moment, event in sorted(moments, key=lambda pair: pair[0]):
        if not 0 <= (elapsed := moment - began) <= length:
            continue
        if isinstance(event, int):  # bytes allocated or freed
            total += event
        else:
            kind, _, label = event.name().removeprefix("revpipe.").partition(" ")
            if kind != "messages":
                spans.append(Span(kind, label, elapsed / 1e9, (elapsed + event.duration_ns()) / 1e9))
                continue
            messages = int(label)
        # A slice without events has the level that the one before it ended with.
        level, index = Level(elapsed / 1e9, total - messages, messages), elapsed * _SLICES // length
        if index not in highest or total > sum(highest[index][1:]):
            highest[index] = level
        highest[index + 1] = level._replace(seconds=(index + 1) * length / _SLICES / 1e9)
    return {
        "levels": [highest[index] for index in sorted(highest)],
        "passes": [(span.label, span.start, span.end) for span in passes(spans)],
    }
