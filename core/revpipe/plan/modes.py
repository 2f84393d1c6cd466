"""Chooses what each layer keeps, for one schedule and one cut.

Within a stage the first layers are reversed, the next are under a policy that keeps their input, and the last
are stored. Backward then frees the stored ones before it needs room to rebuild, and few streams have to be
kept between them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import pairwise

import numpy as np

from revpipe.plan.costs import (
    CHECKPOINT,
    KEEPS_INPUT,
    REBUILDS_INPUT,
    REVERSE,
    SECONDS,
    STORE,
    LayerCosts,
    stage_options,
)
from revpipe.schedule.actions import Program, Schedule
from revpipe.schedule.lowering import lower
from revpipe.schedule.simulator import StageCost, levels

_SIZES = ("peak F", "peak B", "peak I", "peak W", "held", "pinned", "forward", "backward")
_GRID = 40  # the most places in a stage at which the mode may change
_BITS = 24
_CACHED_STAGES, _CELLS_AT_ONCE = 128, 2**14  # these bound the memory of a search


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    chunks: int

    @cached_property
    def states(self) -> list[dict[int, np.ndarray]]:
        """For each rank and stage, how many of each of _SIZES are alive at each distinct moment."""
        return [self._states(rank, program) for rank, program in enumerate(lower(self.schedule))]

    def _states(self, rank: int, program: Program) -> dict[int, np.ndarray]:
        # Memory is linear in the sizes, so one replay with a bit field for each size yields the counts.
        own = [stage for stage, home in enumerate(self.schedule.placement) if home == rank]
        stages = sorted(
            {near for stage in own for near in range(stage - 1, stage + 2)} & {*range(self.schedule.stages)}
        )
        units = {}
        for place, stage in enumerate(stages):
            unit = [1 << _BITS * (place * len(_SIZES) + field) for field in range(len(_SIZES))]
            units[stage] = StageCost({}, dict(zip(SECONDS, unit, strict=False)), *unit[len(SECONDS) :])
        fields = range(len(stages) * len(_SIZES))
        moments = sorted(set(levels(self.schedule, program, units)))
        counts = np.array(
            [[packed >> _BITS * field & (1 << _BITS) - 1 for field in fields] for packed in moments], float
        )
        return dict(zip(stages, np.split(counts, len(stages), axis=1), strict=True))


def _arrangements(costs: LayerCosts, start: int, end: int) -> np.ndarray:
    """Rows of modes for the stage, the most frugal first."""
    places = np.unique(np.linspace(0, end - start, min(end - start, _GRID) + 1).round())[::-1]
    stored_from, kept_from = np.array([(s, k) for s in places for k in places if k <= s]).T[:, :, None]
    position = np.arange(end - start)
    frugal = np.where(costs.invertible[start:end], REVERSE, CHECKPOINT)
    middles = (np.where(position >= kept_from, mode, frugal) for mode in np.flatnonzero(KEEPS_INPUT))
    rows = np.concatenate([np.where(position >= stored_from, STORE, middle) for middle in middles])
    if start == 0 and end > 1:  # an embedding is often cheap to store, whatever follows it
        rows = np.concatenate([rows, np.column_stack([np.full(len(rows), STORE), rows[:, 1:]])])
    return rows.astype(np.int8)


class Options:
    """The options of the stages that a search tries. Most of them recur in many cuts."""

    def __init__(self, costs: LayerCosts) -> None:
        self.costs = costs
        self.rows = lru_cache(_CACHED_STAGES)(partial(_arrangements, costs))
        self.table = lru_cache(8 * _CACHED_STAGES)(self._table)

    def _table(self, start: int, end: int, after_reversed: bool, immediate: bool) -> dict[str, np.ndarray]:
        rows = self.rows(start, end)
        batches = np.array_split(rows, min(-(-rows.size // _CELLS_AT_ONCE), len(rows)))
        parts = [stage_options(self.costs, start, end, own, after_reversed, immediate) for own in batches]
        return {field: np.concatenate([part[field] for part in parts]) for field in parts[0]}


class Chooser:
    def __init__(self, options: Options, candidate: Candidate, bounds: Sequence[int]) -> None:
        self._options, self._costs, self._candidate, self._bounds = options, options.costs, candidate, bounds
        self._rows = [options.rows(start, end) for start, end in pairwise(bounds)]
        self._reversed_at_end = [
            REBUILDS_INPUT[rows[:, -1]] & self._costs.invertible[end - 1]
            for rows, end in zip(self._rows, bounds[1:], strict=True)
        ]
        self._choice = [0] * len(self._rows)
        self._tables: dict[tuple[int, bool], tuple[np.ndarray, np.ndarray]] = {}
        self._own: dict[int, list[int]] = defaultdict(list)
        for stage, rank in enumerate(candidate.schedule.placement):
            self._own[rank].append(stage)

    def modes(self) -> list[int]:
        return [
            int(mode) for rows, choice in zip(self._rows, self._choice, strict=True) for mode in rows[choice]
        ]

    def _table(self, stage: int) -> tuple[np.ndarray, np.ndarray]:
        """Each option's seconds and _SIZES."""
        key = (stage, bool(stage and self._reversed_at_end[stage - 1][self._choice[stage - 1]]))
        if key not in self._tables:
            immediate = stage == len(self._rows) - 1 and self._candidate.schedule.immediate
            start, end = self._bounds[stage : stage + 2]
            options = self._options.table(start, end, key[1], immediate)
            time = sum(
                options[kind] for kind in ("FIW" if self._candidate.schedule.splits_backward else "FB")
            )
            self._tables[key] = np.asarray(time), np.stack([options[size] for size in _SIZES])
        return self._tables[key]

    def _levels(self, rank: int) -> np.ndarray:
        states = self._candidate.states[rank]
        shared = sum(
            self._costs.shared_bytes[self._bounds[s] : self._bounds[s + 1]].sum() for s in self._own[rank]
        )
        parts = [counts @ self._table(stage)[1][:, self._choice[stage]] for stage, counts in states.items()]
        return shared + np.sum(parts, axis=0)

    def peaks(self) -> list[float]:
        return [float(self._levels(rank).max()) for rank in range(len(self._own))]

    def _peaks_if(self, rank: int, stage: int, now: np.ndarray) -> np.ndarray:
        """The rank's peak under each option of one of its stages."""
        sizes = self._table(stage)[1]
        change = self._candidate.states[rank][stage] @ (sizes - sizes[:, [self._choice[stage]]])
        return (now[:, None] + change).max(0)

    def shrink(self) -> None:
        """Where reversal does not need least (a stage of one layer, say), take what does."""
        for stage, rank in enumerate(self._candidate.schedule.placement):
            before, worst = self._choice[stage], max(self.peaks())
            self._choice[stage] = int(self._peaks_if(rank, stage, self._levels(rank)).argmin())
            if max(self.peaks()) > worst:
                self._choice[stage] = before

    def spend(self, budget: float) -> None:
        """Buy time with memory, the best bargain first, until nothing more fits."""
        while any([self._improve(rank, budget) for rank in self._own]):  # noqa: C419  (every rank gets its turn)
            pass

    def _improve(self, rank: int, budget: float) -> bool:
        now, offers = self._levels(rank), []
        for stage in self._own[rank]:
            time, choice = self._table(stage)[0], self._choice[stage]
            peaks, gains = self._peaks_if(rank, stage, now), time[choice] - time
            # Ending in a reversed branch would enlarge the next stage, which may be on another rank.
            allowed = (
                (peaks <= budget)
                & (gains > 0)
                & (self._reversed_at_end[stage] <= self._reversed_at_end[stage][choice])
            )
            if allowed.any():
                price = np.maximum(peaks - now.max(), 1.0) if budget < np.inf else 1.0
                bargains = np.where(allowed, gains / price, -1.0)
                offers.append((bargains.max(), stage, int(bargains.argmax())))
        if offers:
            _, stage, self._choice[stage] = max(offers)
        return bool(offers)
