"""Sends a gradient as it is, dense or sparse."""

from typing import Any

import torch
from torch import Tensor

from revpipe import _torch
from revpipe.distributed.mesh import Mesh

SparseLayout = tuple[int, int] | None  # of a sparse gradient, its sparse dimensions and its number of entries


def layout_of(grad: Tensor) -> SparseLayout:
    return (grad.sparse_dim(), len(_torch.sparse_entries(grad)[1])) if grad.is_sparse else None


def broadcast(
    mesh: Mesh, grad: Tensor | None, layout: SparseLayout, like: Tensor, source: int, group: Any
) -> Tensor:
    """Return the gradient of the parameter `like` on the rank `source`, which alone passes its `grad`."""
    if layout is None:
        grad = torch.empty_like(like) if grad is None else grad
        mesh.broadcast(grad, source, group)
        return grad
    if grad is None:
        indices = like.new_empty(layout, dtype=torch.int64)
        values = like.new_empty((layout[1], *like.shape[layout[0] :]))
    else:
        indices, values = _torch.sparse_entries(grad)
    for part in (indices, values):
        mesh.broadcast(part, source, group)
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def added(total: Tensor | None, part: Tensor) -> Tensor:
    """Add as autograd does, so that the sum is sparse only if both are. `total` may be overwritten."""
    if total is None:
        return part
    if total.is_sparse:
        return (total + part).coalesce() if part.is_sparse else part + total
    return total.add_(part)
