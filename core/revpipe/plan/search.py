"""Searches schedules and cuts for the shortest simulated step within the budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from tqdm import tqdm

from revpipe.choices import ACTIVATIONS
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.plan.costs import STORE, LayerCosts, stage_costs
from revpipe.plan.modes import Candidate, Chooser, Options
from revpipe.plan.partition import balanced
from revpipe.plan.plan import Plan, uniform
from revpipe.plan.request import Request
from revpipe.schedule.generators import SCHEDULES, generate, placement
from revpipe.schedule.simulator import Link, peak_memory, timeline
from revpipe.schedule.table import resolve

_MARGIN = 1.02  # on predicted memory, for headers, losses and the allocator's rounding
_CHUNKS = (2, 3, 4, 6, 8)
_MOST_SIMULATED = 2**18  # stages × microbatches. Beyond that, only 1F1B is tried.
_REFINEMENTS = 60  # single moves of a bound that are tried for each finalist


@dataclass(frozen=True)
class _Trial:
    candidate: Candidate
    bounds: tuple[int, ...]
    modes: list[int]
    seconds: float
    stage_seconds: list[float]
    peaks: tuple[int, ...]
    fits: bool

    @property
    def merit(self) -> tuple[bool, float]:
        return not self.fits, self.seconds if self.fits else max(self.peaks)


@dataclass(frozen=True)
class Search:
    layers: Sequence[Layer]
    request: Request
    ranks: int
    costs: LayerCosts
    link: Link
    settled: Plan | None = None  # the layers are in place already, so only plans with this cut will do

    @cached_property
    def _options(self) -> Options:
        return Options(self.costs)

    @cached_property
    def _bar(self) -> "tqdm[Any]":
        return tqdm(desc="planning", unit=" plans", delay=3, leave=False)

    def best(self) -> Plan:
        with self._bar:
            return self._best()

    def _best(self) -> Plan:
        plain = [self._try(candidate, self._first_cut(candidate)) for candidate in self._candidates()]
        trials = plain
        if self.settled is None and self.request.partition in (None, "time"):
            trials = sorted(map(self._rebalanced, plain), key=lambda trial: trial.merit)
            trials[:2] = map(self._refined, trials[:2])
        best = min(trials, key=lambda trial: trial.merit)
        if not best.fits:
            # From cuts that do not depend on timing, so that asking again with this figure succeeds.
            least = min(max(trial.peaks) for trial in plain)
            raise ConfigError(
                f"memory_budget of {self.request.memory_budget} bytes cannot be met; "
                f"the smallest that can is {least} bytes ({least / 2**20:.1f} MiB)"
            )
        name = best.candidate.schedule.name
        modes = tuple(ACTIVATIONS[mode] for mode in best.modes)
        return Plan(name, best.candidate.chunks, best.bounds, modes, best.seconds, best.peaks)

    def _first_cut(self, candidate: Candidate) -> tuple[int, ...]:
        if self.settled:
            return self.settled.bounds
        return self.request.fixed_bounds(self.layers, candidate.schedule.stages)

    def _candidates(self) -> Iterator[Candidate]:
        request, ranks = self.request, self.ranks
        if request.schedule != "auto":
            chunks = request.chunks_per_rank
            yield Candidate(resolve(request.schedule, ranks, request.microbatches, chunks), chunks)
            return
        first = self.settled or request.first_plan(self.layers, ranks)
        fixed = (
            self.settled is not None or isinstance(request.partition, tuple) or request.chunks_per_rank > 1
        )
        for name in sorted(SCHEDULES, key=lambda name: name != "1f1b"):  # ties go to the simplest
            looped = {*_CHUNKS, first.chunks_per_rank} - {1}
            for chunks in sorted(looped) if name in ("interleaved", "looped-bfs") else [1]:
                places = placement(name, ranks, chunks)
                if fixed and places != placement(first.schedule, ranks, first.chunks_per_rank):
                    continue
                if (
                    not fixed
                    and len(places) * max(request.microbatches, 2 * ranks) > _MOST_SIMULATED
                    and name != "1f1b"
                ):
                    continue
                if fixed or len(places) == ranks or (ranks > 1 and 2 * len(places) <= len(self.layers)):
                    yield Candidate(generate(name, ranks, request.microbatches, chunks), chunks)

    def _try(self, candidate: Candidate, bounds: tuple[int, ...]) -> _Trial:
        schedule, budget = candidate.schedule, self.request.memory_budget or math.inf
        if self.request.activations == "auto":
            chooser = Chooser(self._options, candidate, bounds)
            if max(chooser.peaks()) > budget / _MARGIN:
                chooser.shrink()
            if max(chooser.peaks()) <= budget / _MARGIN:
                chooser.spend(budget / _MARGIN)
            modes, peaks = chooser.modes(), chooser.peaks()
            stages = stage_costs(self.costs, bounds, modes, schedule.immediate)
        else:
            modes = list(map(ACTIVATIONS.index, uniform(self.layers, self.request.activations)))
            stages = stage_costs(self.costs, bounds, modes, schedule.immediate)
            peaks = list(map(float, peak_memory(schedule, stages)))
            for rank, (start, end) in zip(schedule.placement, pairwise(bounds), strict=True):
                peaks[rank] += self.costs.shared_bytes[start:end].sum()
        padded = tuple(math.ceil(peak * _MARGIN) for peak in peaks)
        work = [
            sum(stage.seconds[kind] for kind in ("FIW" if candidate.schedule.splits_backward else "FB"))
            for stage in stages
        ]
        self._bar.update()
        seconds = timeline(schedule, stages, self.link).step_time
        return _Trial(candidate, bounds, modes, seconds, work, padded, max(padded) <= budget)

    def _rebalanced(self, trial: _Trial) -> _Trial:
        """Even out the stages' times, each layer at the pace that its stage's modes allow."""
        stored, best = self.costs.table[:, STORE, :2].sum(1), trial
        for _ in range(3):
            stages = zip(trial.stage_seconds, pairwise(trial.bounds), strict=True)
            paced = np.concatenate([stored[a:b] * work / stored[a:b].sum() for work, (a, b) in stages])
            if (
                not self._trainable(bounds := balanced(paced.tolist(), len(trial.stage_seconds)))
                or bounds == trial.bounds
            ):
                break
            trial = self._try(trial.candidate, bounds)
            best = min(best, trial, key=lambda trial: trial.merit)
        return best

    def _refined(self, best: _Trial) -> _Trial:
        tried, improved = {best.bounds}, True
        while improved:
            improved = False
            for index, move in ((i, move) for i in range(1, len(best.bounds) - 1) for move in (-1, 1, -2, 2)):
                bounds = (*best.bounds[:index], best.bounds[index] + move, *best.bounds[index + 1 :])
                if bounds in tried or len(tried) > _REFINEMENTS or not self._trainable(bounds):
                    continue
                tried.add(bounds)
                if (trial := self._try(best.candidate, bounds)).merit < best.merit:
                    best, improved = trial, True
        return best

    def _trainable(self, bounds: tuple[int, ...]) -> bool:
        """Every stage has a parameter, since an optimizer needs one."""
        return all(
            0 <= start < end
            and any(True for layer in self.layers[start:end] for _ in layer.module.parameters())
            for start, end in pairwise(bounds)
        )
