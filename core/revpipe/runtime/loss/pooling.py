"""Finds how the model's outputs for two sets of rows make up its outputs for both.

The model runs in eval mode on the two, and then on both together. The shapes show which outputs have rows.
The values show how the others are pooled.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe import tree
from revpipe.fingerprints import distance, is_dense, projection
from revpipe.runtime.batch import Piece
from revpipe.runtime.loss.counts import shares_of
from revpipe.runtime.loss.criteria import Inspection
from revpipe.runtime.loss.lineage import Lineage, keeps_rows_apart
from revpipe.runtime.loss.outputs import Dims, Output, measured_dims
from revpipe.runtime.loss.rules import SAMPLES, SUM, additive_columns, count_table
from revpipe.runtime.loss.tracer import LossTracer
from revpipe.runtime.loss.trial import Verdict


class Form(NamedTuple):
    """The shapes of some of a microbatch's arguments."""

    shapes: Hashable  # two microbatches can be joined if these are equal
    has_rows: bool  # all its tensors have one for each sample, so it can be cut

    @staticmethod
    def of(value: Any, size: int) -> "Form":
        tensors = tree.tensors_in(value)
        shapes = tuple(tuple(t.shape[1:]) if t.dim() else t.item() for t in tensors)
        is_plain = not isinstance(value, dict | list | tuple) or not tree.foreign_type(value)
        return Form(shapes, is_plain and all(len(t) == size for t in tensors if t.dim()))


def two_pieces(forms: Sequence[Sequence[Form]], sizes: Sequence[int], telling: Sequence[int]) -> list[Piece]:
    """Choose two that can be joined, from the `telling` microbatches. `forms` has each rank's of each."""
    first = telling[0]
    alike = [m for m in telling if [form.shapes for form in forms[m]] == [own.shapes for own in forms[first]]]
    last = alike[-1]
    if not all(form.has_rows for m in (first, last) for form in forms[m]):
        return [Piece(first, 0, sizes[first]), Piece(last, 0, sizes[last])]
    return [Piece(first, 0, max(sizes[first] // 2, 1)), Piece(last, sizes[last] // 2, sizes[last])]


class Pooling(NamedTuple):
    dims: Dims
    verdicts: dict[int, Verdict | None]  # for the other outputs; None if the values were not finite
    plain_values: set[tuple[Any, ...]]


class OutputComparison:
    """Its `criteria` keep a few numbers of each microbatch's outputs. `sizes` are those microbatches'."""

    def __init__(self, sizes: Sequence[int], tolerance: float) -> None:
        self._sizes, self._tolerance = sizes, tolerance
        self.criteria = [Inspection(self._see) for _ in sizes]
        self.values: list[list[Tensor]] = []
        self._shapes: list[list[torch.Size]] = []
        self._plain_values: set[tuple[Any, ...]] = set()

    def _see(self, output: Output, lineages: dict[int, Lineage], within_model: LossTracer) -> None:
        self.values.append(list(map(_projected, output.tensors)))
        self._shapes.append([tensor.shape for tensor in output.tensors])
        self._plain_values.add(output.plain_values)

    def pooling(self) -> Pooling:
        """The third microbatch was made of the first two."""
        *apart, together = self._shapes
        if len(set(map(len, self._shapes))) > 1:
            return Pooling({}, {}, self._plain_values)
        dims, table = (
            measured_dims(apart, together),
            count_table([c.lineages for c in self.criteria], self._sizes),
        )
        verdicts: dict[int, Verdict | None] = {}
        for number in set(range(len(together))) - dims.keys():
            *parts, both = (own[number] for own in table)
            *values, whole = (own[number] for own in self.values)
            if len({own[number] for own in self._shapes}) > 1 or any(
                p.signature != both.signature for p in parts
            ):
                continue
            lineages = [criterion.lineages[number] for criterion in self.criteria]
            if not keeps_rows_apart(lineages[-1], lineages[:-1]):
                continue
            if not whole.isfinite().all():
                verdicts[number] = None
                continue
            # At first all rows' losses are much alike, so the values cannot tell one mean from another.
            # All that the model counts therefore has to agree.
            counted = additive_columns([part.counts for part in parts], both.counts)
            means = [shares_of([part.counts[column] for part in parts]) for column in counted - {SAMPLES}]
            if all(self._add_up(values, own, whole) for own in means or [shares_of(self._sizes[:2])]):
                verdicts[number] = Verdict(counted, [both, *parts])
            elif self._add_up(values, [1, 1], whole):
                verdicts[number] = Verdict({SUM}, [both, *parts])
        return Pooling(dims, verdicts, self._plain_values)

    def _add_up(self, values: Sequence[Tensor], shares: Sequence[float], whole: Tensor) -> bool:
        total = torch.stack(
            [share * value for share, value in zip(shares, values, strict=True) if share]
        ).sum(0)
        return bool(total.isfinite().all() and distance(whole, total) <= self._tolerance)


def _projected(tensor: Tensor) -> Tensor:
    return projection(tensor).double().cpu() if is_dense(tensor) else torch.tensor([torch.nan])
