"""Tensors that several layers share, perhaps across ranks.

Sums are taken in an order that does not depend on the cut. So each layer that uses a tied parameter collects
its own gradient, and these parts are added in layer order when the step ends.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor

from revpipe.cutting.weights import Usage, Weights
from revpipe.distributed.mesh import Mesh
from revpipe.errors import ConfigError

# Beyond this many users a gradient each would make memory grow with depth, so there is one a rank.
MAX_ORDERED_USES = 4

Part = tuple[str, int]  # a parameter's name, and the layer that collects this part of its gradient
Scope = Callable[[], AbstractContextManager[None]]


class TiedWeights:
    def __init__(self, mesh: Mesh, weights: Weights) -> None:
        self._mesh, self._weights, self._owners = mesh, weights, weights.owners
        self._groups = {
            usage.name: mesh.pipeline_group(sorted({self._owners[index] for index in usage.layers}))
            for usage in weights.usages
            if len(usage.layers) > 1
        }
        tied = [usage for usage in weights.own if usage.name in self._groups]
        self._parameters = [usage for usage in tied if usage.is_parameter]
        self._split_buffers = [u for u in tied if not u.is_parameter and self._groups[u.name] is not None]
        self._parts: dict[Part, Tensor | None] = {}
        self._versions: list[tuple[int, int]] = []
        for usage in tied:  # all copies start from the first, whatever seeds the ranks had
            self._copy_from(usage.layers[0], usage, weights[usage])

    def _copy_from(self, layer: int, usage: Usage, tensor: Tensor) -> None:
        self._mesh.broadcast(tensor, self._mesh.rank_of(self._owners[layer]), self._groups[usage.name])

    def _collector(self, usage: Usage, layer: int) -> int:
        if len(usage.layers) <= MAX_ORDERED_USES:
            return layer
        return next(index for index in usage.layers if self._owners[index] == self._owners[layer])

    def scope(self, layer: int) -> Scope | None:
        """The context in which that layer's backward collects its own parts, if it has tied parameters."""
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

    def _buffer_versions(self) -> list[tuple[int, int]]:
        return [(id(self._weights[usage]), self._weights[usage]._version) for usage in self._split_buffers]

    def begin_step(self) -> None:
        self._parts.clear()
        self._versions = self._buffer_versions()

    def collected(self) -> set[Part]:
        """The parts that got a gradient on this rank."""
        for usage, before, now in zip(
            self._split_buffers, self._versions, self._buffer_versions(), strict=True
        ):
            if now != before:
                raise ConfigError(
                    f"the buffer {usage.name} changes in forward and is shared between ranks; move the cut"
                )
        return {part for part, grad in self._parts.items() if grad is not None}

    def add_up(self, collected: set[Part]) -> None:
        """Add to every copy's `.grad` the parts that the replica's ranks have collected."""
        for usage in self._parameters:
            parameter = self._weights[usage]
            for layer in usage.layers:
                if (usage.name, layer) in collected:
                    part = self._parts.pop((usage.name, layer), None)
                    part = torch.empty_like(parameter) if part is None else part.to_dense()
                    self._copy_from(layer, usage, part)
                    parameter.grad = part if parameter.grad is None else parameter.grad.add_(part)

    def equalise_gradients(self) -> None:
        for usage in self._parameters:
            if (grad := self._weights[usage].grad) is not None:
                self._copy_from(usage.layers[0], usage, grad)
