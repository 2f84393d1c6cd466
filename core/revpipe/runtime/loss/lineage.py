"""What has gone into a tensor on the way to the loss, as a LossTracer has noted it."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge


class Count(NamedTuple):
    order: int
    source: str  # the operation that it went into
    value: Tensor | float
    term: GradientEdge | None = None  # the number that this operation made of many, in a trial


class Intermediate(NamedTuple):
    """A few facts of a tensor that was made on the way."""

    order: tuple[int, int]
    source: str
    elements: int
    total: float
    norm: float


class Lineage(NamedTuple):
    """What has gone into a tensor."""

    counts: tuple[Count, ...] = ()
    outputs: frozenset[int] = frozenset()  # the numbers of the model's outputs
    operations: frozenset[str] = frozenset()
    intermediates: frozenset[Intermediate] = frozenset()  # only a thorough tracer notes these
    pools: bool = False  # many values were made into one number
    has_terms: bool = False  # and those values came from the outputs
    unprovable: bool = False
    stashed: bool = False  # a tensor went into it that a layer had left somewhere, with its graph

    def joined(self, other: "Lineage") -> "Lineage":
        if other is NOTHING or other is self:
            return self
        if self is NOTHING:
            return other
        counts = {own.order: own for own in (*self.counts, *other.counts)}
        return Lineage(
            tuple(sorted(counts.values(), key=attrgetter("order"))),
            self.outputs | other.outputs,
            self.operations | other.operations,
            self.intermediates | other.intermediates,
            self.pools or other.pools,
            self.has_terms or other.has_terms,
            self.unprovable or other.unprovable,
            self.stashed or other.stashed,
        )

    @property
    def signature(self) -> tuple[Any, ...]:
        """It is the same for two calls that compute in the same way."""
        return *(own.source for own in self.counts), *sorted(self.outputs), *sorted(self.operations)


NOTHING = Lineage()


def keeps_rows_apart(together: Lineage, apart: Sequence[Lineage]) -> bool:
    """Say whether each tensor on the way, for two sets of rows together, is made up of those for each set.

    This holds whatever the factors are, so it also finds a term that a factor of 0 hides for now.
    """
    listed = [sorted(lineage.intermediates) for lineage in (together, *apart)]
    if any(lineage.unprovable for lineage in (together, *apart)) or len(set(map(len, listed))) > 1:
        return False
    for whole, *parts in zip(*listed, strict=True):
        is_constant = all(own[1:] == whole[1:] for own in parts)
        error = abs(whole.total - sum(own.total for own in parts))
        is_near = not error > 2e-2 * (abs(whole.total) + whole.norm)  # as it is where there is a NaN
        if not (is_constant or (is_near and whole.elements == sum(own.elements for own in parts))):
            return False
    return True
