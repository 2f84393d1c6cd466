"""One rank's memory in the course of a step, from the allocator's events in the profiler."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from revpipe.measure.traces import Span, passes

_SLICES = 300  # of a step. Each keeps its highest reading, so the peak survives.


class Level(NamedTuple):
    seconds: float  # since the step began
    activations: int  # bytes above the level before the step, other than messages
    messages: int  # bytes that the transport holds


def record_levels(device: torch.device, step: Callable[[], object]) -> dict[str, Any]:
    """The `levels` and the `passes` of a pipeline's step. On a GPU, times are those of the host."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    assert profile.kineto_results is not None
    events: list[Any] = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    whole = next(event for event in events if event.name() == "revpipe.step")
    began, length = whole.start_ns(), whole.duration_ns()

    total = messages = 0
    spans: list[Span] = []
    highest: dict[int, Level] = {}
    for event in (event for event in events if 0 <= event.start_ns() - began <= length):
        name, elapsed = event.name(), event.start_ns() - began
        kind, _, label = name.removeprefix("revpipe.").partition(" ")
        if name == "[memory]" and event.device_type().name.lower() == device.type:
            total += event.nbytes()
        elif name.startswith("revpipe.messages"):
            messages = int(label)
        else:
            if name.startswith("revpipe."):
                spans.append(Span(kind, label, elapsed / 1e9, (elapsed + event.duration_ns()) / 1e9))
            continue
        # A slice without events has the level that the one before it ended with.
        level, index = Level(elapsed / 1e9, total - messages, messages), elapsed * _SLICES // length
        if index not in highest or total > sum(highest[index][1:]):
            highest[index] = level
        highest[index + 1] = level._replace(seconds=(index + 1) * length / _SLICES / 1e9)
    return {
        "levels": [highest[index] for index in sorted(highest)],
        "passes": [(span.label, span.start, span.end) for span in passes(spans)],
    }
