"""Keeps the replicas of a rank's layers equal, as DistributedDataParallel does."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from revpipe import shards
from revpipe.cutting.weights import Weights
from revpipe.distributed.buckets import Averaging, Bucket, Member, buckets_of
from revpipe.distributed.gradients import added, broadcast, layout_of
from revpipe.distributed.mesh import Mesh


class GradientInventory(NamedTuple):
    """What a rank has after its passes."""

    gradients: dict[str, bool]  # those that were not averaged during them, and whether each is sparse
    buffers: dict[str, tuple[tuple[int, ...], torch.dtype]]


class Replicas:
    def __init__(self, mesh: Mesh, weights: Weights) -> None:
        self._mesh, self._weights, self._group = mesh, weights, mesh.replica_group()
        self._buckets: list[Bucket] = []
        self._made_for: object = None  # the parameters that those were made for
        for usage in weights.own:  # all start from the first, whatever seeds the ranks had
            self._copy_first(tensor := weights[usage])
            if not shards.is_sharded(tensor):
                mesh.broadcast(tensor, mesh.rank_of(mesh.pp_rank, tp_rank=0), mesh.tp_group)

    def _copy_first(self, tensor: Tensor) -> None:
        self._mesh.broadcast(tensor, self._mesh.rank_of(self._mesh.pp_rank, replica=0), self._group)

    def frozen_pattern(self) -> int:
        """Return a number that is the same in two replicas if they train the same parameters."""
        return hash(tuple([own.requires_grad for own in self._weights.parameters])) if self._group else 0

    def averaging(self) -> Averaging:
        """Return one for the gradients that are complete when the backward pass has left their layer."""
        parameters = self._weights.parameters
        present = [(id(own), own.requires_grad, own.dtype, own.is_contiguous()) for own in parameters]
        if present != self._made_for:
            self._buckets, self._made_for = buckets_of(self._early_members()), present
        return Averaging(self._mesh, self._group, self._buckets)

    def _early_members(self) -> Iterator[Member]:
        for usage in self._weights.own:
            parameter, module = self._weights[usage], self._weights.module_of(usage)
            if not usage.is_parameter or parameter is None or not parameter.requires_grad:
                continue
            is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
            if len(usage.layers) == 1 and not is_sparse and parameter.device == self._mesh.device:
                yield Member(usage.name, parameter, usage.layers[0])

    def inventory(self) -> GradientInventory:
        if self._group is None:
            return GradientInventory({}, {})
        grads = zip(self._weights.names, (own.grad for own in self._weights.parameters), strict=True)
        return GradientInventory(
            {name: grad.is_sparse for name, grad in grads if grad is not None},
            {
                name: (tuple(buffer.shape), buffer.dtype)
                for name, buffer in self._weights.named(parameters=False)
            },
        )

    def synchronise(
        self, gradients: Iterable[tuple[str, bool]], inventories: Sequence[GradientInventory]
    ) -> None:
        """Average those gradients, and take the first replica's buffers. `inventories` are each replica's.

        The mean is of what earlier steps left in `.grad`, which is the same in all, and of this step's.
        """
        sparse: dict[str, bool] = {}
        for name, is_sparse in gradients:
            sparse[name] = is_sparse and sparse.get(name, True)
        dense = []
        for usage in (usage for usage in self._weights.own if usage.name in sparse):
            parameter = self._weights[usage]
            if sparse[usage.name]:
                parameter.grad = self._sparse_mean(parameter)
                continue
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            dense.append(Member(usage.name, parameter, usage.layers[0]))
        averaging = Averaging(self._mesh, self._group, buckets_of(dense))
        averaging.finish()
        averaging.put_back()
        for name, buffer in self._weights.named(parameters=False):
            # A table that has grown in one replica goes with that replica's other attributes, and stays.
            if len({inventory.buffers.get(name) for inventory in inventories}) == 1:
                self._copy_first(buffer)

    def _sparse_mean(self, parameter: Tensor) -> Tensor | None:
        mesh, total = self._mesh, None
        own = None if parameter.grad is None else parameter.grad.coalesce()
        layouts = torch.zeros(mesh.replicas, 2, dtype=torch.int64, device=mesh.device)
        if own is not None:
            layouts[mesh.replica] = torch.tensor(layout_of(own))
        for replica, (dims, entries) in enumerate(mesh.all_reduce(layouts, self._group).tolist()):
            if dims:
                grad, source = own if replica == mesh.replica else None, mesh.rank_of(mesh.pp_rank, replica)
                total = added(total, broadcast(mesh, grad, (dims, entries), parameter, source, self._group))
        return None if total is None else total / mesh.replicas
