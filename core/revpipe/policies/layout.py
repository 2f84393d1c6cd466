"""Divides a stage into segments. The runtime runs these, and the planner prices the very same."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from revpipe.layers.layer import Layer
from revpipe.policies.registry import KEEPING
from revpipe.policies.segments import (
    Inverted,
    InvertedAtOnce,
    Kept,
    NestedGroup,
    Recomputed,
    Restarted,
    Segment,
)


def segments(
    layers: Sequence[Layer],
    policies: Sequence[str],
    after_inverted: bool = False,
    immediate: bool = False,
    in_flight: int = 1,
) -> list[Segment]:
    """Return the segments of a stage whose layers have those policies.

    `after_inverted` says that the stage before it needs its output back. `immediate` says that each forward
    pass is followed at once by its backward pass. Whatever would be rerun first is then stored instead, which
    saves the rerun and costs no memory. `in_flight` is the most microbatches that the stage holds at once.
    """
    policies = [
        policy if layer.recomputable or policy in KEEPING else "checkpoint"
        for layer, policy in zip(layers, policies, strict=True)
    ]
    kinds = _kinds(layers, policies)
    if immediate:
        start = len(kinds) - 1
        while start and {kinds[start - 1], kinds[start]} <= {Recomputed, InvertedAtOnce}:
            start -= 1
        kinds[start:] = [Kept] * (len(kinds) - start)
        policies[start:] = ["store"] * (len(kinds) - start)

    found, start = [], 0
    for kind, group in groupby(kinds):
        stop = start + len(list(group))
        bounds = _groups(start, stop, in_flight) if kind is NestedGroup else [start, stop]
        for first, end in pairwise(bounds):
            # The inputs of the stage's last group would be rebuilt as soon as they had been dropped.
            own = Kept if kind is NestedGroup and immediate and end >= len(layers) - 1 else kind
            found.append(own(layers[first:end], policies[first:end], after_inverted))
            after_inverted = kind.needs_output
        start = stop
    return found


def _groups(start: int, stop: int, in_flight: int) -> list[int]:
    """Return the bounds of the nested groups for which the fewest inputs are alive at once.

    Each microbatch in flight keeps an input for each group, and backward holds all those of one group. With
    as many microbatches as layers that makes one group, so that only the stage's input is kept.
    """
    length = stop - start
    groups = min(range(1, length + 1), key=lambda number: in_flight * number - (-length // number))
    return [start + length * number // groups for number in range(groups + 1)]


def _kinds(layers: Sequence[Layer], policies: Sequence[str]) -> list[type[Segment]]:
    """Return the kind of segment that each layer is in."""
    kinds: list[type[Segment]] = []
    for layer, policy in zip(layers, policies, strict=True):
        if policy == "nested" and layer.nests:
            kinds.append(NestedGroup)
        elif policy in KEEPING:
            kinds.append(Kept)
        elif not layer.invertible:
            kinds.append(Recomputed)
        elif policy != "reverse-stage":
            kinds.append(Inverted)
        elif layer.begins_streams or kinds[-1:] == [Recomputed]:  # its input is at hand without inverting
            kinds.append(Recomputed)
        else:
            kinds.append(InvertedAtOnce)

    # Branches restart if they reach from the streams' beginning to the stage's end.
    start = len(layers)
    while start and layers[start - 1].invertible and policies[start - 1] == "restart":
        start -= 1
    if start < len(layers) and layers[start].begins_streams:
        while start and kinds[start - 1] is Recomputed:
            start -= 1
        kinds[start:] = [Restarted] * (len(layers) - start)
    return kinds
