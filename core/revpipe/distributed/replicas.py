"""Keeps the replicas of a rank's layers equal, as DistributedDataParallel does."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from revpipe import shards
from revpipe.cutting.weights import Weights
from revpipe.distributed.gradients import added, broadcast, layout_of
from revpipe.distributed.mesh import Mesh

BUCKET_BYTES = 25 * 2**20


class GradientInventory(NamedTuple):
    """What a rank has after its passes."""

    gradients: dict[str, bool]  # whether each is sparse
    buffers: dict[str, tuple[tuple[int, ...], torch.dtype]]


class Replicas:
    def __init__(self, mesh: Mesh, weights: Weights) -> None:
        self._mesh, self._weights, self._group = mesh, weights, mesh.replica_group()
        for usage in weights.own:  # all start from the first, whatever seeds the ranks had
            self._copy_first(tensor := weights[usage])
            if not shards.is_sharded(tensor):
                mesh.broadcast(tensor, mesh.rank_of(mesh.pp_rank, tp_rank=0), mesh.tp_group)

    def _copy_first(self, tensor: Tensor) -> None:
        self._mesh.broadcast(tensor, self._mesh.rank_of(self._mesh.pp_rank, replica=0), self._group)

    def inventory(self) -> GradientInventory:
        if self._group is None:
            return GradientInventory({}, {})
        grads = ((name, parameter.grad) for name, parameter in self._weights.named(parameters=True))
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
        dense: dict[torch.dtype, list[Tensor]] = {}
        for name, parameter in self._weights.named(parameters=True):
            grad = parameter.grad
            if sparse.get(name):
                parameter.grad = self._sparse_mean(parameter)
            elif name in sparse:
                if grad is None or grad.is_sparse:
                    parameter.grad = torch.zeros_like(parameter) if grad is None else grad.to_dense()
                dense.setdefault(parameter.dtype, []).append(shards.local(parameter.grad))
        for waiting in dense.values():
            self._average(waiting)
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

    def _average(self, waiting: list[Tensor]) -> None:
        sizes, dtype = [grad.numel() for grad in waiting], waiting[0].dtype
        capacity = max(*sizes, min(sum(sizes), BUCKET_BYTES // dtype.itemsize))
        bucket = torch.empty(capacity, dtype=dtype, device=self._mesh.device)
        while waiting:
            views, used = [], 0
            while waiting and used + waiting[-1].numel() <= capacity:
                grad = waiting.pop()
                views.append((grad, bucket[used : used + grad.numel()].view(grad.shape).copy_(grad)))
                used += grad.numel()
            self._mesh.all_reduce(bucket[:used].div_(self._mesh.replicas), self._group, "transfer")
            for grad, view in views:
                grad.copy_(view)
