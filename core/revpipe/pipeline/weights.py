"""A rank's parameters and buffers, and everything about them that involves other ranks.

Sums are taken in an order that does not depend on the cut. So each layer that uses a shared
parameter collects its own gradient, and these are added in layer order when the step ends.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from revpipe.errors import ConfigError
from revpipe.pipeline.frames import as_bytes
from revpipe.pipeline.graph import Scope
from revpipe.pipeline.layers import Layer, Usage, holder
from revpipe.pipeline.mesh import Mesh

BUCKET_BYTES = 25 * 2**20
# Beyond this many users a gradient each would make memory grow with depth, so there is one a rank.
MAX_ORDERED_USES = 4


class Weights:
    def __init__(
        self, mesh: Mesh, usages: list[Usage], layers: dict[int, Layer], places: Sequence[int]
    ) -> None:
        """`layers` are this rank's, and `places[i]` is where layer i lives."""
        self._mesh, self.usages, self._places = mesh, usages, places
        self._holders = {
            usage.name: holder(layers, usage, own[0])
            for usage in usages
            if (own := [index for index in usage.layers if index in layers])
        }
        self._own = [usage for usage in usages if usage.name in self._holders]
        self._replica_group = mesh.among_replicas()
        self._pipeline_group = mesh.among_places(range(mesh.ranks))
        self._groups = {u.name: mesh.among_places(self._homes(u)) for u in usages if len(u.layers) > 1}
        self._shared = [usage for usage in self._own if usage.is_parameter and len(usage.layers) > 1]
        self._parts: dict[tuple[str, int], Tensor | None] = {}
        self._gradless: list[Usage] = []  # when the step began
        self._versions: dict[str, tuple[int, int]] = {}
        self._align()

    def __getitem__(self, usage: Usage) -> Tensor:
        return getattr(*self._holders[usage.name])  # a module may replace a buffer at any time

    def named(self, parameters: bool) -> Iterator[tuple[str, Tensor]]:
        return ((usage.name, self[usage]) for usage in self._own if usage.is_parameter == parameters)

    def own(self) -> list[Usage]:
        return self._own

    def leads(self, usage: Usage) -> bool:
        """Whether this is the one place of its replica that speaks for the tensor."""
        return self._places[usage.layers[0]] == self._mesh.place

    def _homes(self, usage: Usage) -> list[int]:
        return sorted({self._places[index] for index in usage.layers})

    def _broadcast(self, tensor: Tensor, source: int, group: dist.ProcessGroup | None) -> None:
        if group is not None and tensor.numel():
            dense = tensor.detach().contiguous()
            with self._mesh.waiting_for():
                dist.broadcast(as_bytes(dense), source, group)
            if dense.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(dense)

    def _align(self) -> None:
        """Start all copies of a tensor from the first, whatever seeds the ranks had."""
        mesh = self._mesh
        for usage in self._own:
            self._broadcast(self[usage], mesh.rank_of(mesh.place, replica=0), self._replica_group)
        for usage in self._own:
            self._broadcast(
                self[usage], mesh.rank_of(self._places[usage.layers[0]]), self._groups.get(usage.name)
            )

    def _slot(self, usage: Usage, layer: int) -> int:
        if len(usage.layers) <= MAX_ORDERED_USES:
            return layer
        return next(index for index in usage.layers if self._places[index] == self._places[layer])

    def scope(self, layer: int) -> Scope:
        """The context for that layer's backward."""
        shared = [(usage, self._slot(usage, layer)) for usage in self._shared if layer in usage.layers]
        return partial(self._collecting, shared) if shared else nullcontext

    @contextmanager
    def _collecting(self, shared: list[tuple[Usage, int]]) -> Iterator[None]:
        def swap() -> None:
            for usage, slot in shared:
                self._parts[usage.name, slot], self[usage].grad = (
                    self[usage].grad,
                    self._parts.get((usage.name, slot)),
                )

        swap()
        try:
            yield
        finally:
            swap()

    def _split_buffers(self) -> dict[str, tuple[int, int]]:
        split = (usage for usage in self._own if not usage.is_parameter and self._groups.get(usage.name))
        return {usage.name: (id(self[usage]), self[usage]._version) for usage in split}

    def begin_step(self) -> None:
        self._parts.clear()
        self._gradless = [usage for usage in self._own if usage.is_parameter and self[usage].grad is None]
        self._versions = self._split_buffers()

    def touched(self) -> tuple[set[tuple[str, int]], set[str]]:
        """The parts of shared gradients, and with replicas the parameters, that have a gradient here."""
        for name, version in self._split_buffers().items():
            if version != self._versions[name]:
                raise ConfigError(
                    f"the buffer {name} changes in forward and is shared between ranks; move the cut"
                )
        parts = {key for key, part in self._parts.items() if part is not None}
        names = {n for n, p in self.named(True) if p.grad is not None} if self._replica_group else set()
        return parts, names

    def finish_step(self, touched: Sequence[tuple[set[tuple[str, int]], set[str]]]) -> None:
        """Complete the gradients, given every rank's `touched()`."""
        mesh = self._mesh
        parts = set().union(*(touched[mesh.rank_of(place)][0] for place in range(mesh.ranks)))
        for usage in self._shared:
            parameter = self[usage]
            for slot in usage.layers:
                if (usage.name, slot) in parts:
                    part = self._parts.pop((usage.name, slot), None)
                    part = torch.empty_like(parameter) if part is None else part.to_dense()
                    self._broadcast(part, mesh.rank_of(self._places[slot]), self._groups[usage.name])
                    parameter.grad = part if parameter.grad is None else parameter.grad.add_(part)
        if self._replica_group:
            wanted = {name for parts, names in touched for name in (*names, *(name for name, _ in parts))}
            self._average([usage for usage in self._own if usage.name in wanted])
            for _, buffer in self.named(False):  # as DistributedDataParallel does
                self._broadcast(buffer, mesh.rank_of(mesh.place, replica=0), self._replica_group)

    def forget_before(self, layer: int) -> None:
        """No gradient came through that layer. Those before it got zeros, which weight decay would act on."""
        for usage in self._gradless:
            if max(usage.layers) < layer:
                self[usage].grad = None

    def _average(self, usages: list[Usage]) -> None:
        """The mean over replicas, of what earlier steps left in `.grad` (the same in all) and of this one."""
        grads: dict[torch.dtype, list[Tensor]] = {}
        for usage in usages:
            parameter = self[usage]
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            )
            grads.setdefault(parameter.dtype, []).append(parameter.grad)
        for dtype, waiting in grads.items():
            sizes = [grad.numel() for grad in waiting]
            capacity = max(*sizes, min(sum(sizes), BUCKET_BYTES // dtype.itemsize))
            bucket = torch.empty(capacity, dtype=dtype, device=self._mesh.device)
            while waiting:
                views, used = [], 0
                while waiting and used + waiting[-1].numel() <= capacity:
                    grad = waiting.pop()
                    views.append((grad, bucket[used : used + grad.numel()].view(grad.shape).copy_(grad)))
                    used += grad.numel()
                with self._mesh.waiting_for(span="transfer"):
                    dist.all_reduce(bucket[:used].div_(self._mesh.replicas), group=self._replica_group)
                for grad, view in views:
                    grad.copy_(view)
        if self._mesh.replicas > 2:  # the sum's order follows the place in the bucket, so copies may differ
            for usage in self._shared:
                if (mean := self[usage].grad) is not None:
                    source = self._mesh.rank_of(self._places[usage.layers[0]])
                    self._broadcast(mean, source, self._groups[usage.name])

    def sum_over_pipeline(self, tensor: Tensor) -> Tensor:
        if self._pipeline_group is not None:
            with self._mesh.waiting_for():
                dist.all_reduce(tensor, group=self._pipeline_group)
        return tensor

    def grad_norm(self) -> Tensor:
        """The whole model's. Each parameter has its own entry, so the sum's order is fixed."""
        zero = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        norms = [zero]
        for usage in self.usages:
            if usage.is_parameter:
                grad = self[usage].grad if self.leads(usage) else None
                norms.append(zero if grad is None else _norm(grad))
        return torch.linalg.vector_norm(self.sum_over_pipeline(torch.stack(norms)))


def _norm(grad: Tensor) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(grad.dtype, torch.float32)).double()
