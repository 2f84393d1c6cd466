"""Tries whether the model's last layer treats positions independently, as ChunkedCrossEntropy needs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from revpipe.fingerprints import distance
from revpipe.layers.context import Criterion, as_it_is
from revpipe.layers.random_state import random_state_kept

MIXES_POSITIONS = (
    "the model's last layer mixes positions or samples, so ChunkedCrossEntropy cannot run it on a few at a "
    "time; move that part into a layer of its own before it, or use torch's cross_entropy"
)


class HeadTrial(Criterion):
    """A criterion for a dry run."""

    mixes = False

    def __call__(self, head: Callable[[Any], Any], value: Any) -> list[Tensor]:
        if head is as_it_is:  # `revpipe.logits` runs such a model's head in chunks only where that is right
            return []

        def logits(hidden: Tensor) -> Tensor:
            with random_state_kept(hidden.device), torch.no_grad():  # dropout then takes the same elements
                return head(hidden.clone(memory_format=torch.contiguous_format)).flatten(0, -2)  # type: ignore[no-any-return]

        whole = value.detach()[tuple(slice(4) for _ in value.shape[:-1])]
        rows = whole.flatten(0, -2)
        expected, half = logits(rows), len(rows) // 2
        tolerance = 5e-2 if expected.itemsize < 4 else 1e-4 if rows.is_cpu else 5e-3
        pairs = []
        for changed, kept in ((slice(half), slice(half, None)), (slice(half, None), slice(half))):
            other = rows.clone()
            other[changed] = other[changed] * -0.5 + rows.abs().mean()
            pairs.append((expected[kept], logits(other)[kept]))
        with suppress(RuntimeError, ValueError):  # it may take nothing but rows
            pairs.append((expected, logits(whole)))
        self.mixes = any(a.shape != b.shape or distance(a, b) > tolerance for a, b in pairs)
        return []
