"""What each layer costs under each strategy, and from that what a stage costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from revpipe.choices import ACTIVATIONS
from revpipe.layers.layer import Layer
from revpipe.policies.layout import segments
from revpipe.policies.registry import KEEPING, measured_as
from revpipe.policies.segments import Segment
from revpipe.schedule.transfers import StageCost


class Strategy(NamedTuple):
    """A way to run a layer. Arrays have it as its index in STRATEGIES."""

    policy: str
    chunks: int = 1  # into which the plan cuts a branch's microbatch


STRATEGIES = (*map(Strategy, ACTIVATIONS), Strategy("reverse", 2), Strategy("reverse", 4))
UNCHUNKED = {policy: STRATEGIES.index(Strategy(policy)) for policy in ACTIVATIONS}
STORE, CHECKPOINT, NESTED, OFFLOAD, REVERSE, RESTART = map(
    UNCHUNKED.__getitem__, ("store", "checkpoint", "nested", "offload", "reverse", "restart")
)
KEEPING_STRATEGIES = [UNCHUNKED[policy] for policy in KEEPING if measured_as(policy) == policy]
CHUNKS = np.array([strategy.chunks for strategy in STRATEGIES])
_POLICIES = np.array([strategy.policy for strategy in STRATEGIES], object)

SECONDS = ("F", "B", "I", "W")
# Peaks count the layer's input or incoming gradient and what the layer itself keeps.
FIELDS = (*SECONDS, "peak F", "peak B", "peak I", "peak W", "held", "held for W")
HELD, PEAK = FIELDS.index("held"), FIELDS.index("peak B")
BYTES = ("output_bytes", "gradient_bytes", "carried_bytes", "made_bytes", "idle_bytes", "mask_bytes")


class Place(NamedTuple):
    """What a stage's costs depend on besides its layers, as `segments` takes it."""

    after_inverted: bool
    immediate: bool
    in_flight: int


@dataclass(frozen=True)
class LayerCosts:
    """The layers' costs for one size of microbatch."""

    layers: Sequence[Layer]
    table: np.ndarray  # [layer, strategy, field]
    usable: np.ndarray  # [layer, strategy]: whether the planner may choose it
    output_bytes: np.ndarray
    gradient_bytes: np.ndarray  # of the gradient of the output
    carried_bytes: np.ndarray  # of the input, what goes on to later layers. The table leaves that out
    made_bytes: np.ndarray  # of the rest of the input, what the layer before has made
    idle_bytes: np.ndarray  # what a model's own forward holds for nothing by then
    mask_bytes: np.ndarray  # the other layers' whole masks

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def invertible(self) -> np.ndarray:
        return np.array([layer.invertible for layer in self.layers])

    @cached_property
    def offloaded_bytes(self) -> np.ndarray:
        return np.maximum(self.table[:, CHECKPOINT, HELD] - self.table[:, OFFLOAD, HELD], 0)

    @cached_property
    def kinds(self) -> list[int]:
        """A number for each layer, the same for those of one class that cost the same."""
        sizes = (self.table.reshape(len(self), -1), self.usable, *(getattr(self, name) for name in BYTES))
        seen: dict[tuple[type, bytes], int] = {}
        pairs = zip(self.layers, np.column_stack(sizes), strict=True)
        return [seen.setdefault((type(layer), row.tobytes()), len(seen)) for layer, row in pairs]


class _Surcharges:
    """What a stage's segments add to their layers' own costs. The arrays are [option, layer]."""

    def __init__(self, costs: LayerCosts, indices: np.ndarray, strategies: np.ndarray) -> None:
        self._stored_before = np.append(0, costs.table[indices, STORE, HELD].cumsum())
        self._made, self._offloaded = costs.made_bytes[indices], costs.offloaded_bytes[indices]
        self.inputs = costs.output_bytes[indices - 1] - costs.carried_bytes[indices]
        self.strategies = strategies.copy()  # as the segments will really run the layers
        self.extra_input = np.zeros(strategies.shape)
        self.graphs = np.zeros(strategies.shape)  # what was rebuilt or fetched for the layers before this one
        self.dropped = np.zeros(strategies.shape)  # what it does not hold of its input
        self.in_last_segment = np.zeros(strategies.shape, bool)
        self.runs_twice = np.zeros(strategies.shape, bool)
        self.reruns_first = np.zeros(strategies.shape, bool)  # before the backward pass needs its gradient
        self.reruns_first[:, -1] = True
        self.needs_output = np.zeros(len(strategies), bool)

    def add(self, option: int, policies: list[str], own: Sequence[Segment]) -> None:
        start, stored_before = 0, self._stored_before
        for segment in own:
            stop = start + len(segment.layers)
            if segment.policies != policies[start:stop]:
                for place, policy in enumerate(segment.policies, start):
                    if policy != policies[place]:
                        self.strategies[option, place] = UNCHUNKED[policy]
            self.extra_input[option, start] = segment.extra_input
            self.runs_twice[option, start + segment.run_twice_from : stop] = True
            if together := segment.rebuilt_together:
                held = np.minimum(stored_before[start:stop], stored_before[start + together])
                self.graphs[option, start:stop] = held - stored_before[start]
                self.reruns_first[option, start:stop] |= start + together == len(policies)
            if segment.holds_rebuilt_input:
                self.graphs[option, start + 1 : stop] += self.inputs[start]
            if segment.rebuilds_inputs:
                dropped = self.dropped[option, start + 1 : stop] = self._made[start + 1 : stop]
                self.graphs[option, start + 1 : stop] = dropped.cumsum() - dropped
                self.runs_twice[option, start : stop - 1] = True
            for place in segment.prefetched:
                if start + place + 1 < len(policies):
                    self.graphs[option, start + place + 1] += self._offloaded[start + place]
            self.in_last_segment[option, start:stop] = stop == len(policies)
            start = stop
        self.needs_output[option] = own[-1].needs_output


def stage_options(
    costs: LayerCosts, start: int, end: int, strategies: np.ndarray, place: Place
) -> dict[str, np.ndarray]:
    """Return the FIELDS and message sizes of a stage, for each option in `strategies` ([option, layer])."""
    indices, layers = np.arange(start, end), costs.layers[start:end]
    stored = dict(zip(FIELDS, costs.table[indices, STORE].T, strict=True))
    more = _Surcharges(costs, indices, strategies)
    for option, policies in enumerate(_POLICIES[strategies].tolist()):
        more.add(option, policies, segments(layers, policies, *place))

    column = dict(zip(FIELDS, np.moveaxis(costs.table[indices, more.strategies], -1, 0), strict=True))
    extra = more.extra_input * more.inputs
    held, held_for_w = np.maximum(column["held"] - more.dropped, 0) + extra, column["held for W"]
    carried = costs.carried_bytes[indices].max()
    # Forward's own code makes the idle tensors. On a later stage they are only placeholders.
    has_made_them = np.cumsum([False, *(not layer.runs_module for layer in layers[:-1])]) > 0
    idle = (costs.idle_bytes[indices] - costs.idle_bytes[start]) * has_made_them
    below = (
        carried + costs.mask_bytes[indices] + held.cumsum(1) - held + extra
    )  # what the earlier layers hold while this one runs
    above = (
        held_for_w[:, ::-1].cumsum(1)[:, ::-1] - held_for_w
    )  # and the later ones, for their weights' gradients
    again = (column["F"] * more.runs_twice).sum(1)
    again_first = (column["F"] * more.runs_twice * more.in_last_segment).sum(1)
    first_reruns = (np.maximum(column["B"] - stored["B"], 0) * more.reruns_first).sum(1)
    streams_back = more.inputs[0] if place.after_inverted else 0
    return {
        "F": column["F"].sum(1),
        "B": column["B"].sum(1) + again,
        "I": column["I"].sum(1) + again,
        "W": column["W"].sum(1),
        "peak F": (below + idle + column["peak F"]).max(1),
        "peak B": (below + more.graphs + column["peak B"]).max(1),
        "peak I": (below + more.graphs + above + column["peak I"]).max(1),
        "peak W": (above + column["peak W"]).max(1),
        "held": carried + held.sum(1),
        "on host": (more.strategies == OFFLOAD) @ costs.offloaded_bytes[indices] * place.in_flight,
        "held for W": held_for_w.sum(1),
        "message forward": np.full(len(strategies), costs.output_bytes[end - 1]),
        "message back": np.full(
            len(strategies), costs.gradient_bytes[start - 1] + streams_back if start else 0
        ),
        "needs output": more.needs_output,
        "ahead": np.where(more.needs_output, 0, again_first + first_reruns),
    }


def stage_cost(options: dict[str, np.ndarray], row: int) -> StageCost:
    """Return one option's costs in the form that the simulator takes."""
    own = {key: values[row].item() for key, values in options.items()}
    held, held_for_w, forward, backward = (
        int(own[key]) for key in ("held", "held for W", "message forward", "message back")
    )
    seconds, peaks = {k: own[k] for k in SECONDS}, {k: int(own[f"peak {k}"]) for k in SECONDS}
    return StageCost(seconds, peaks, held, held_for_w, forward, backward, own["ahead"])
