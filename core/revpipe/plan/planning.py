"""From a sample batch to one plan that all ranks share: measure, search, check, and explain."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from revpipe.distributed.mesh import Mesh
from revpipe.errors import ConfigError
from revpipe.layers.coupling import set_chunks
from revpipe.layers.layer import Layer
from revpipe.plan import rehearsal
from revpipe.plan.explanation import explain
from revpipe.plan.links import Links, measure_links
from revpipe.plan.measuring import Measuring, probe_for
from revpipe.plan.plan import Plan
from revpipe.plan.request import Request
from revpipe.plan.sample import Given, Sample
from revpipe.plan.search import Search, Trial, best_trial
from revpipe.plan.sizes import numbers_to_try
from revpipe.runtime.batch import even_sizes
from revpipe.runtime.loss.criteria import Weighting
from revpipe.runtime.loss.objective import Objective
from revpipe.schedule.table import resolve
from revpipe.schedule.transfers import Link

T = TypeVar("T")
_SECONDS = 26.0  # what measuring and searching leave of these goes to the rehearsal
_LONGEST_REHEARSED = 6.0  # seconds of a step
_WAITS = (
    ", since the loss needs the whole batch's outputs at once; pass a smaller batch, or loss_weight if a "
    "weighted mean of the microbatches' losses is meant"
)


@dataclass(frozen=True)
class Planner:
    """For the mesh's own pipeline, unless `ranks` and `link` describe another."""

    mesh: Mesh
    layers: Sequence[Layer]
    request: Request
    objective: Objective
    compile: bool
    ranks: int | None = None
    link: Link | None = None
    chunked: bool = True  # whether it may run branches in chunks, if it chooses the microbatches
    rehearses: bool = True  # whether it times real steps for its prediction
    waiting: Weighting | None = None  # that of a step whose loss waited for all outputs

    def plan(self, given: Given, settled: Plan | None = None) -> Plan:
        """With `settled`, the layers are in place already, and the plan keeps that one's cut."""
        if self.compile and self.request.microbatches is None:
            # To compile for every size would take minutes, and use up torch's limit on recompiling.
            eager = replace(self, compile=False, chunked=False, rehearses=False).plan(given, settled)
            return self.plan_for(eager.microbatches(None), None, given, settled)
        with tqdm(
            bar_format="planning, {elapsed}: {desc}", delay=3, leave=False, disable=self.mesh.rank > 0
        ) as bar:
            return _Planning(self, given, settled, bar).plan()

    def trials(self, given: Given, links: Sequence[Link], settled: Plan | None = None) -> list[Trial]:
        """On rank 0, the best for each kind of link, all from one measurement of the layers."""
        with tqdm(disable=True) as bar:
            return _Planning(self, given, settled, bar).over(links)

    def plan_for(
        self, microbatches: int, chunks: tuple[int, ...] | None, given: Given, settled: Plan | None
    ) -> Plan:
        """With the choices that bear on the result already made."""
        set_chunks(self.layers, chunks)
        plan = replace(self, request=replace(self.request, microbatches=microbatches)).plan(given, settled)
        return replace(plan, num_microbatches=microbatches, branch_chunks=chunks)


class _Planning:
    """All ranks measure. Rank 0 alone searches, and it alone has a trial."""

    def __init__(self, planner: Planner, given: Given, settled: Plan | None, bar: "tqdm[Any]") -> None:
        self._planner, self._settled, self._bar, self._tried = planner, settled, bar, 0
        self._mesh, self._request, layers = planner.mesh, planner.request, planner.layers
        self._ranks, self._budget = (
            planner.ranks or self._mesh.pp_size,
            self._request.memory_budget or math.inf,
        )
        for_others = self._ranks != self._mesh.pp_size  # which are taken to have a GPU each, if this has one
        self._nccl = self._mesh.nccl or (for_others and self._mesh.device.type == "cuda")
        # With fewer microbatches than ranks, some would always be idle.
        fewest = self._request.microbatches or self._ranks
        self._sample = Sample.of(self._mesh, given, fewest, hosted=layers[0].host is not None)
        if self._sample.ready_made and not self._request.microbatches:
            raise ConfigError(
                "num_microbatches='auto' cuts the sample itself, so give it a batch and no list"
            )
        probe = probe_for(layers, self._request, planner.compile, planner.chunked)
        self._measuring = Measuring(
            self._mesh, probe, planner.objective, planner.waiting, self._sample, self._show
        )
        self._began = time.perf_counter()
        self._searches: dict[int, Search] = {}
        self._trial: Trial | None = None

    def _show(self, text: str) -> None:
        self._bar.set_description_str(text, refresh=False)
        self._bar.update()

    def _count(self) -> None:
        self._tried += 1
        self._show(f"{self._tried} plans simulated")

    def _on_rank_0(self, work: Callable[[], T]) -> T:
        with self._mesh.control.together():
            result = work() if self._mesh.rank == 0 else None
        return self._mesh.control.gather(result)[0]  # type: ignore[return-value]

    def _measure(self) -> None:
        if self._request.microbatches:
            self._measuring.the_sample()
        else:
            self._measuring.all_sizes(self._budget)
        self._waiting_bytes = self._measuring.waiting_bytes(self._budget) if self._planner.waiting else 0

    def over(self, links: Sequence[Link]) -> list[Trial]:
        self._measure()
        trials = []
        for link in links:
            self._links, self._searches = Links([link] * self._ranks), {}
            with self._mesh.control.together():
                trials += [self._best(self._budget)] if self._mesh.rank == 0 else []
        return trials

    def plan(self) -> Plan:
        measuring, link = self._measuring, self._planner.link
        self._measure()
        message = int(np.median(measuring.sizes.timed[max(measuring.sizes.timed)].output_bytes))
        self._links = Links([link] * self._ranks) if link else measure_links(self._mesh, message)
        # Memory between two measured sizes is only an estimate, so the chosen size is measured too.
        while size := self._on_rank_0(self._choose):
            measuring.meter(size)
        plan = self._on_rank_0(self._explained)
        return replace(plan, predicted_seconds=self._rehearsed(plan) or plan.predicted_seconds)

    def _rehearsed(self, plan: Plan) -> float | None:
        """Only on the ranks that the plan is for, and only if a few steps are soon over."""
        planner, sample = self._planner, self._sample
        if planner.link or self._ranks != self._mesh.pp_size or not planner.rehearses:
            return None
        if (plan.predicted_seconds or 0) > _LONGEST_REHEARSED:
            return None
        number = plan.microbatches(self._request.microbatches)
        schedule = resolve(plan.schedule, self._ranks, number, plan.chunks_per_rank)
        batch = sample.repeated(
            [sample.size] * number if sample.ready_made else even_sizes(sample.batch_size, number)
        )
        steps = rehearsal.steps(
            self._mesh,
            planner.layers,
            planner.objective,
            planner.waiting,
            plan,
            schedule,
            batch,
            planner.compile,
        )
        left = _SECONDS - max(self._mesh.control.gather(time.perf_counter() - self._began))
        return rehearsal.median_seconds(steps, left, self._show)

    def _size(self, microbatches: int) -> int:
        return (
            self._sample.size if self._request.microbatches else -(-self._sample.batch_size // microbatches)
        )

    def _search(self, microbatches: int) -> Search:
        if microbatches not in self._searches:
            planner, size = self._planner, self._size(microbatches)
            mean = size if self._request.microbatches else self._sample.batch_size / microbatches
            costs = self._measuring.sizes.costs(mean, size)
            kept = np.append(np.zeros(len(costs) - 1), self._waiting_bytes)
            costs = replace(costs, shared_bytes=costs.shared_bytes + kept)
            self._searches[microbatches] = Search(
                planner.layers,
                self._request,
                self._ranks,
                microbatches,
                costs,
                self._links,
                self._settled,
                self._count,
                self._nccl,
                bool(planner.waiting),
            )
        return self._searches[microbatches]

    def _best(self, budget: float, finely: bool = True) -> Trial:
        if self._request.microbatches:
            return best_trial([self._search(self._request.microbatches)], budget, finely)
        sizes = self._measuring.sizes
        largest = sizes.largest_within(budget, self._measuring.most)
        numbers = numbers_to_try(self._sample.batch_size, min(sizes.metered), largest, self._ranks)
        return best_trial(map(self._search, numbers), budget, finely)

    def _choose(self) -> int | None:
        """Find the best trial. Returns its size of microbatch, if that is not yet measured."""
        if trial := self._trial:
            del self._searches[trial.search.microbatches]
            trial = self._search(trial.search.microbatches).repeated(trial)
        self._trial = trial = trial if trial and trial.fits else self._best(self._budget)
        if (size := self._size(trial.search.microbatches)) not in self._measuring.sizes.metered:
            return size
        if not trial.fits:
            least = max(trial.peaks)
            raise ConfigError(
                f"memory_budget of {self._budget} bytes cannot be met; "
                f"the smallest that can is {least} bytes ({least / 2**20:.1f} MiB)"
                + (_WAITS if self._planner.waiting else "")
            )
        return None

    def _explained(self) -> Plan:
        assert self._trial
        doubled = self._best(2 * self._budget, finely=False) if self._request.memory_budget else None
        return replace(self._trial.plan(), explanation=explain(self._trial, doubled))
