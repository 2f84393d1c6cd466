"""What a rank holds besides its activations, for any cut. The optimizer is taken to be torch's AdamW."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from revpipe import shards
from revpipe.cutting.model import LayeredModel
from revpipe.cutting.weights import holder, usages
from revpipe.distributed.buckets import bucket_bytes
from revpipe.distributed.tied import collectors

_MOMENTS = 2
_ALLOCATION = 512  # bytes to which a GPU rounds each tensor up


class Budget(NamedTuple):
    """The bytes that each rank may use."""

    activations: float = math.inf
    total: float = math.inf

    def doubled(self) -> "Budget":
        return Budget(2 * self.activations, 2 * self.total)


class Lasting(NamedTuple):
    """One rank's bytes."""

    weights: int = 0  # with the buffers
    trained: int = 0  # the weights that have a gradient
    tied: int = 0  # further gradients of weights that several of its layers use, during a step
    afterwards: int = 0  # what the optimizer's step needs, once the passes are over
    bucket: int = 0  # a second copy of some gradients, while the replicas average them

    @property
    def state(self) -> int:
        """The bytes of the weights, their gradients and the optimizer's state."""
        return self.weights + (1 + _MOMENTS) * self.trained

    def total(self, activations: int) -> int:
        return self.state + max(activations + self.bucket, self.afterwards)


class Footprint:
    def __init__(self, model: LayeredModel, replicas: int = 1, on_gpu: bool = False) -> None:
        self._replicas, self._on_gpu, self._depth = replicas, on_gpu, len(model.layers)
        found = usages(model)
        tensors = [getattr(*holder(model.layers[usage.layers[0]], usage)) for usage in found]
        unit = _ALLOCATION if on_gpu else 64
        sizes = [shards.local(tensor).shape.numel() * tensor.itemsize for tensor in tensors]
        self._sizes = np.array([-(-size // unit) * unit for size in sizes], np.int64)
        self._is_trained = np.array([tensor.requires_grad for tensor in tensors], bool)
        self._firsts = np.array([usage.layers[0] for usage in found], np.int64)
        self._shared = {place: usage for place, usage in enumerate(found) if len(usage.layers) > 1}

    def by_layer(self) -> np.ndarray:
        """Return each layer's state, as if it shared no weight."""
        states = self._sizes * (1 + (1 + _MOMENTS) * self._is_trained)
        found = np.bincount(self._firsts, states, self._depth)
        for place, usage in self._shared.items():
            found[list(usage.layers[1:])] += states[place]
        return found

    def by_rank(self, placement: Sequence[int], bounds: Sequence[int]) -> list[Lasting]:
        owners = np.repeat(placement, [end - start for start, end in pairwise(bounds)])
        ranks = range(max(placement) + 1)
        copies = np.zeros((len(ranks), len(self._sizes)), np.int64)  # each rank's gradients of each tensor
        copies[owners[self._firsts], np.arange(len(self._sizes))] = 1
        for place, usage in self._shared.items():
            collecting = set(collectors(usage, owners.tolist()).values())
            copies[:, place] = np.bincount(owners[list(collecting)], minlength=len(ranks))
        return list(map(self._lasting, copies))

    def _lasting(self, copies: np.ndarray) -> Lasting:
        is_trained = self._is_trained & (copies > 0)
        trained = self._sizes[is_trained]
        second, largest = np.sort(np.append(trained, [0, 0]))[-2:].tolist()
        # On a GPU, AdamW takes all square roots at once. On a CPU it goes from one parameter to the next.
        afterwards = trained.sum() if self._on_gpu else 2 * largest + second
        bucket = bucket_bytes(int(trained.sum())) if self._replicas > 1 else 0
        weights, tied = self._sizes[copies > 0].sum(), trained @ (copies[is_trained] - 1)
        return Lasting(int(weights), int(trained.sum()), int(tied), int(afterwards), bucket)
