"""From a sample batch to one plan that all ranks share: measure, search and explain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from revpipe.cutting.materialize import Initialisers
from revpipe.cutting.model import LayeredModel
from revpipe.distributed.mesh import Mesh
from revpipe.errors import ConfigError
from revpipe.layers.coupling import set_chunks
from revpipe.plan.explanation import explain
from revpipe.plan.links import Links, measure_links
from revpipe.plan.measuring import Measuring, strategies_to_measure
from revpipe.plan.plan import Plan
from revpipe.plan.probe import Probe
from revpipe.plan.request import Request
from revpipe.plan.sample import Given, Sample
from revpipe.plan.search import Proposal, Search, best_proposal
from revpipe.plan.sizes import numbers_to_try
from revpipe.runtime.loss.criteria import Weighting
from revpipe.runtime.loss.objective import Objective
from revpipe.schedule.generators import SCHEDULES
from revpipe.schedule.transfers import Link

_WAITS = (
    ", since the loss needs the whole batch's outputs at once; pass a smaller batch, or loss_weight if a "
    "weighted mean of the microbatches' losses is meant"
)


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

    def plan(self, given: Given, settled: Plan | None = None) -> Plan:
        """Measure and search. With `settled`, the layers are in place, and the plan keeps that one's cut."""
        if self.compile and self.request.microbatches is None:
            # To compile for every size would take minutes, and use up torch's limit on recompiling.
            eager = replace(self, compile=False, chunked=False).plan(given, settled)
            return self.plan_for(eager.microbatches(None), None, given, settled)
        with tqdm(
            bar_format="planning, {elapsed}: {desc}", delay=3, leave=False, disable=self.mesh.rank > 0
        ) as bar:
            return _Planning(self, given, settled, bar).plan()

    def proposals(self, given: Given, links: Sequence[Link], settled: Plan | None = None) -> list[Proposal]:
        """Return on rank 0 the best for each kind of link, all from one measurement of the layers."""
        with tqdm(disable=True) as bar:
            return _Planning(self, given, settled, bar).over(links)

    def plan_for(
        self, microbatches: int, chunks: tuple[int, ...] | None, given: Given, settled: Plan | None
    ) -> Plan:
        """Make a plan whose microbatches and chunks, which bear on the result, are already chosen."""
        set_chunks(self.model.layers, chunks)
        plan = replace(self, request=replace(self.request, microbatches=microbatches)).plan(given, settled)
        return replace(plan, num_microbatches=microbatches, branch_chunks=chunks)


class _Planning:
    """All ranks measure. Rank 0 alone searches, and it alone has a proposal."""

    def __init__(self, planner: Planner, given: Given, settled: Plan | None, bar: "tqdm[Any]") -> None:
        self._planner, self._settled, self._bar = planner, settled, bar
        self._mesh, self._request = planner.mesh, planner.request
        self._ranks = planner.ranks or self._mesh.pp_size
        self._budget = self._request.memory_budget or math.inf
        self._tried = 0
        for_others = self._ranks != self._mesh.pp_size  # which are taken to have a GPU each, if this has one
        self._nccl = self._mesh.nccl or (for_others and self._mesh.device.type == "cuda")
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
            strategies_to_measure(planner.model.layers, self._request, planner.chunked),
            optional=self._request.activations == "auto",
            splits=known is None or known.splits_backward,
            compile=planner.compile,
        )
        self._measuring = Measuring(
            self._mesh, probe, planner.objective, planner.whole_batch, self._sample, self._show
        )
        self._searches: dict[int, Search] = {}
        self._proposal: Proposal | None = None

    def _show(self, text: str) -> None:
        self._bar.set_description_str(text, refresh=False)
        self._bar.update()

    def _count(self) -> None:
        self._tried += 1
        self._show(f"{self._tried} plans simulated")

    def _measure(self) -> None:
        if self._request.microbatches:
            self._measuring.measure_sample_size()
        else:
            self._measuring.measure_all_sizes(self._budget)
        self._waiting_bytes = self._measuring.waiting_bytes(self._budget) if self._planner.whole_batch else 0

    def over(self, links: Sequence[Link]) -> list[Proposal]:
        self._measure()
        proposals = []
        for link in links:
            self._links, self._searches = Links([link] * self._ranks), {}
            with self._mesh.control.together():
                if self._mesh.rank == 0:
                    proposals.append(self._best(self._budget))
        return proposals

    def plan(self) -> Plan:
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
            kept = np.append(np.zeros(len(costs) - 1), self._waiting_bytes)
            costs = replace(costs, shared_bytes=costs.shared_bytes + kept)
            self._searches[microbatches] = Search(
                self._request,
                self._ranks,
                microbatches,
                costs,
                self._links,
                self._settled,
                self._count,
                self._nccl,
                bool(planner.whole_batch),
            )
        return self._searches[microbatches]

    def _best(self, budget: float, finely: bool = True) -> Proposal:
        if self._request.microbatches:
            return best_proposal([self._search(self._request.microbatches)], budget, finely)
        sizes = self._measuring.sizes
        largest = sizes.largest_within(budget, self._measuring.largest_size)
        numbers = numbers_to_try(self._sample.batch_size, min(sizes.metered), largest, self._ranks)
        return best_proposal(map(self._search, numbers), budget, finely)

    def _search_and_check(self) -> int | None:
        """Update the best proposal. Return its size of microbatch if that has yet to be measured."""
        self._proposal = proposal = self._updated(self._proposal)
        if (size := self._size(proposal.search.microbatches)) not in self._measuring.sizes.metered:
            return size
        self._refuse_if_over_budget(proposal)
        return None

    def _updated(self, earlier: Proposal | None) -> Proposal:
        """Keep an earlier proposal if it still fits now that its size is measured, or else search."""
        if earlier:
            del self._searches[earlier.search.microbatches]
            repriced = self._search(earlier.search.microbatches).repeated(earlier)
            if repriced and repriced.fits:
                return repriced
        return self._best(self._budget)

    def _refuse_if_over_budget(self, proposal: Proposal) -> None:
        if not proposal.fits:
            least = max(proposal.peaks)
            raise ConfigError(
                f"memory_budget of {self._budget} bytes cannot be met; "
                f"the smallest that can is {least} bytes ({least / 2**20:.1f} MiB)"
                + (_WAITS if self._planner.whole_batch else "")
            )

    def _explained(self) -> Plan:
        assert self._proposal
        doubled = self._best(2 * self._budget, finely=False) if self._request.memory_budget else None
        return replace(self._proposal.plan(), explanation=explain(self._proposal, doubled))
