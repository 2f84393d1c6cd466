"""What each layer costs in each mode, and from that what a stage costs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from revpipe.choices import ACTIVATIONS
from revpipe.layers.policies import policy_named
from revpipe.schedule.simulator import StageCost

# A mode is a policy's index in ACTIVATIONS.
STORE, CHECKPOINT, REVERSE = map(ACTIVATIONS.index, ("store", "checkpoint", "reverse"))
KEEPS_INPUT = np.array([policy_named(name).keeps_input for name in ACTIVATIONS])
REBUILDS_INPUT = np.array([policy_named(name).rebuilds_input for name in ACTIVATIONS])

SECONDS = ("F", "B", "I", "W")
# Peaks count the layer's input or incoming gradient and what the layer itself keeps.
FIELDS = (*SECONDS, "peak F", "peak B", "peak I", "peak W", "held", "pinned")


@dataclass(frozen=True)
class LayerCosts:
    table: np.ndarray  # [layer, mode, field]
    invertible: np.ndarray
    output_bytes: np.ndarray
    gradient_bytes: np.ndarray  # of the gradient of the output
    shared_bytes: np.ndarray  # of the gradients that a layer collects for shared parameters

    def __len__(self) -> int:
        return len(self.table)


def stage_options(
    costs: LayerCosts, start: int, end: int, modes: np.ndarray, after_reversed: bool, immediate: bool
) -> dict[str, np.ndarray]:
    """The FIELDS and message sizes of a stage, for each row of `modes` ([option, layer])."""
    layers = np.arange(start, end)
    modes = modes.copy()
    if immediate:
        modes[:, -1] = STORE
    column = dict(zip(FIELDS, np.moveaxis(costs.table[layers, modes], -1, 0), strict=True))
    reversed_ = costs.invertible[layers] & REBUILDS_INPUT[modes]
    follows = np.column_stack([np.full(len(modes), after_reversed), reversed_[:, :-1]])
    # The layer after a reversed branch returns both streams to it, and so keeps what it would not anyway.
    # An ordinary layer that is rerun has them, and a branch that keeps its input has one of the two.
    share = np.where(KEEPS_INPUT[modes], 0.5 * costs.invertible[layers], ~REBUILDS_INPUT[modes])
    extra = follows * share * costs.output_bytes[layers - 1]
    held, pinned = column["held"] + extra, column["pinned"]
    below = held.cumsum(1) - held
    above = pinned[:, ::-1].cumsum(1)[:, ::-1] - pinned
    streams_back = costs.output_bytes[start - 1] if after_reversed else 0
    return {
        **{kind: column[kind].sum(1) for kind in SECONDS},
        "peak F": (below + extra + column["peak F"]).max(1),
        "peak B": (below + extra + column["peak B"]).max(1),
        "peak I": (below + extra + above + column["peak I"]).max(1),
        "peak W": (above + column["peak W"]).max(1),
        "held": held.sum(1),
        "pinned": pinned.sum(1),
        "forward": np.full(len(modes), costs.output_bytes[end - 1]),
        "backward": np.full(len(modes), costs.gradient_bytes[start - 1] + streams_back if start else 0),
    }


def stage_costs(
    costs: LayerCosts, bounds: Sequence[int], modes: Sequence[int], immediate: bool
) -> list[StageCost]:
    """For the simulator."""
    found = []
    for start, end in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
        after_reversed = bool(start and costs.invertible[start - 1] and REBUILDS_INPUT[modes[start - 1]])
        row = np.array([modes[start:end]])
        options = stage_options(costs, start, end, row, after_reversed, immediate and end == len(costs))
        own = {key: values[0].item() for key, values in options.items()}
        sizes = (int(own[key]) for key in ("held", "pinned", "forward", "backward"))
        found.append(
            StageCost({k: own[k] for k in SECONDS}, {k: int(own[f"peak {k}"]) for k in SECONDS}, *sizes)
        )
    return found
