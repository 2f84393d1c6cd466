"""Divides a stage into segments. The runtime runs these, and the planner prices the very same."""

from collections.abc import Sequence
from itertools import groupby

from revpipe.layers.layer import Layer
from revpipe.policies.registry import KEEPING
from revpipe.policies.segments import Inverted, InvertedAtOnce, Kept, Recomputed, Restarted, Segment


def segments(
    layers: Sequence[Layer], policies: Sequence[str], after_inverted: bool = False, immediate: bool = False
) -> list[Segment]:
    """Return the segments of a stage whose layers have those policies.

    `after_inverted` says that the stage before it needs its output back. `immediate` says that each forward
    pass is followed at once by its backward pass. Whatever would be rerun first is then stored instead, which
    saves the rerun and costs no memory.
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
        found.append(kind(layers[start:stop], policies[start:stop], after_inverted))
        start, after_inverted = stop, kind.needs_output
    return found


def _kinds(layers: Sequence[Layer], policies: Sequence[str]) -> list[type[Segment]]:
    """Return the kind of segment that each layer is in."""
    kinds: list[type[Segment]] = []
    for layer, policy in zip(layers, policies, strict=True):
        if policy in KEEPING:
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
