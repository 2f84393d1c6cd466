"""Tensors that several layers share, perhaps across ranks.

Sums are taken in an order that does not depend on the cut. So each layer that uses a tied parameter collects
its own gradient, and these parts are added in layer order when the step ends.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from revpipe.cutting.stage import Scope
from revpipe.cutting.weights import Usage, Weights
from revpipe.distributed.gradients import SparseLayout, added, broadcast, layout_of
from revpipe.distributed.mesh import Mesh

# Beyond this many users a gradient each would make memory grow with depth, so there is one a rank.
MAX_ORDERED_USES = 4

Contribution = tuple[str, int]  # a parameter's name, and the layer that collects this part of its gradient


class TiedWeights:
    def __init__(self, mesh: Mesh, weights: Weights) -> None:
        self._mesh, self._weights, self._owners = mesh, weights, weights.owners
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

    def _copy_from(self, layer: int, usage: Usage, tensor: Tensor) -> None:
        self._mesh.broadcast(tensor, self._mesh.rank_of(self._owners[layer]), self._groups[usage.name])

    def _collector(self, usage: Usage, layer: int) -> int:
        if len(usage.layers) <= MAX_ORDERED_USES:
            return layer
        return next(index for index in usage.layers if self._owners[index] == self._owners[layer])

    def scope(self, layer: int) -> Scope | None:
        """Return the context in which that layer's backward collects its parts of tied gradients."""
        used = [(usage, self._collector(usage, layer)) for usage in self._parameters if layer in usage.layers]
        return partial(self._collecting, used) if used else None

    @contextmanager
    def _collecting(self, used: list[tuple[Usage, int]]) -> Iterator[None]:
        def swap() -> None:
            for usage, collector in used:
                parameter, part = self._weights[usage], (usage.name, collector)
                self._parts[part], parameter.grad = parameter.grad, self._parts.get(part)

        swap()
        try:
            yield
        finally:
            swap()

    @contextmanager
    def catching_strays(self) -> Iterator[None]:
        """Wrap a step's passes.

        A gradient from outside a parameter's layers is collected as one more part.
        """
        self._parts.clear()
        split = [usage for usage in self._parameters if self._groups[usage.name] is not None]
        with self._collecting([(usage, _stray(self._mesh.pp_rank)) for usage in split]):
            yield

    def collected(self) -> dict[Contribution, SparseLayout]:
        """Return the parts that got a gradient on this rank."""
        return {part: layout_of(grad) for part, grad in self._parts.items() if grad is not None}

    def add_up(self, collected: Mapping[Contribution, SparseLayout]) -> None:
        """Add to every copy's `.grad` the parts that the replica's ranks have collected."""
        for usage in self._parameters:
            parameter, group = self._weights[usage], self._groups[usage.name]
            collectors = [(layer, self._owners[layer]) for layer in usage.layers]
            for collector, rank in collectors + [
                (_stray(rank), rank) for rank in self._weights.ranks_of(usage)
            ]:
                if (key := (usage.name, collector)) in collected:
                    own, source = self._parts.pop(key, None), self._mesh.rank_of(rank)
                    part = broadcast(self._mesh, own, collected[key], parameter, source, group)
                    parameter.grad = added(parameter.grad, part)

    def equalise_gradients(self) -> None:
        for usage in self._parameters:
            if (grad := self._weights[usage].grad) is not None and not grad.is_sparse:
                self._copy_from(usage.layers[0], usage, grad)


def _stray(pp_rank: int) -> int:
    """Return what stands for that rank's stray gradients in a Contribution, in place of a layer."""
    return -1 - pp_rank
