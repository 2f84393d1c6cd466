"""The gradient norm of the whole model."""

import torch
from torch import Tensor

from revpipe import shards
from revpipe.cutting.weights import Weights
from revpipe.distributed.mesh import Mesh


def grad_norm(mesh: Mesh, weights: Weights) -> Tensor:
    """Each parameter has its own entry in the sum over ranks, so the order of addition is fixed."""
    zero = torch.zeros((), dtype=torch.float64, device=mesh.device)
    norms = [zero]
    for usage in weights.usages:
        if usage.is_parameter:
            grad = weights[usage].grad if weights.leads(usage) else None
            norms.append(zero if grad is None else _norm(grad))
    return torch.linalg.vector_norm(mesh.all_reduce(torch.stack(norms), mesh.pipeline_group()))


def _norm(grad: Tensor) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(grad.dtype, torch.float32))
    return shards.whole(norm).double()
