"""The gradient norm of the whole model, and scaling gradients, in a few launches for all parameters."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from revpipe import _torch, shards
from revpipe.cutting.weights import Weights
from revpipe.distributed.mesh import Mesh
from revpipe.fingerprints import is_dense


def grad_norm(mesh: Mesh, weights: Weights) -> Tensor:
    """Return the whole model's norm. Each parameter has its own entry in the sum, so the order is fixed."""
    usages = [usage for usage in weights.usages if usage.is_parameter]
    grads = [weights[usage].grad if weights.leads(usage) else None for usage in usages]
    norms = [torch.zeros((), dtype=torch.float64, device=mesh.device)] * (1 + len(grads))
    for (dtype, is_plain), places in _alike(grads).items():
        own: list[Any] = [grads[place] for place in places]
        wide = torch.promote_types(dtype, torch.float32)
        found = _torch.norm_each(own, 2, wide) if is_plain else [_norm(grad, wide) for grad in own]
        for place, norm in zip(places, torch.stack(found).double().unbind(), strict=True):
            norms[1 + place] = norm
    return torch.linalg.vector_norm(mesh.all_reduce(torch.stack(norms), mesh.pipeline_group()))


def _norm(grad: Tensor, dtype: torch.dtype) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    return shards.whole(torch.linalg.vector_norm(values, dtype=dtype))


def multiply_gradients(parameters: Iterable[Tensor], factor: Tensor) -> None:
    grads = [shards.local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    for (dtype, _), places in _alike(grads).items():
        # One kernel serves all of them only if the factor has their type.
        own = factor.to(dtype) if dtype == torch.float32 else factor
        _torch.multiply_each([grads[place] for place in places], own)


def divide_gradients(parameters: Iterable[Tensor], divisor: float) -> None:
    grads = [shards.local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    for places in _alike(grads).values():
        _torch.divide_each([grads[place] for place in places], divisor)


def _alike(grads: Iterable[Tensor | None]) -> dict[tuple[torch.dtype, bool], list[int]]:
    """Group the gradients' places by their type, and by whether they are plain dense tensors."""
    places = defaultdict(list)
    for place, grad in enumerate(grads):
        if grad is not None:
            places[grad.dtype, is_dense(grad)].append(place)
    return places
