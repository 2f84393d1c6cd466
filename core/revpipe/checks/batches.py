"""Checks that the ranks of a replica were given the same batch, by a digest of a few of its values."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from revpipe import tree
from revpipe.checks.check import Check, Values
from revpipe.distributed.mesh import Mesh
from revpipe.fingerprints import is_dense, sample

_MOST_SAMPLED = 4  # of an argument's tensors

Digest = tuple[float, ...]


class Digests(NamedTuple):
    arguments: dict[str, Digest]
    uses_targets: bool


class SameBatch(Check):
    """`arguments` are those that other ranks were given too. Later layers take the ones in `taken_later`."""

    def __init__(
        self, mesh: Mesh, arguments: Mapping[str, Any], taken_later: Collection[str], uses_targets: bool
    ) -> None:
        self._mesh, self._arguments = mesh, arguments
        self._taken_later, self._uses_targets = taken_later, uses_targets

    def wanted(self) -> dict[str, list[Tensor]]:
        found = {}
        for name, pieces in self._arguments.items():
            tensors = [tensor for tensor in tree.tensors_in(pieces) if is_dense(tensor)]
            found[name] = list(map(sample, tensors[:: math.ceil(len(tensors) / _MOST_SAMPLED) or 1]))
        return found

    def collect(self, values: Values) -> Digests:
        return Digests({name: _digest(own) for name, own in values.items()}, self._uses_targets)

    def verdict(self, everyone: Sequence[Digests]) -> str | None:
        for ranks in self._mesh.whole_replicas():
            if differing := self._differences({rank: everyone[rank] for rank in ranks}):
                name, (one, other) = next(iter(differing.items()))
                return (
                    f"ranks {one} and {other} were given different batches: their {name} differ, so inputs "
                    "would meet another batch's targets; seed the data alike on all ranks of a replica, or "
                    "pass None for what a rank does not use"
                )
        return None

    def _differences(self, replica: Mapping[int, Digests]) -> dict[str, tuple[int, int]]:
        """Return the arguments that differ where it matters, each with two ranks between which it does."""
        first: dict[str, int] = {}
        differing: dict[str, tuple[int, int]] = {}
        for rank, digests in replica.items():
            for name, own in digests.arguments.items():
                if _differ(replica[first.setdefault(name, rank)].arguments[name], own):
                    differing.setdefault(name, (first[name], rank))
        # Inputs that only the first layer takes may differ, as under augmentation, but targets may not.
        uses_targets = any(digests.uses_targets for digests in replica.values())
        has_same_targets = "targets" in first and "targets" not in differing
        if self._mesh.tp_size == 1 and (has_same_targets or not uses_targets):
            return {name: ranks for name, ranks in differing.items() if name in self._taken_later}
        return differing


def _digest(samples: Sequence[Sequence[float]]) -> Digest:
    """Return the values' mean, and a few weighted sums of what is left of them."""
    values = np.nan_to_num([value for own in samples for value in own] or [0.0], posinf=0, neginf=0)
    weights = np.sin(np.outer([1, 2**0.5, 3**0.5, 5**0.5], np.arange(1, len(values) + 1) ** 2))
    return float(values.mean()), *(weights @ (values - values.mean())).tolist()


def _differ(first: Sequence[float], second: Sequence[float]) -> bool:
    """Each rank may have computed its copy, and rounded in its own way."""
    spread = math.hypot(*first[1:])
    return math.dist(first, second) > 1e-2 * spread + 1e-5 * abs(first[0])
