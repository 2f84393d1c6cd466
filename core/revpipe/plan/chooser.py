"""Chooses what each layer keeps, for one schedule and one cut."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from revpipe.plan.arrangements import Arrangements
from revpipe.plan.costs import SECONDS, LayerCosts, Place, stage_cost, stage_options
from revpipe.schedule.actions import Program, Schedule
from revpipe.schedule.lowering import lower
from revpipe.schedule.pace import Pace
from revpipe.schedule.simulator import levels
from revpipe.schedule.transfers import Link, StageCost

_SIZES = ("peak F", "peak B", "peak I", "peak W", "held", "held for W", "message forward", "message back")
_BITS = 24
_CACHED_STAGES, _CELLS_AT_ONCE = 256, 2**14  # these bound the memory of a search


@dataclass(frozen=True)
class ScheduleCandidate:
    """A schedule that the search tries."""

    schedule: Schedule
    chunks_per_rank: int
    pace: Pace
    taper: float | None = None  # that its cuts should have
    nccl: bool = False  # whether its messages will travel on NCCL

    @cached_property
    def programs(self) -> tuple[Program, ...]:
        return lower(self.schedule, self.pace)

    @cached_property
    def states(self) -> list[dict[int, np.ndarray]]:
        """For each rank and stage, how many of each of _SIZES are alive at each distinct moment."""
        return [self._states(rank, program) for rank, program in enumerate(self.programs)]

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
        moments = sorted(set(levels(self.schedule, program, units, nccl=self.nccl)))
        counts = np.array(
            [[packed >> _BITS * field & (1 << _BITS) - 1 for field in fields] for packed in moments], float
        )
        return dict(zip(stages, np.split(counts, len(stages), axis=1), strict=True))


class Table(NamedTuple):
    """A stage's options, each with its costs."""

    strategies: np.ndarray  # [option, layer]
    fields: dict[str, np.ndarray]
    sizes: np.ndarray  # [size, option]


class StageTables:
    """It caches the tables of the stages that a search tries. `fixed` has each layer's strategy.

    Without that, no option needs more of the host's memory than `host_bytes` for each of the model's layers.
    """

    def __init__(self, costs: LayerCosts, fixed: np.ndarray | None, host_bytes: float = np.inf) -> None:
        self._host_bytes = host_bytes if fixed is None else np.inf
        self.costs, self._fixed, self._arrangements = costs, fixed, Arrangements(costs)
        self._tables: OrderedDict[tuple[object, ...], Table] = OrderedDict()

    def table(self, start: int, end: int, place: Place) -> Table:
        fixed = None if self._fixed is None else self._fixed[start:end]
        kinds = self.costs.kinds[max(start - 1, 0) : end]
        key = (start == 0, place, *kinds, None if fixed is None else fixed.tobytes())
        if key not in self._tables:
            rows = self._arrangements.of(start, end) if fixed is None else fixed[None]
            batches = np.array_split(rows, min(-(-rows.size // _CELLS_AT_ONCE), len(rows)))
            parts = [stage_options(self.costs, start, end, own, place) for own in batches]
            fields = {field: np.concatenate([part[field] for part in parts]) for field in parts[0]}
            fits = fields["on host"] <= self._host_bytes * (end - start)
            rows, fields = rows[fits], {field: values[fits] for field, values in fields.items()}
            self._tables[key] = Table(rows, fields, np.stack([fields[size] for size in _SIZES]))
            if len(self._tables) > _CACHED_STAGES:
                self._tables.popitem(last=False)
        self._tables.move_to_end(key)
        return self._tables[key]


class Chooser:
    """It begins with each stage's first option, which is the leanest as a rule.

    `links[s]` joins the stages s and s + 1.
    """

    def __init__(
        self, options: StageTables, candidate: ScheduleCandidate, bounds: Sequence[int], links: Sequence[Link]
    ) -> None:
        self._options, self._candidate, self._links = options, candidate, links
        self._spans = list(pairwise(bounds))
        self._choice = [0] * len(self._spans)
        self._own: dict[int, list[int]] = defaultdict(list)
        self._tables: list[Table] = []
        for stage, rank in enumerate(candidate.schedule.placement):
            self._own[rank].append(stage)
            self._tables.append(self._table(stage))

    def strategies(self) -> list[int]:
        chosen = (table.strategies[choice] for table, choice in zip(self._tables, self._choice, strict=True))
        return np.concatenate(list(chosen)).tolist()

    def stages(self) -> list[StageCost]:
        return list(map(stage_cost, (table.fields for table in self._tables), self._choice))

    def _needs_output(self, stage: int) -> bool:
        return stage >= 0 and bool(self._tables[stage].fields["needs output"][self._choice[stage]])

    def _table(self, stage: int) -> Table:
        schedule = self._candidate.schedule
        immediate = stage == len(self._spans) - 1 and schedule.immediate
        place = Place(self._needs_output(stage - 1), immediate, schedule.in_flight[stage])
        return self._options.table(*self._spans[stage], place)

    def _choose(self, stage: int, option: int) -> None:
        before, self._choice[stage] = self._needs_output(stage), option
        if before != self._needs_output(stage):
            self._tables[stage + 1] = self._table(stage + 1)

    def _seconds(self, stage: int) -> np.ndarray:
        """Return each option's seconds, with the time that its output takes to come back."""
        fields, schedule = self._tables[stage].fields, self._candidate.schedule
        seconds = fields["F"] + (fields["I"] + fields["W"] if schedule.splits_backward else fields["B"])
        if stage == len(self._links):
            return seconds
        return seconds + fields["needs output"] * fields["message forward"] / self._links[stage].bandwidth

    def _levels(self, rank: int) -> np.ndarray:
        states = self._candidate.states[rank]
        parts = (counts @ self._tables[s].sizes[:, self._choice[s]] for s, counts in states.items())
        return np.sum(list(parts), axis=0)  # type: ignore[no-any-return]

    def peaks(self) -> list[float]:
        return [float(self._levels(rank).max()) for rank in range(len(self._own))]

    def _peaks_if(self, rank: int, stage: int, now: np.ndarray) -> np.ndarray:
        """Return the rank's peak under each option of one of its stages."""
        sizes, counts = self._tables[stage].sizes, self._candidate.states[rank][stage]
        return (counts @ sizes + (now - counts @ sizes[:, self._choice[stage]])[:, None]).max(0)

    def excess(self, rooms: Sequence[float]) -> float:
        """Return the most by which a rank's peak exceeds its room."""
        return max(peak - room for peak, room in zip(self.peaks(), rooms, strict=True))

    def shrink(self, rooms: Sequence[float]) -> None:
        """Give each stage its option of least memory, unless that raises the fullest rank's peak.

        The first option is not always that one. In a stage of one layer, reversal needs more than storing.
        """
        for stage, rank in enumerate(self._candidate.schedule.placement):
            before, worst = self._choice[stage], self.excess(rooms)
            self._choose(stage, int(self._peaks_if(rank, stage, self._levels(rank)).argmin()))
            if self.excess(rooms) > worst:
                self._choose(stage, before)

    def spend(self, rooms: Sequence[float]) -> None:
        """Take faster options until each rank's room is used.

        A rank with one stage takes the fastest that fits. One with several takes what saves most time a byte.
        """
        while any([self._improve(rank, rooms[rank]) for rank in self._own]):  # noqa: C419  (every rank gets its turn)
            pass

    def _improve(self, rank: int, budget: float) -> bool:
        now, offers = self._levels(rank), []
        for stage in self._own[rank]:
            seconds, peaks = self._seconds(stage), self._peaks_if(rank, stage, now)
            gains = seconds[self._choice[stage]] - seconds
            # To need the output back would enlarge the next stage, which may be on another rank.
            harmless = self._tables[stage].fields["needs output"] <= self._needs_output(stage)
            if (allowed := (peaks <= budget) & (gains > 0) & harmless).any():
                competes = budget < np.inf and len(self._own[rank]) > 1
                bargains = allowed * gains / (np.maximum(peaks - now.max(), 1.0) if competes else 1.0)
                # Of those that are about as good, the largest: one layer at a time would take long.
                option = (gains * (bargains >= 0.9 * bargains.max())).argmax()
                offers.append((bargains[option], stage, int(option)))
        if offers:
            self._choose(*max(offers)[1:])
        return bool(offers)
