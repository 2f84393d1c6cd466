"""From a sample batch to one plan that all ranks share: measure, search and explain."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from revpipe.cutting.materialize import Initialisers
from revpipe.cutting.model import LayeredModel
from revpipe.distributed.mesh import Mesh
from revpipe.errors import ConfigError, is_out_of_memory
from revpipe.layers.coupling import set_chunks
from revpipe.plan.capacity import free_device_memory, host_memory_for_offloading
from revpipe.plan.elsewhere import Gpus, HollowMeasuring
from revpipe.plan.explanation import explain, shortfall
from revpipe.plan.footprint import Budget, Footprint
from revpipe.plan.links import Links, measure_links
from revpipe.plan.measuring import Measuring, strategies_to_measure
from revpipe.plan.partition import balanced, with_work_for_all
from revpipe.plan.plan import Plan
from revpipe.plan.probe import Probe
from revpipe.plan.request import Request
from revpipe.plan.sample import Given, Sample
from revpipe.plan.search import Proposal, Search, best_proposal
from revpipe.plan.sizes import numbers_to_try
from revpipe.plan.tiling import set_tiles
from revpipe.runtime.loss.criteria import Weighting
from revpipe.runtime.loss.objective import Objective
from revpipe.schedule.generators import SCHEDULES, placement
from revpipe.schedule.table import is_file
from revpipe.schedule.transfers import Link


class _Outcome(NamedTuple):
    """The fastest plan that fits, or else the one that needs least."""

    plan: Plan
    excess: float  # its bytes beyond the budget
    shortfall: str  # the reason for those


@dataclass(frozen=True)
class Planner:
    """It plans for the mesh's own pipeline, unless `ranks` and `link` describe another."""

    mesh: Mesh
    model: LayeredModel
    request: Request
    objective: Objective
    compile: bool
    initialisers: Initialisers  # for layers on the meta device
    ranks: int | None = None
    link: Link | None = None
    chunked: bool = True  # whether it may run branches in chunks, if it chooses the microbatches
    whole_batch: Weighting | None = None  # the weighting of a loss that has turned out to need all outputs
    tiles: bool = True  # whether it may choose to tile modules. If not, the layers' tiles stay as they are
    gpus: Gpus | None = None  # those to plan for, if the model is not to be run on this machine's device

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.model, self.mesh.replicas, bool(self.gpus) or self.mesh.device.type == "cuda")

    def first_plan(self) -> Plan:
        """Return the plan before anything is measured. Its cut moves if a rank's state alone is too large."""
        layers, total = self.model.layers, self.request.total_memory
        plan = self.request.first_plan(layers, self.mesh.pp_size)
        if total is None or self.request.partition is not None or is_file(plan.schedule):
            return plan
        places = placement(plan.schedule, self.mesh.pp_size, plan.chunks_per_rank)
        if max(own.total(0) for own in self.footprint.by_rank(places, plan.bounds)) <= total:
            return plan
        bounds = balanced(self.footprint.by_layer().tolist(), len(places))
        return replace(plan, bounds=with_work_for_all(layers, bounds))

    def budget(self) -> Budget:
        """Return the user's. On a GPU, `auto` without one takes what is free."""
        request = self.request
        if request.has_auto and not request.has_budget and self.mesh.device.type == "cuda":
            return Budget(total=free_device_memory(self.mesh, self.model))
        return Budget(request.memory_budget or math.inf, request.total_memory or math.inf)

    def plan(self, given: Given, settled: Plan | None = None) -> Plan:
        """Measure and search. With `settled`, the layers are in place, and the plan keeps that one's cut."""
        if self.compile and self.request.microbatches is None:
            # To compile for every size would take minutes, and use up torch's limit on recompiling.
            eager = replace(self, compile=False, chunked=False, tiles=False).plan(given, settled)
            return self.plan_for(eager.microbatches(None), None, (), given, settled)
        with tqdm(
            bar_format="planning, {elapsed}: {desc}", delay=3, leave=False, disable=self.mesh.rank > 0
        ) as bar:
            plan, excess, shortfall = self._best_outcome(partial(_Planning, self, given, settled, bar))
        # What is free is no promise of the user's, and their optimizer may need less than AdamW.
        if excess > 0 and self.request.has_budget:
            raise ConfigError(shortfall)
        return plan

    def _best_outcome(self, planning: Callable[[], "_Planning"]) -> _Outcome:
        """Tiles change the rounding, so they are tried only if nothing fits without them."""
        if not self.tiles or self.compile:
            return planning().rehearsed().outcome()
        set_tiles(self.model.layers, ())
        outcomes = []
        try:
            outcomes.append(planning().rehearsed().outcome())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if not outcomes or outcomes[0].excess > 0:
            tiled = planning().find_tiles()
            set_tiles(self.model.layers, tiled)
            if tiled or not outcomes:
                outcomes.append(planning().outcome())
        return min(outcomes, key=lambda outcome: outcome.excess)

    def proposals(self, given: Given, links: Sequence[Link], settled: Plan | None = None) -> list[Proposal]:
        """Return on rank 0 the best for each kind of link, all from one measurement of the layers."""
        with tqdm(disable=True) as bar:
            return _Planning(self, given, settled, bar).rehearsed().over(links)

    def plan_for(
        self,
        microbatches: int,
        chunks: tuple[int, ...] | None,
        tiled: tuple[str, ...],
        given: Given,
        settled: Plan | None,
    ) -> Plan:
        """Make a plan whose microbatches, chunks and tiles, which bear on the result, are already chosen."""
        set_chunks(self.model.layers, chunks)
        set_tiles(self.model.layers, tiled)
        planner = replace(self, request=replace(self.request, microbatches=microbatches), tiles=False)
        return replace(planner.plan(given, settled), num_microbatches=microbatches, branch_chunks=chunks)


class _Planning:
    """All ranks measure. Rank 0 alone searches, and it alone has a proposal."""

    def __init__(self, planner: Planner, given: Given, settled: Plan | None, bar: "tqdm[Any]") -> None:
        self._planner, self._settled, self._bar = planner, settled, bar
        self._mesh, self._request = planner.mesh, planner.request
        self._ranks = planner.ranks or self._mesh.pp_size
        self._budget, on_gpu = planner.budget(), self._mesh.device.type == "cuda"
        self._host_bytes = host_memory_for_offloading(self._mesh) if on_gpu else 0
        measuring: Callable[..., Measuring] = Measuring
        if planner.gpus:
            self._host_bytes, measuring = planner.gpus.host_bytes, partial(HollowMeasuring, planner.gpus)
        self._tried = 0
        for_others = self._ranks != self._mesh.pp_size  # which are taken to have a GPU each, if this has one
        self._nccl = self._mesh.nccl or (for_others and (on_gpu or bool(planner.gpus)))
        # With fewer microbatches than ranks, some would always be idle.
        fewest = self._request.microbatches or self._ranks
        self._sample = Sample.of(self._mesh, given, fewest, planner.model.needs_targets)
        if self._sample.ready_made and not self._request.microbatches:
            raise ConfigError(
                "num_microbatches='auto' cuts the sample itself, so give it a batch and no list"
            )
        known = SCHEDULES.get(self._request.schedule)
        probe = Probe(
            planner.model,
            planner.initialisers,
            strategies_to_measure(planner.model.layers, self._request, planner.chunked, on_gpu),
            optional=self._request.activations == "auto",
            splits=known is None or known.splits_backward,
            compile=planner.compile,
        )
        self._measuring = measuring(
            self._mesh, probe, planner.objective, planner.whole_batch, self._sample, self._show
        )
        self._searches: dict[int, Search] = {}
        self._proposal: Proposal | None = None

    def _show(self, text: str) -> None:
        self._bar.set_description_str(text, refresh=False)
        self._bar.update()

    def _count(self) -> None:
        self._tried += 1
        self._show(f"plans simulated: {self._tried}")

    def find_tiles(self) -> tuple[str, ...]:
        return self._measuring.rehearse(finds_tiles=True)

    def rehearsed(self) -> "_Planning":
        self._measuring.rehearse(finds_tiles=False)
        return self

    def _measure(self) -> None:
        if self._request.microbatches:
            self._measuring.measure_sample_size()
        else:
            self._measuring.measure_all_sizes(min(self._budget))
        waits = self._planner.whole_batch
        self._waiting_bytes = self._measuring.waiting_bytes(min(self._budget)) if waits else None

    def over(self, links: Sequence[Link]) -> list[Proposal]:
        self._measure()
        proposals = []
        for link in links:
            self._links, self._searches = Links([link] * self._ranks), {}
            with self._mesh.control.together():
                if self._mesh.rank == 0:
                    proposals.append(self._best(self._budget))
        return proposals

    def outcome(self) -> _Outcome:
        measuring, link = self._measuring, self._planner.link
        self._measure()
        message = int(np.median(measuring.sizes.timed[max(measuring.sizes.timed)].output_bytes))
        self._links = Links([link] * self._ranks) if link else measure_links(self._mesh, message)
        # Memory between two measured sizes is only an estimate, so the chosen size is measured too.
        while size := self._mesh.control.on_rank_0(self._search_and_check):
            measuring.measure_memory(size)
        return self._mesh.control.on_rank_0(self._explained)

    def _size(self, microbatches: int) -> int:
        return (
            self._sample.size if self._request.microbatches else -(-self._sample.batch_size // microbatches)
        )

    def _search(self, microbatches: int) -> Search:
        if microbatches not in self._searches:
            planner, size = self._planner, self._size(microbatches)
            mean = size if self._request.microbatches else self._sample.batch_size / microbatches
            costs = self._measuring.sizes.costs(mean, size)
            self._searches[microbatches] = Search(
                self._request,
                self._ranks,
                microbatches,
                costs,
                planner.footprint,
                self._links,
                self._settled,
                self._count,
                self._nccl,
                self._waiting_bytes,
                self._host_bytes,
            )
        return self._searches[microbatches]

    def _best(self, budget: Budget, finely: bool = True) -> Proposal:
        if self._request.microbatches:
            return best_proposal([self._search(self._request.microbatches)], budget, finely)
        sizes = self._measuring.sizes
        largest = sizes.largest_within(min(budget), self._measuring.largest_size)
        numbers = numbers_to_try(self._sample.batch_size, min(sizes.metered), largest, self._ranks)
        return best_proposal(map(self._search, numbers), budget, finely)

    def _search_and_check(self) -> int | None:
        """Update the best proposal. Return its size of microbatch if that has yet to be measured."""
        self._proposal = proposal = self._updated(self._proposal)
        size = self._size(proposal.search.microbatches)
        return None if size in self._measuring.sizes.metered else size

    def _updated(self, earlier: Proposal | None) -> Proposal:
        """Keep an earlier proposal if it still fits now that its size is measured, or else search."""
        if earlier:
            del self._searches[earlier.search.microbatches]
            repriced = self._search(earlier.search.microbatches).repeated(earlier)
            if repriced and repriced.fits:
                return repriced
        best = self._best(self._budget)
        return best.search.paced(best)

    def _explained(self) -> _Outcome:
        proposal = self._proposal
        assert proposal
        if not proposal.fits:
            return _Outcome(proposal.plan(), proposal.excess, shortfall(proposal))
        doubled = self._best(self._budget.doubled(), finely=False) if self._request.has_budget else None
        return _Outcome(replace(proposal.plan(), explanation=explain(proposal, doubled)), proposal.excess, "")
