"""Searches numbers of microbatches, schedules and cuts for the shortest simulated step within a budget.

Each candidate's stages begin with the policies that need least memory, and `chooser.py` spends the rest of
the budget. The best tapered proposals are then tried with other lags and tapers. The best cuts are improved,
by evening out their stages and then moving one bound at a time. The winner's transfers are placed by its
measured pace, if that is faster and still fits.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from revpipe.plan.chooser import Chooser, ScheduleCandidate, StageTables
from revpipe.plan.costs import STORE, STRATEGIES, UNCHUNKED, LayerCosts
from revpipe.plan.footprint import Budget, Footprint, Lasting
from revpipe.plan.links import Links
from revpipe.plan.pacing import estimated_pace
from revpipe.plan.partition import EstimatedWork, balanced, tapered, trained_layers, with_work_for_all
from revpipe.plan.plan import Plan
from revpipe.plan.request import Request
from revpipe.plan.tiling import tiled_paths
from revpipe.policies.registry import uniform
from revpipe.schedule.actions import Schedule
from revpipe.schedule.generators import SCHEDULES, BuiltIn, forwards_first, generate, placement, record_of
from revpipe.schedule.pace import Pace
from revpipe.schedule.table import resolve
from revpipe.schedule.transfers import Link, Simulation, StageCost

_MARGIN = 1.02  # on predicted memory, for the allocator's rounding
_BOOKKEEPING = 8192  # bytes for a step's losses and checks, and the random state that it puts back
# Real passes vary in length, and each further stage on a rank loses about this share of a step to that.
_DOUBT = 0.01
_CHUNKS, _ZIGZAG_CHUNKS = (2, 3, 4, 6, 8), (2, 3)
_TAPERS, _LAGS = (1, 2, 3, 5), (1, 2, 3)
_TUNED = 2  # how many of the best tapered proposals are tried with those
_MOST_SIMULATED = 2**18  # stages × microbatches. Beyond that, only 1F1B is tried.
_REBALANCED, _REFINED = 12, 2  # how many of the best proposals get a better cut, roughly and then finely
_REFINEMENTS = 30  # single moves of a bound that are tried for each of the latter


@dataclass(frozen=True)
class Proposal:
    search: "Search"
    candidate: ScheduleCandidate
    bounds: tuple[int, ...]
    strategies: list[int]
    stages: list[StageCost]
    peaks: tuple[int, ...]  # of each rank's activations
    lasting: list[Lasting]
    budget: Budget

    @cached_property
    def totals(self) -> tuple[int, ...]:
        return tuple(map(Lasting.total, self.lasting, self.peaks))

    @property
    def excess(self) -> float:
        """The most bytes by which a rank is over either budget."""
        return max(max(self.peaks) - self.budget.activations, max(self.totals) - self.budget.total)

    @property
    def fits(self) -> bool:
        return self.excess <= 0

    @cached_property
    def seconds(self) -> float:
        return self.seconds_over(self.search.links.along(self.candidate.schedule.placement))

    def seconds_over(self, links: Sequence[Link]) -> float:
        return max(Simulation(self.candidate.schedule, self.candidate.programs, self.stages, links).ends)

    @property
    def work(self) -> list[float]:
        """Each stage's seconds for a microbatch."""
        kinds = "FIW" if self.candidate.schedule.splits_backward else "FB"
        return [sum(stage.seconds[kind] for kind in kinds) for stage in self.stages]

    def merit(self) -> tuple[bool, float]:
        doubt = 1 + _DOUBT * (len(self.stages) / self.search.ranks - 1)
        return not self.fits, self.seconds * doubt if self.fits else self.excess

    def plan(self) -> Plan:
        schedule = self.candidate.schedule
        policies, chunks = zip(*(STRATEGIES[strategy] for strategy in self.strategies), strict=True)
        return Plan(
            schedule.name,
            self.candidate.chunks_per_rank,
            self.bounds,
            policies,
            predicted_seconds=self.seconds,
            predicted_bytes=self.peaks,
            num_microbatches=None if self.search.request.microbatches else schedule.microbatches,
            branch_chunks=chunks if max(chunks) > 1 else None,
            tiled=tiled_paths(self.search.costs.layers),
            predicted_total_bytes=self.totals,
            lag=schedule.lag or None,
            pace=self.candidate.pace,
        )


@dataclass(frozen=True)
class Search:
    """It searches the plans that have one number of microbatches."""

    request: Request
    ranks: int
    microbatches: int
    costs: LayerCosts
    footprint: Footprint
    links: Links
    settled: Plan | None  # the layers are in place already, so only plans with this cut will do
    progress: Callable[[], object]
    nccl: bool = False  # whether the plan's messages will travel on NCCL
    waiting_bytes: int | None = None  # if the loss waits for all outputs, what that adds on the last rank
    host_bytes: float = math.inf  # that a rank may offload to

    @cached_property
    def _options(self) -> StageTables:
        if self.request.activations == "auto":
            return StageTables(self.costs, None, self.host_bytes * self.ranks / len(self.costs))
        policies = uniform(self.costs.layers, self.request.activations)
        return StageTables(self.costs, np.array([UNCHUNKED[policy] for policy in policies]))

    @cached_property
    def stored_seconds(self) -> np.ndarray:
        """Each layer's seconds for a stored microbatch."""
        return self.costs.table[:, STORE, :2].sum(1)

    @property
    def least_seconds(self) -> float:
        """The seconds of a step in which no rank reruns or waits."""
        return self.microbatches * self.stored_seconds.sum() / self.ranks

    @property
    def moves_the_cut(self) -> bool:
        return self.settled is None and self.request.partition in (None, "time")

    @cached_property
    def _work(self) -> EstimatedWork:
        return EstimatedWork(self.costs.layers)

    @cached_property
    def _starts(self) -> list[tuple[ScheduleCandidate, tuple[int, ...]]]:
        """Each schedule, with a cut that does not depend on timing."""
        return [
            self._start(schedule, chunks, record_of(schedule.name).taper)
            for schedule, chunks in self._schedules()
        ]

    def _start(
        self, schedule: Schedule, chunks: int, taper: float | None
    ) -> tuple[ScheduleCandidate, tuple[int, ...]]:
        layers, request = self.costs.layers, self.request
        bounds = (
            self.settled.bounds
            if self.settled
            else request.fixed_bounds(self._work, schedule.placement, taper)
        )
        pace = estimated_pace(self._work, schedule.name, bounds, request.first_policies(layers))
        if self.waits:
            schedule = forwards_first(schedule)
        return ScheduleCandidate(schedule, chunks, pace, taper, self.nccl), bounds

    @property
    def waits(self) -> bool:
        return self.waiting_bytes is not None

    def first_proposals(self, budget: Budget) -> list[Proposal]:
        return [self._relieved(self._try(candidate, bounds, budget)) for candidate, bounds in self._starts]

    def _relieved(self, proposal: Proposal) -> Proposal:
        """If a rank's total is too large, even out the stages' totals. That does not depend on timing."""
        states, best = self.footprint.by_layer(), proposal
        for _ in range(3):
            if max(best.totals) <= best.budget.total or not self.moves_the_cut:
                break
            owners = np.repeat(proposal.candidate.schedule.placement, np.diff(proposal.bounds))
            shares = (np.array(proposal.peaks) / np.bincount(owners))[owners]
            bounds = _cut(states + shares, proposal.candidate)
            if (bounds := with_work_for_all(self.costs.layers, bounds)) == proposal.bounds:
                break
            proposal = self._try(proposal.candidate, bounds, proposal.budget)
            best = min(best, proposal, key=lambda own: own.excess)
        return best

    def _schedules(self) -> Iterator[tuple[Schedule, int]]:
        """Yield each with its chunks for a rank."""
        request, ranks = self.request, self.ranks
        if request.schedule != "auto":
            chunks = request.chunks_per_rank
            yield resolve(request.schedule, ranks, self.microbatches, chunks), chunks
            return
        first = self.settled or request.first_plan(self.costs.layers, ranks)
        fixed = (
            self.settled is not None or isinstance(request.partition, tuple) or request.chunks_per_rank > 1
        )
        simplest = ("gpipe", "looped-bfs") if self.waits else ("1f1b",)  # ties go to these
        for name in sorted(SCHEDULES, key=lambda name: name not in simplest):
            for chunks in _chunks_to_try(SCHEDULES[name], first.chunks_per_rank):
                places = placement(name, ranks, chunks)
                if fixed and places != placement(first.schedule, ranks, first.chunks_per_rank):
                    continue
                is_large = len(places) * max(self.microbatches, 2 * ranks) > _MOST_SIMULATED
                if is_large and not fixed and name != "1f1b":
                    continue
                if fixed or len(places) == ranks or (ranks > 1 and 2 * len(places) <= len(self.costs.layers)):
                    yield generate(name, ranks, self.microbatches, chunks), chunks

    def _try(
        self,
        candidate: ScheduleCandidate,
        bounds: tuple[int, ...],
        budget: Budget,
        options: StageTables | None = None,
    ) -> Proposal:
        self.progress()
        places = candidate.schedule.placement
        chooser = Chooser(options or self._options, candidate, bounds, self.links.along(places))
        lasting = self.footprint.by_rank(places, bounds)
        fixed = [own.tied for own in lasting]  # it is held all through a step
        fixed[places[-1]] += self.waiting_bytes or 0
        rooms = [
            (min(budget.activations, budget.total - own.state - own.bucket) - _BOOKKEEPING) / _MARGIN - held
            for own, held in zip(lasting, fixed, strict=True)
        ]
        if chooser.excess(rooms) > 0:
            chooser.shrink(rooms)
        if chooser.excess(rooms) <= 0:
            chooser.spend(rooms)
        peaks = tuple(
            math.ceil((peak + held) * _MARGIN) + _BOOKKEEPING
            for peak, held in zip(chooser.peaks(), fixed, strict=True)
        )
        return Proposal(
            self, candidate, bounds, chooser.strategies(), chooser.stages(), peaks, lasting, budget
        )

    def repeated(self, proposal: Proposal, candidate: ScheduleCandidate | None = None) -> Proposal:
        """Return the same cut and strategies, at this search's costs."""
        options = StageTables(self.costs, np.array(proposal.strategies))
        return self._try(candidate or proposal.candidate, proposal.bounds, proposal.budget, options)

    def tuned(self, best: Proposal) -> Proposal:
        """Return a tapered proposal with the best lag, and then with the best taper for that lag."""
        name, chunks = best.candidate.schedule.name, best.candidate.chunks_per_rank

        def better(lag: int, taper: float | None) -> Proposal:
            if (lag, taper) == (best.candidate.schedule.lag, best.candidate.taper):
                return best
            schedule = generate(name, self.ranks, self.microbatches, chunks, lag)
            proposal = self._relieved(self._try(*self._start(schedule, chunks, taper), best.budget))
            return min(best, proposal, key=Proposal.merit)

        for lag in _LAGS:
            best = better(lag, best.candidate.taper)
        if self.settled is None and self.request.partition in (None, "cost", "time"):
            for taper in _TAPERS:
                best = better(best.candidate.schedule.lag, taper)
        return best

    def paced(self, proposal: Proposal) -> Proposal:
        """Return it with its transfers placed by the measured lengths of its passes, if that is better."""
        links = self.links.along(proposal.candidate.schedule.placement)
        delays = [
            link.delay(stage.forward_message) for link, stage in zip(links, proposal.stages, strict=False)
        ]
        pace = Pace.of([stage.seconds for stage in proposal.stages], max(delays, default=0.0))
        other = self.repeated(proposal, replace(proposal.candidate, pace=pace))
        return other if other.fits and other.merit() < proposal.merit() else proposal

    def rebalanced(self, proposal: Proposal) -> Proposal:
        """Even out the stages' times, each layer at the pace that its stage's strategies allow."""
        stored, best = self.stored_seconds, proposal
        for _ in range(3):
            stages = zip(proposal.work, pairwise(proposal.bounds), strict=True)
            paced = np.concatenate([stored[a:b] * work / stored[a:b].sum() for work, (a, b) in stages])
            bounds = _cut(paced, proposal.candidate)
            if not self._trainable(bounds) or bounds == proposal.bounds:
                break
            proposal = self._try(proposal.candidate, bounds, proposal.budget)
            best = min(best, proposal, key=Proposal.merit)
        return best

    def refined(self, best: Proposal) -> Proposal:
        tried, improved = {best.bounds}, True
        while improved:
            improved = False
            for index, move in ((i, move) for i in range(1, len(best.bounds) - 1) for move in (-1, 1, -2, 2)):
                bounds = (*best.bounds[:index], best.bounds[index] + move, *best.bounds[index + 1 :])
                if bounds in tried or len(tried) > _REFINEMENTS or not self._trainable(bounds):
                    continue
                tried.add(bounds)
                if (proposal := self._try(best.candidate, bounds, best.budget)).merit() < best.merit():
                    best, improved = proposal, True
        return best

    def _trainable(self, bounds: tuple[int, ...]) -> bool:
        """Every stage has something to train, since an optimizer needs that."""
        return all(
            0 <= start < end and not self._trained.isdisjoint(range(start, end))
            for start, end in pairwise(bounds)
        )

    @cached_property
    def _trained(self) -> set[int]:
        return {layer.index for layer in trained_layers(self.costs.layers, self.ranks)}


def _chunks_to_try(kind: BuiltIn, asked: int) -> list[int]:
    if not (kind.loops or kind.zigzags):
        return [1]
    return sorted({*(_CHUNKS if kind.loops else _ZIGZAG_CHUNKS), asked} - {1})


def _cut(costs: np.ndarray, candidate: ScheduleCandidate) -> tuple[int, ...]:
    if candidate.taper:
        return tapered(costs.tolist(), candidate.schedule.placement, candidate.taper)
    return balanced(costs.tolist(), candidate.schedule.stages)


def best_proposal(searches: Iterable[Search], budget: Budget, finely: bool = True) -> Proposal:
    """Return the fastest that fits. If none does, the one that needs least, from a cut that was not timed.

    Asking again with that one's memory therefore succeeds.
    """
    first: list[Proposal] = []
    for search in searches:
        if not any(proposal.fits and proposal.seconds < search.least_seconds for proposal in first):
            first += search.first_proposals(budget)
    first.sort(key=Proposal.merit)
    for place in [place for place, own in enumerate(first) if own.candidate.taper][:_TUNED]:
        first[place] = first[place].search.tuned(first[place])
    proposals = first = sorted(first, key=Proposal.merit)
    if first[0].search.moves_the_cut:
        if max(first[0].totals) > budget.total:
            first[0] = first[0].search.refined(first[0])
        proposals = sorted((own.search.rebalanced(own) for own in first[:_REBALANCED]), key=Proposal.merit)
        if finely:
            proposals = sorted((own.search.refined(own) for own in proposals[:_REFINED]), key=Proposal.merit)
    return proposals[0] if proposals[0].fits else first[0]
