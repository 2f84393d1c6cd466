"""How the microbatches' outputs make up the batch's.

An output either has *rows*, which are concatenated, or is *pooled* over its microbatch, as the loss that a
model computes itself is. Pooled outputs are weighted and added.
"""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from revpipe.errors import ConfigError
from revpipe.nests import Nest
from revpipe.runtime.batch import RAGGED
from revpipe.runtime.loss.lineage import Count, Lineage

Dims = dict[int, int]  # by an output's number, the dimension of its rows


class _Noting(Nest):
    """It also notes the numbers and strings, which no concatenation could join."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[Any] = []

    def flatten(self, value: Any) -> Any:
        if isinstance(value, Number | str | torch.Size):
            self.values.append(value)
        elif isinstance(value, np.ndarray):
            self.values.append(value.tobytes())
        return super().flatten(value)


class Output(NamedTuple):
    """What the model returned for one microbatch."""

    tensors: list[Tensor]
    skeleton: Any
    plain_values: tuple[Any, ...] = ()  # in the skeleton

    @staticmethod
    def of(value: Any) -> "Output":
        nest = _Noting()
        skeleton = nest.flatten(value)
        return Output(nest.tensors, skeleton, tuple(nest.values))

    def value(self) -> Any:
        return Nest(self.tensors).build(self.skeleton)

    def guessed_dims(self, size: int) -> Dims:
        """One value for one sample may as well be pooled."""
        tensors = enumerate(self.tensors)
        return {number: 0 for number, tensor in tensors if tensor.shape[:1] == (size,) and tensor.numel() > 1}


def measured_dims(apart: Sequence[Sequence[torch.Size]], together: Sequence[torch.Size]) -> Dims:
    """Find the rows from the outputs' shapes for two microbatches, and for both in one."""
    found = {}
    for number, (first, second, both) in enumerate(zip(*apart, together, strict=True)):
        if len(first) == len(second) == len(both):
            for dim in range(len(both)):
                rest = {(*shape[:dim], *shape[dim + 1 :]) for shape in (first, second, both)}
                if len(rest) == 1 and 0 < first[dim] + second[dim] == both[dim]:
                    found[number] = dim
    return found


def joined(outputs: Sequence[Output], dims: Dims, pooled: Mapping[int, Sequence[float]]) -> Output:
    """Return the batch's. Each output has rows in `dims`, or each microbatch's factor in `pooled`."""
    tensors = []
    for number, parts in enumerate(zip(*(output.tensors for output in outputs), strict=True)):
        if number in pooled:
            terms = [scaled(part, factor) for part, factor in zip(parts, pooled[number], strict=True)]
            tensors.append(torch.stack(terms).sum(0))
        elif len({part.movedim(dims[number], 0).shape[1:] for part in parts}) > 1:
            raise ConfigError(RAGGED)
        else:
            tensors.append(torch.cat(parts, dims[number]))
    return Output(tensors, outputs[0].skeleton)


def structure(tensors: Sequence[Tensor]) -> Lineage:
    """Return a lineage whose signature tells the outputs' numbers of dimensions."""
    return Lineage(
        tuple(Count(number, f"{tensor.dim()} dimensions", 0) for number, tensor in enumerate(tensors))
    )


def scaled(pooled: Tensor, factor: float) -> Tensor:
    """A mean over nothing is NaN, and so may its gradient be."""
    if not factor:
        return torch.zeros_like(pooled)
    return pooled if factor == 1 else pooled * factor
