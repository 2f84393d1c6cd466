"""Keeps the replicas of a rank's layers equal, as DistributedDataParallel does."""

from collections.abc import Collection

import torch
from torch import Tensor

from revpipe.cutting.weights import Weights
from revpipe.distributed.mesh import Mesh

BUCKET_BYTES = 25 * 2**20


class Replicas:
    def __init__(self, mesh: Mesh, weights: Weights) -> None:
        self._mesh, self._weights, self._group = mesh, weights, mesh.replica_group()
        for usage in weights.own:  # all start from the first, whatever seeds the ranks had
            self._copy_first(weights[usage])

    def _copy_first(self, tensor: Tensor) -> None:
        self._mesh.broadcast(tensor, self._mesh.rank_of(self._mesh.pp_rank, replica=0), self._group)

    def with_gradients(self) -> set[str]:
        """The parameters that this rank has a gradient to offer for."""
        if self._group is None:
            return set()
        return {
            name for name, parameter in self._weights.named(parameters=True) if parameter.grad is not None
        }

    def synchronise(self, names: Collection[str]) -> None:
        """Average those parameters' gradients, and take the first replica's buffers.

        The mean is of what earlier steps left in `.grad`, which is the same in all, and of this step's.
        """
        grads: dict[torch.dtype, list[Tensor]] = {}
        for name, parameter in self._weights.named(parameters=True):
            if name in names:
                grad = parameter.grad
                parameter.grad = torch.zeros_like(parameter) if grad is None else grad.to_dense()
                grads.setdefault(parameter.dtype, []).append(parameter.grad)
        for waiting in grads.values():
            self._average(waiting)
        for _, buffer in self._weights.named(parameters=False):
            self._copy_first(buffer)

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
