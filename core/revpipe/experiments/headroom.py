"""Predicts what each device of a pipeline holds under one policy, and the largest microbatch that fits.

The planner's search adds up the layers' measured costs, so one measurement serves all policies and pipelines.

All policies have the same freedom of cut. A cut runs between whole blocks, and gives no rank more parameters
than the most even cut gives to its largest, so that no policy buys its memory with a much slower stage.
Within that, blocks move from the fullest rank to emptier ones for as long as that helps.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np

from revpipe.experiments.workloads import Measured
from revpipe.plan.costs import OFFLOAD
from revpipe.plan.footprint import Budget, Footprint
from revpipe.plan.links import Links
from revpipe.plan.partition import balanced
from revpipe.plan.request import Request
from revpipe.plan.search import Proposal, Search
from revpipe.schedule.transfers import Link

SCHEDULE = "1f1b"
MICROBATCHES_A_RANK = 2  # they fill the pipeline, and with more no rank would hold more
_TAKERS = 3  # of the emptiest ranks are offered a block. The first and the last are often no good for it

Cut = tuple[int, ...]  # each rank's blocks. The first also has the embedding, and the last the head


class Device(NamedTuple):
    """Its bytes, and those of its host's memory that it may offload to."""

    memory: float
    host: float = math.inf


class Held(NamedTuple):
    """One rank's bytes at their peak."""

    total: int
    state: int  # weights, gradients and AdamW's moments
    activations: int
    on_host: int

    def share_of(self, device: Device) -> float:
        return max(self.total / device.memory, self.on_host / device.host)


@dataclass(frozen=True)
class Cuts:
    """The cuts that a model may have. `parameters` has the embedding's, each block's and the head's."""

    parameters: Sequence[int]
    ranks: int

    @staticmethod
    def of(ordinary: Measured, ranks: int) -> "Cuts":
        layers = ordinary.model.layers
        return Cuts([sum(own.numel() for own in layer.module.parameters()) for layer in layers], ranks)

    @cached_property
    def even(self) -> Cut:
        inner = balanced(self.parameters, self.ranks)[1:-1]
        return tuple(np.diff([1, *inner, len(self.parameters) - 1]).tolist())

    def allows(self, cut: Cut) -> bool:
        sizes = self._sizes(cut)
        return min(cut) >= 0 and min(sizes) > 0 and max(sizes) <= max(self._sizes(self.even))

    def _sizes(self, cut: Cut) -> list[int]:
        return [sum(self.parameters[start:end]) for start, end in pairwise(bounds_of(cut, 1))]


def bounds_of(cut: Cut, layers_a_block: int) -> tuple[int, ...]:
    *inner, last = (1 + layers_a_block * blocks for blocks in accumulate(cut))
    return 0, *inner, last + 1


@dataclass(frozen=True)
class Prediction:
    """One policy on one pipeline. Each replica has all of its ranks' optimizer state."""

    measured: Measured
    policy: str
    cuts: Cuts
    replicas: int = 1
    on_gpu: bool = True

    def _bounds(self, cut: Cut) -> tuple[int, ...]:
        return bounds_of(cut, 2 if self.measured.reversible else 1)

    @cached_property
    def _first(self) -> Proposal:
        """It has the ranks' programs, which are slow to make and serve for every size and cut."""
        ranks, layers = self.cuts.ranks, np.diff(self._bounds(self.cuts.even)).tolist()
        microbatches = MICROBATCHES_A_RANK * ranks
        search = Search(
            Request.checked(SCHEDULE, microbatches, 1, self.policy, layers, None),
            ranks,
            microbatches,
            self.measured.costs(min(self.measured.workload.sizes)),
            Footprint(self.measured.model, self.replicas, self.on_gpu),
            Links([Link()] * ranks),
            settled=None,
            progress=lambda: None,
            nccl=self.on_gpu,
        )
        return search.first_proposals(Budget())[0]

    def held(self, size: int, cut: Cut) -> list[Held]:
        """Return what each rank holds with microbatches of that size."""
        costs, bounds = self.measured.costs(size), self._bounds(cut)
        proposal = replace(self._first.search, costs=costs).repeated(replace(self._first, bounds=bounds))
        offloaded = costs.offloaded_bytes * (np.array(proposal.strategies) == OFFLOAD)
        on_host = np.add.reduceat(offloaded, bounds[:-1]) * proposal.candidate.schedule.in_flight
        states = (own.state for own in proposal.lasting)
        return list(map(Held, proposal.totals, states, proposal.peaks, map(int, on_host)))

    def leanest(self, size: int, device: Device, cut: Cut | None = None) -> Cut:
        """Return the cut that is reached from this one, or from the even one, when no move helps any more."""

        def shares(cut: Cut) -> list[float]:
            return [own.share_of(device) for own in self.held(size, cut)]

        cut = cut or self.cuts.even
        now = shares(cut)
        while True:
            for moved in self._moves(cut, now):
                after = shares(moved)
                if sorted(after, reverse=True) < sorted(now, reverse=True):
                    cut, now = moved, after
                    break
            else:
                return cut

    def _moves(self, cut: Cut, shares: list[float]) -> Iterator[Cut]:
        """Yield the cuts in which the fullest rank has given a block to an emptier one, or has taken one.

        To take the first rank's only block can help, since one stream then arrives in place of two.
        """
        *others, fullest = np.argsort(shares, kind="stable").tolist()
        given = (_moved(cut, fullest, taker) for taker in others)
        yield from islice(filter(self.cuts.allows, given), _TAKERS)
        if fullest == 1 and self.cuts.allows(taken := _moved(cut, 0, 1)):
            yield taken

    def largest(self, sizes: Sequence[int], device: Device, cut: Cut | None = None) -> tuple[int, Cut]:
        """Return the largest of those rising sizes that fits, or 0 if none does, and a cut for it."""
        cut = cut or self.cuts.even

        def is_too_large(size: int) -> bool:
            return any(own.share_of(device) > 1 for own in self.held(size, cut))

        fitting = bisect_right(sizes, False, key=is_too_large)
        if fitting < len(sizes) and (leaner := self.leanest(sizes[fitting], device, cut)) != cut:
            larger, leaner = self.largest(sizes[fitting:], device, leaner)
            if larger:
                return larger, leaner
        return sizes[fitting - 1] if fitting else 0, cut


def _moved(cut: Cut, giver: int, taker: int) -> Cut:
    return tuple(blocks - (rank == giver) + (rank == taker) for rank, blocks in enumerate(cut))
