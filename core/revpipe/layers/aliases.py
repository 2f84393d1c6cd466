"""A layer's outputs that share memory, as in `return y, y`.

The next layer gets each as a tensor of its own, so a write to one would not show in the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe._torch import version
from revpipe.errors import ConfigError
from revpipe.fingerprints import is_dense

Layout = tuple[tuple[int, ...], tuple[int, ...], int]


@dataclass(frozen=True)
class Aliased:
    """It stands in place of the skeleton of such outputs."""

    skeleton: Any
    numbers: tuple[int, ...]  # of those tensors
    layer: str


def plain(skeleton: Any) -> Any:
    return skeleton.skeleton if isinstance(skeleton, Aliased) else skeleton


class Inputs:
    """It notes those of a layer's inputs that are aliases, before the layer runs."""

    def __init__(self, tensors: Sequence[Tensor], skeleton: Any) -> None:
        is_aliased = isinstance(skeleton, Aliased)
        self._tensors = [tensors[number] for number in skeleton.numbers] if is_aliased else []
        self._maker, self._versions = is_aliased and skeleton.layer, list(map(version, self._tensors))

    def marked(self, layer: str, outputs: Sequence[Tensor], skeleton: Any) -> Any:
        """Check that the layer has left them alone, and return the skeleton for its outputs."""
        if list(map(version, self._tensors)) != self._versions:
            raise ConfigError(
                f"layer {layer} changes one of its inputs in place, which shares memory with another from "
                f"layer {self._maker}; return a clone there, or switch off inplace here"
            )
        if len(outputs) < 2:
            return skeleton
        passed_on = set(map(tree.storage_id, self._tensors))
        dense = [
            (number, tensor) for number, tensor in enumerate(outputs) if is_dense(tensor) and tensor.numel()
        ]
        numbers = {
            number
            for (m, one), (n, other) in combinations(dense, 2)
            if {tree.storage_id(one), tree.storage_id(other)} <= passed_on or _overlap(one, other)
            for number in (m, n)
        }
        return Aliased(skeleton, tuple(sorted(numbers)), self._maker or layer) if numbers else skeleton


def _overlap(one: Tensor, other: Tensor) -> bool:
    if tree.storage_id(one) != tree.storage_id(other):
        return False
    layouts = ((tuple(own.shape), own.stride(), int(own.storage_offset())) for own in (one, other))
    return one.dtype != other.dtype or _share_elements(
        *layouts, one.untyped_storage().nbytes() // one.itemsize
    )


@lru_cache(maxsize=64)
def _share_elements(one: Layout, other: Layout, size: int) -> bool:
    if one == other:
        return True
    used = torch.zeros(size, dtype=torch.bool, device="cpu")
    used.as_strided(*one).fill_(True)
    return bool(used.as_strided(*other).any())
