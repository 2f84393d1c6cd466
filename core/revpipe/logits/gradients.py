"""Collects the gradients of a head's inputs, chunk by chunk."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from revpipe import _torch

_TRANSPOSES = ("TBackward0", "TransposeBackward0", "PermuteBackward0")
_SLICES = 16  # in which a weight's gradient is added if it has another type than the logits


class Gradients:
    """A weight that is one of the parameters in `direct` gets its gradient in `.grad` at once."""

    def __init__(self, direct: Collection[Tensor]) -> None:
        self._direct = direct
        self.sums: dict[Tensor, Tensor] = {}

    def _sum_of(self, source: Tensor) -> Tensor:
        if source not in self.sums:
            self.sums[source] = torch.zeros_like(source, memory_format=torch.contiguous_format)
        return self.sums[source]

    def watch(self, source: Tensor, part: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return `part`, which is those rows of `source` or all of it, and collect its gradient."""
        if source.requires_grad:
            part.requires_grad_().register_hook(partial(self._add, source, rows))
        return part

    def _add(self, source: Tensor, rows: Tensor | None, grad: Tensor) -> None:
        total = self._sum_of(source)
        if rows is None:
            total.add_(grad)
        else:
            total.view(-1, total.shape[-1]).index_add_(0, rows, grad)

    def watch_product(self, weight: Tensor, inputs: Tensor, output: Tensor) -> None:
        """Collect the gradient of `weight`, where `output` is `inputs @ weight.T`."""
        if weight.requires_grad:
            output.requires_grad_().register_hook(partial(self._add_product, weight, inputs.detach()))

    def _add_product(self, weight: Tensor, inputs: Tensor, grad: Tensor) -> None:
        total, inputs = self._weight_sum(weight), inputs.to(grad.dtype)
        if total.dtype == grad.dtype:
            total.addmm_(grad.T, inputs)
        else:
            for part, own in zip(total.chunk(_SLICES), grad.T.chunk(_SLICES), strict=True):
                part.add_(own @ inputs)

    def _weight_sum(self, weight: Tensor) -> Tensor:
        parameter = _parameter_behind(weight)
        if parameter is None or parameter not in self._direct:
            return self._sum_of(weight)
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        is_upright = (weight.shape, weight.stride()) == (parameter.shape, parameter.stride())
        return parameter.grad if is_upright else parameter.grad.T


def _parameter_behind(weight: Tensor) -> Tensor | None:
    """`weight` is the product's own alias. Return the leaf that it stands for, or is the transpose of."""
    assert weight.grad_fn
    node = weight.grad_fn.next_functions[0][0]
    while node is not None and node.name() in _TRANSPOSES:
        node = node.next_functions[0][0]
    return _torch.leaf_of(node)
