"""What each layer costs in each mode, and from that what a stage costs."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from revpipe.choices import ACTIVATIONS
from revpipe.layers.policies import policy_named
from revpipe.schedule.transfers import StageCost


class Mode(NamedTuple):
    """A way to run a layer. Elsewhere it is known by its index in MODES."""

    policy: str
    chunks: int = 1  # into which the plan cuts a branch's microbatch


MODES = (*map(Mode, ACTIVATIONS), Mode("reverse", 2), Mode("reverse", 4))
STORE, CHECKPOINT, REVERSE, RESTART, REVERSE_STAGE = (
    MODES.index(Mode(name)) for name in ("store", "checkpoint", "reverse", "restart", "reverse-stage")
)
KEEPS_INPUT, REBUILDS_INPUT, RECOMPUTES = (
    np.array([getattr(policy_named(mode.policy), flag) for mode in MODES])
    for flag in ("keeps_input", "rebuilds_input", "recomputes")
)
CHUNKS = np.array([mode.chunks for mode in MODES])

SECONDS = ("F", "B", "I", "W")
# Peaks count the layer's input or incoming gradient and what the layer itself keeps.
FIELDS = (*SECONDS, "peak F", "peak B", "peak I", "peak W", "held", "pinned")
HELD, PEAK = FIELDS.index("held"), FIELDS.index("peak B")


@dataclass(frozen=True)
class LayerCosts:
    """For one size of microbatch. A mode that RECOMPUTES has the figures of `reverse` here."""

    table: np.ndarray  # [layer, mode, field]
    usable: np.ndarray  # [layer, mode]: whether the planner may choose it
    invertible: np.ndarray
    begins_streams: np.ndarray
    output_bytes: np.ndarray
    gradient_bytes: np.ndarray  # of the gradient of the output
    shared_bytes: np.ndarray  # held all through a step: shared parameters' gradients, and outputs that wait

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def kinds(self) -> list[int]:
        """A number for each layer, the same for those that cost the same."""
        sizes = (self.invertible, self.begins_streams, self.output_bytes, self.gradient_bytes)
        described = np.column_stack([self.table.reshape(len(self), -1), self.usable, *sizes])
        seen: dict[bytes, int] = {}
        return [seen.setdefault(row.tobytes(), len(seen)) for row in described]


def _sums_within(values: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    """For each place in a stretch of True, the sum of the values before it in that stretch."""
    sums = (values * stretches).cumsum(1)
    return (sums - values - np.maximum.accumulate(sums * ~stretches, 1)) * stretches


def stage_options(
    costs: LayerCosts, start: int, end: int, modes: np.ndarray, after_reversed: bool, immediate: bool
) -> dict[str, np.ndarray]:
    """The FIELDS and message sizes of a stage, for each row of `modes` ([option, layer]).

    It follows `runtime/roles.py`, for rows in which a mode that RECOMPUTES is that of all branches or none.
    """
    layers = np.arange(start, end)
    invertible, stored = (
        costs.invertible[layers],
        dict(zip(FIELDS, costs.table[layers, STORE].T, strict=True)),
    )
    if immediate:
        together = (modes == REVERSE_STAGE) | (REBUILDS_INPUT[modes] & ~invertible)
        rerun_first = np.logical_and.accumulate(together[:, ::-1], 1)[:, ::-1] | (layers == end - 1)
        modes = np.where(rerun_first, STORE, modes)
    column = dict(zip(FIELDS, np.moveaxis(costs.table[layers, modes], -1, 0), strict=True))
    begun = costs.begins_streams[layers].cumsum() > 0
    staged = invertible & (modes == REVERSE_STAGE)
    restarted = (modes == RESTART) & begun & np.logical_and.accumulate(invertible[::-1])[::-1]
    recomputed = (REBUILDS_INPUT[modes] & ~invertible) | staged
    reversed_ = invertible & REBUILDS_INPUT[modes] & ~(staged & begun) & ~restarted
    follows = np.column_stack([np.full(len(modes), after_reversed), reversed_[:, :-1]])
    # The layer after a reversed branch returns both streams to it, and so keeps what it would not anyway.
    # An ordinary layer that is rerun has them, and a branch that keeps its input has one of the two.
    share = follows * np.where(KEEPS_INPUT[modes], 0.5 * invertible, ~REBUILDS_INPUT[modes])
    # A stretch that begins with a branch keeps its input for it.
    after_recomputed = np.column_stack([np.zeros(len(modes), bool), recomputed[:, :-1]])
    share += (staged | restarted) * costs.begins_streams[layers] * ~after_recomputed
    extra = share * costs.output_bytes[layers - 1]
    held, pinned = column["held"] + extra, column["pinned"]
    below = held.cumsum(1) - held + extra
    above = pinned[:, ::-1].cumsum(1)[:, ::-1] - pinned
    graphs = _sums_within(stored["held"] * recomputed, recomputed | restarted)
    again = (column["F"] * (restarted | (staged & ~begun))).sum(1)
    rerun = np.maximum(column["B"] - stored["B"], 0)
    whole = np.logical_and.accumulate(recomputed[:, ::-1], 1)[:, ::-1] | (layers == end - 1)
    streams_back = costs.output_bytes[start - 1] if after_reversed else 0
    return {
        **{kind: column[kind].sum(1) + again * (kind in "BI") for kind in SECONDS},
        "peak F": (below + column["peak F"]).max(1),
        "peak B": (below + graphs + column["peak B"]).max(1),
        "peak I": (below + graphs + above + column["peak I"]).max(1),
        "peak W": (above + column["peak W"]).max(1),
        "held": held.sum(1),
        "pinned": pinned.sum(1),
        "forward": np.full(len(modes), costs.output_bytes[end - 1]),
        "backward": np.full(len(modes), costs.gradient_bytes[start - 1] + streams_back if start else 0),
        "needs output": reversed_[:, -1],
        "ahead": (again + (rerun * whole).sum(1)) * ~reversed_[:, -1],
    }


def stage_cost(options: dict[str, np.ndarray], row: int) -> StageCost:
    """For the simulator."""
    own = {key: values[row].item() for key, values in options.items()}
    held, pinned, forward, backward = (int(own[key]) for key in ("held", "pinned", "forward", "backward"))
    seconds, peaks = {k: own[k] for k in SECONDS}, {k: int(own[f"peak {k}"]) for k in SECONDS}
    return StageCost(seconds, peaks, held, pinned, forward, backward, own["ahead"])
