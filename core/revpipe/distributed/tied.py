"""Tensors that several layers share, perhaps across ranks.

Sums are taken in an order that does not depend on the cut. So each layer that uses a tied parameter collects
its own part of the gradient, and the parts are added in layer order when the step ends.

The first layer's part is `.grad` itself, with what earlier steps have left there. The other ranks' copies of
that are not needed, so each holds its rank's first part. A rank with one user thus has one gradient, and
a rank with two holds a second during the step.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from revpipe import shards
from revpipe.cutting.stage import Scope
from revpipe.cutting.weights import Usage, Weights
from revpipe.distributed.gradients import SparseLayout, added, broadcast, layout_of
from revpipe.distributed.mesh import Mesh

# Beyond this many users a gradient each would make memory grow with depth, so there is one a rank.
MAX_ORDERED_USES = 4
_SLICES, _SMALLEST_SLICE = 32, 2**18  # in which a dense gradient travels, and their fewest elements

Contribution = tuple[str, int]  # a parameter's name, and the layer that collects this part of its gradient


def collectors(usage: Usage, owners: Mapping[int, int] | list[int]) -> dict[int, int]:
    """Return for each layer that uses the parameter the one that collects its part of the gradient."""
    if len(usage.layers) <= MAX_ORDERED_USES:
        return {layer: layer for layer in usage.layers}
    firsts = {owners[layer]: layer for layer in reversed(usage.layers)}
    return {layer: firsts[owners[layer]] for layer in usage.layers}


class TiedWeights:
    def __init__(self, mesh: Mesh, weights: Weights) -> None:
        self._mesh, self._weights, self._owners = mesh, weights, list(weights.owners)
        self._groups = {
            usage.name: mesh.pipeline_group(weights.ranks_of(usage))
            for usage in weights.usages
            if len(usage.layers) > 1
        }
        tied = [usage for usage in weights.own if usage.name in self._groups]
        self._parameters = [usage for usage in tied if usage.is_parameter]
        self._parts: dict[Contribution, Tensor | None] = {}
        for usage in tied:  # all copies start from the first, whatever seeds the ranks had
            self._copy_from(usage.layers[0], usage, weights[usage])

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        return [(usage.name, self._weights[usage]) for usage in self._parameters]

    def _copy_from(self, layer: int, usage: Usage, tensor: Tensor) -> None:
        self._mesh.broadcast(tensor, self._mesh.rank_of(self._owners[layer]), self._groups[usage.name])

    def scope(self, layer: int) -> Scope | None:
        """Return the context in which that layer's backward collects its parts of tied gradients."""
        used = [
            (usage, collectors(usage, self._owners)[layer])
            for usage in self._parameters
            if layer in usage.layers
        ]
        return partial(self._collecting, used) if used else None

    @contextmanager
    def _collecting(self, used: list[tuple[Usage, int]]) -> Iterator[None]:
        def swap() -> None:
            for usage, collector in used:
                if collector != usage.layers[0]:
                    parameter, part = self._weights[usage], (usage.name, collector)
                    self._parts[part], parameter.grad = parameter.grad, self._parts.get(part)

        swap()
        try:
            yield
        finally:
            swap()

    @contextmanager
    def catching_strays(self) -> Iterator[None]:
        """Wrap a step's passes. Until `add_up`, only the first user's rank then has earlier steps' gradients.

        On the other ranks, a gradient from outside a parameter's layers is collected as one more part.
        """
        self._parts.clear()
        rank = self._mesh.pp_rank
        copies = [usage for usage in self._parameters if not self._weights.leads(usage)]
        for usage in copies:
            if (grad := self._weights[usage].grad) is not None and not grad.is_sparse:
                first = next(layer for layer in usage.layers if self._owners[layer] == rank)
                self._parts[usage.name, first] = grad.zero_()
        with self._collecting([(usage, _stray(rank)) for usage in copies]):
            yield

    def _own_parts(self) -> dict[Contribution, Tensor]:
        led = (usage for usage in self._parameters if self._weights.leads(usage))
        parts = {(usage.name, usage.layers[0]): self._weights[usage].grad for usage in led} | self._parts
        return {key: grad for key, grad in parts.items() if grad is not None}

    def collected(self) -> dict[Contribution, SparseLayout]:
        """Return the parts that got a gradient on this rank."""
        return {part: layout_of(grad) for part, grad in self._own_parts().items()}

    def add_up(self, collected: Mapping[Contribution, SparseLayout]) -> None:
        """Give every copy the sum of the parts that the replica's ranks have collected."""
        own, self._parts = self._own_parts(), {}
        for usage in self._parameters:
            parameter, group = self._weights[usage], self._groups[usage.name]
            ranks = {layer: self._owners[layer] for layer in usage.layers}
            ranks |= {_stray(rank): rank for rank in self._weights.ranks_of(usage)}
            parts = [
                (own.pop(key, None), collected[key], self._mesh.rank_of(rank))
                for collector, rank in ranks.items()
                if (key := (usage.name, collector)) in collected
            ]
            is_dense = not (any(layout for _, layout, _ in parts) or shards.is_sharded(parameter))
            if parts and is_dense and parameter.numel() > _SMALLEST_SLICE:
                parameter.grad = self._sum_in_slices(parameter, parts, group)
                continue
            total = None
            for part, layout, source in parts:
                total = added(total, broadcast(self._mesh, part, layout, parameter, source, group))
            if total is None or total.is_sparse or parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = total
            else:
                parameter.grad.copy_(total)  # it may be a view of the optimizer's own buffer

    def _sum_in_slices(
        self, parameter: Tensor, parts: list[tuple[Tensor | None, SparseLayout, int]], group: object
    ) -> Tensor:
        """The sum overwrites this rank's first part, so that no other part is ever here as a whole."""
        total = next((part for part, _, _ in parts if part is not None), None)
        total = torch.empty_like(parameter) if total is None else total
        rows = -(-len(total) // min(_SLICES, total.numel() // _SMALLEST_SLICE))
        for start in range(0, len(total), rows):
            place, running = slice(start, start + rows), None
            for part, _, source in parts:
                own = None if part is None else part[place]
                running = added(running, broadcast(self._mesh, own, None, total[place], source, group))
            assert running is not None
            total[place] = running
        return total

    def equalise_gradients(self) -> None:
        for usage in self._parameters:
            if (grad := self._weights[usage].grad) is not None and not grad.is_sparse:
                self._copy_from(usage.layers[0], usage, grad)


def _stray(pp_rank: int) -> int:
    """Return what stands for that rank's stray gradients in a Contribution, in place of a layer."""
    return -1 - pp_rank
