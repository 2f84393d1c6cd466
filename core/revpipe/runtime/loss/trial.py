"""Runs the loss on two sets of rows, together and apart, and finds the weights that make the two agree.

The outputs are perturbed, so that nothing agrees by the accident of a model that has just been initialised.
Each term of the loss has to agree by itself, since a factor that hides one today may grow.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe import tree
from revpipe.errors import is_out_of_memory
from revpipe.fingerprints import distance, projection
from revpipe.layers import extras
from revpipe.layers.graph import leaves
from revpipe.runtime.batch import concatenated
from revpipe.runtime.loss.counts import shares_of
from revpipe.runtime.loss.lineage import Lineage, keeps_rows_apart
from revpipe.runtime.loss.objective import LossFn, one_number
from revpipe.runtime.loss.outputs import Dims, Output
from revpipe.runtime.loss.rules import LOSS, SUM, CountRow, additive_columns, count_table
from revpipe.runtime.loss.tracer import LossTracer

_TOLERANCE = 1e-4
_SMALL = 2**16  # values. Larger outputs are tried on fewer rows, to need no more memory than a step


class Rows(NamedTuple):
    targets: Any
    size: int


class Verdict(NamedTuple):
    columns: set[int]  # those that weigh the rows
    tried: list[CountRow]  # the calls


class _Call(NamedTuple):
    value: float
    seen: CountRow
    lineage: Lineage  # without its counts
    has_zero_factor: bool
    # For the loss and then each of its terms: by set of rows, a projection of their outputs' gradients.
    gradients: list[list[Tensor]]
    factors: list[float]  # on the pooled outputs
    others: Tensor  # a projection of the gradients of any other tensors, such as weights under a penalty


class _Unprovable(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    """`template` is the output of a microbatch of `size` samples. The loss takes values from `read` alone."""

    loss_fn: LossFn
    template: Output
    size: int
    dims: Dims
    read: frozenset[int]
    device: torch.device

    def verdict(self, telling: Sequence[Rows], batch: Sequence[Rows] = ()) -> Verdict | None:
        """Try the rows of the `telling` microbatches, and if they are small, all those of the `batch`.

        Return None if the loss never had a finite gradient other than zero, so that nothing can be told.
        """
        verdicts = []
        with torch.inference_mode(False), torch.enable_grad(), quietly():
            try:
                verdicts = list(filter(None, map(self._compare, self._pairs(telling, batch))))
            except Exception as error:  # if the loss is at fault, its real call raises again
                if is_out_of_memory(error):
                    raise
                return Verdict(set(), [])
        return combined(verdicts)

    def _pairs(self, telling: Sequence[Rows], batch: Sequence[Rows]) -> Iterator[Sequence[Rows]]:
        """One row alone comes first, since that parts any rows that go together."""
        values = sum(self.template.tensors[number].numel() for number in self.read)
        pieces: list[Rows] = []
        for targets, size in telling:
            length = -(-size // 2) if values <= _SMALL else max(size // 4, 1)
            for start, end in dict.fromkeys([(0, length if pieces else 1), (size - length, size)]):
                pieces.append(Rows(tree.rows(targets, slice(start, end), size), end - start))
        yield from pairwise(pieces) if len(pieces) > 1 else [pieces * 2]
        if len(batch) > 1 and len(batch) * values <= _SMALL:
            yield batch[0], _together(batch[1:])

    def _compare(self, pair: Sequence[Rows]) -> Verdict | None:
        sizes, generator = [rows.size for rows in pair], torch.Generator(self.device).manual_seed(0)
        tensors = [self._perturbed(n, sum(sizes), generator) for n in range(len(self.template.tensors))]
        both = self._call(tensors, _together(pair), 0, sizes)
        shown = [any(own.any() for own in term) for term in both.gradients]
        is_finite = math.isfinite(both.value) and all(own.isfinite().all() for own in both.gradients[0])
        if not (is_finite and (shown[0] or any(both.factors))):
            return None
        # Nothing is known of a term that shows nothing, but a rule lasts only as long as a factor stays 0.
        if not (all(shown[1:]) or both.has_zero_factor):
            raise _Unprovable
        apart = [self._call(tensors, rows, n * sizes[0], [rows.size]) for n, rows in enumerate(pair)]
        # A loss may take another way for rows that count for nothing.
        signature, together = both.seen
        is_alike = all(call.seen.signature == signature for call in apart)
        if is_alike and not keeps_rows_apart(both.lineage, [call.lineage for call in apart]):
            raise _Unprovable
        counts = [
            own.counts if own.signature == signature else (size, *[0.0] * len(together[1:]))
            for size, own in zip(sizes, (call.seen for call in apart), strict=True)
        ]
        candidates = {c: shares_of([own[c] for own in counts]) for c in additive_columns(counts, together)}
        if not any(both.factors):
            candidates[SUM] = [1.0, 1.0]
        columns = {column for column, shares in candidates.items() if _adds_up(both, apart, shares)}
        return Verdict(columns, [call.seen for call in (both, *apart)])

    def _perturbed(self, number: int, rows: int, generator: torch.Generator) -> Tensor:
        """Return that output for that many rows. It keeps its signs, and a probability stays one."""
        tensor, dim = self.template.tensors[number].detach(), self.dims.get(number)
        shape = [n * rows // self.size if own == dim else n for own, n in enumerate(tensor.shape)]
        if number not in self.read:
            return tensor.new_zeros(()).expand(shape)
        if dim is None:
            tensor = _widened(tensor.clone())
        else:
            places = torch.arange(shape[dim], device=tensor.device) % max(tensor.shape[dim], 1)
            tensor = _widened(tensor.index_select(dim, places))
        if tensor.is_floating_point():
            noise = torch.empty_like(tensor, device=self.device).uniform_(0.25, 1, generator=generator)
            tensor.masked_fill_((tensor == 0) | tensor.isnan(), 0.5).mul_(noise.to(tensor.device))
        return tensor

    def _rows(self, number: int, tensor: Tensor, start: int, size: int) -> Tensor:
        if (dim := self.dims.get(number)) is None:
            return tensor
        each = self.template.tensors[number].shape[dim] // self.size
        return tensor.narrow(dim, start * each, size * each)

    def _call(self, tensors: list[Tensor], rows: Rows, start: int, parts: list[int]) -> _Call:
        """Call the loss on the outputs' rows from `start` on, which are in `parts` of those sizes."""
        own = [self._rows(n, tensor, start, rows.size).detach() for n, tensor in enumerate(tensors)]
        inputs = {n: own[n].requires_grad_() for n in sorted(self.read) if own[n].is_floating_point()}
        given = [t.clone() if n in self.read else t for n, t in enumerate(own)]  # it may write to them
        targets = tree.map_tensors(rows.targets, lambda t: _widened(t.detach().to(self.device, copy=True)))
        tracer, value = LossTracer(given, thorough=True), Output(given, self.template.skeleton).value()
        with torch.autocast(self.device.type, enabled=False), tracer.tracing():
            loss = self.loss_fn(value, targets)
        lineage, loss = tracer.lineage_of(loss), one_number(loss)
        del given, value
        pooled = lineage.outputs - self.dims.keys()
        if lineage.unprovable or not (loss.requires_grad and lineage.outputs <= self.read):
            raise _Unprovable
        if any(own[n].dim() or n not in inputs for n in pooled):
            raise _Unprovable

        def projected(root: Any, grad: Tensor | None) -> tuple[list[Tensor], list[float]]:
            found = torch.autograd.grad([root], [*inputs.values()], [grad], True, allow_unused=True)
            grads = {n: one for n, one in zip(inputs, found, strict=True) if one is not None}
            projections = [
                _projections([self._rows(n, grads[n], begin, size) for n in sorted(grads.keys() - pooled)])
                for begin, size in zip((0, parts[0]), parts, strict=False)
            ]
            return projections, [grads[n].item() if n in grads else 0.0 for n in sorted(pooled)]

        total, factors = projected(loss, None)
        gradients = [total]
        if len(terms := [count.term for count in lineage.counts if count.term]) > 1:
            slopes = torch.autograd.grad([loss], terms, None, True, allow_unused=True)
            pairs = zip(terms, slopes, strict=True)
            gradients += [projected(term, slope)[0] for term, slope in pairs if slope is not None]
        others = sorted(set(leaves([loss.grad_fn])) - set(inputs.values()), key=id)
        theirs = torch.autograd.grad([loss], others, materialize_grads=True) if others else ()
        seen = count_table([{LOSS: lineage}], [rows.size])[0][LOSS]
        has_zero = any("mul" in count.source and not count.value for count in lineage.counts)
        return _Call(
            loss.item(), seen, lineage._replace(counts=()), has_zero, gradients, factors, _projections(theirs)
        )


def combined(verdicts: Sequence[Verdict]) -> Verdict | None:
    """Return what holds in all of them, or None if there are none."""
    if not verdicts:
        return None
    if len({own.tried[0].signature if own.tried else None for own in verdicts}) > 1:
        return Verdict(set(), [])
    columns = set.intersection(*(own.columns for own in verdicts))
    return Verdict(columns, [seen for own in verdicts for seen in own.tried])


@contextmanager
def quietly() -> Iterator[None]:
    """Wrap calls of the loss that the user has not asked for, so that they report and warn of nothing."""
    with extras.part(0), warnings.catch_warnings(action="ignore"):
        yield


def _projections(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(1), *(projection(tensor).double().cpu() for tensor in tensors)])


def _together(pieces: Sequence[Rows]) -> Rows:
    sizes = [rows.size for rows in pieces]
    return Rows(concatenated([rows.targets for rows in pieces], sizes), sum(sizes))


def _widened(tensor: Tensor) -> Tensor:
    """Sixteen bits would hide a small difference."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _adds_up(both: _Call, apart: Sequence[_Call], shares: Sequence[float]) -> bool:
    if not any(shares) or min(shares) < 0:
        return False
    counted = [(share, call) for share, call in zip(shares, apart, strict=True) if share]
    if any(call.seen.signature != both.seen.signature or call.factors != both.factors for _, call in counted):
        return False
    values = [share * call.value for share, call in counted]
    if not abs(math.fsum(values) - both.value) <= _TOLERANCE * math.fsum(map(abs, values)):
        return False
    if not _is_close(both.others, torch.stack([share * call.others for share, call in counted]).sum(0)):
        return False
    for place, (share, call) in enumerate(zip(shares, apart, strict=True)):
        if not share and any(term[place].any() for term in both.gradients):
            return False
        terms = zip(both.gradients, call.gradients, strict=True) if share else ()
        if not all(_is_close(term[place], share * own) for term, (own,) in terms):
            return False
    return True


def _is_close(expected: Tensor, found: Tensor) -> bool:
    return bool(found.isfinite().all() and distance(expected, found) <= _TOLERANCE)
