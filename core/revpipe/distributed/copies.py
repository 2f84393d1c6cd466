"""Checks at the end of each step that a tensor which several ranks use has one value on all of them.

Copies part when a forward pass writes to one, or when optimizers differ. The ranks compare checksums, which
travel with the step's loss.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from revpipe.cutting.weights import Usage, Weights
from revpipe.distributed.mesh import Mesh
from revpipe.fingerprints import checksum, distance, is_dense, projection


class Checksums(NamedTuple):
    """One rank's."""

    own: dict[str, float]
    moved: list[str]  # those that should have stayed as they were


class Copies:
    def __init__(self, mesh: Mesh, weights: Weights) -> None:
        self._mesh, self._weights = mesh, weights
        self._split = [usage for usage in weights.own if len(weights.ranks_of(usage)) > 1]
        self._compared = [
            usage
            for usage in weights.own
            if usage.is_parameter and (mesh.world > mesh.pp_size or usage in self._split)
        ]
        self._before: dict[str, Tensor] = {}

    def _checksums(self, usages: Sequence[Usage]) -> dict[str, Tensor]:
        return _checksums({usage.name: self._weights[usage] for usage in usages})

    def _constants(self) -> dict[str, Tensor]:
        """Shared state that moves on two ranks, even alike, does not move as it would in one process."""
        return self._checksums(
            [u for u in self._split if not getattr(self._weights[u], "requires_grad", False)]
        )

    def begin_step(self) -> None:
        self._before = self._constants()

    def to_read(self) -> list[dict[str, Tensor]]:
        """What `Checksums` is made from."""
        return [self._checksums(self._compared), self._before, self._constants()]

    @staticmethod
    def summary(read: Sequence[dict[str, float]]) -> Checksums:
        own, before, after = read
        return Checksums(own, [name for name in before if before[name] != after.get(name)])

    def problem(self, everyone: Sequence[Checksums]) -> str | None:
        """The same on all ranks. Only where checksums differ does it take more messages."""
        for name in (name for found in everyone for name in found.moved):
            return f"{name} changes in forward and is shared between ranks; move the cut"
        first: dict[str, float] = {}
        parted = {n for found in everyone for n, own in found.own.items() if first.setdefault(n, own) != own}
        return self._parted(parted) if parted else None

    def _parted(self, names: set[str]) -> str | None:
        """Processors may round an optimizer's step differently. Such copies take the first one's values."""
        mesh, usages = self._mesh, [usage for usage in self._weights.usages if usage.name in names]
        own = {usage.name: self._weights[usage] for usage in usages if usage in self._weights.own}
        everyone = mesh.gather({name: _projected(tensor) for name, tensor in own.items()})
        for usage in usages:
            (first, values), *others = [
                (r, found[usage.name]) for r, found in enumerate(everyone) if usage.name in found
            ]
            for rank, other in others:
                if distance(values[0], other[0]) > values[1]:
                    return (
                        f"the copies of {usage.name} on ranks {first} and {rank} differ: a forward pass "
                        "changed one alone, or their optimizers differ; make such a change on all ranks "
                        "after the optimizer's step, keep a statistic in a buffer, and give all copies the "
                        "same options"
                    )
        for usage in usages:
            ranks = self._weights.ranks_of(usage)
            tied, replicas = mesh.pipeline_group(ranks), mesh.replica_group()
            if usage.name in own:
                mesh.broadcast(own[usage.name], mesh.rank_of(ranks[0]), tied)
                mesh.broadcast(own[usage.name], mesh.rank_of(mesh.pp_rank, replica=0), replicas)
                mesh.broadcast(own[usage.name], mesh.rank_of(mesh.pp_rank, tp_rank=0), mesh.tp_group)
        return None


def _projected(tensor: Tensor) -> tuple[Tensor, float]:
    """With the distance that rounding explains."""
    if tensor.is_floating_point() and tensor.itemsize < 4:
        return projection(tensor.float()).cpu(), torch.finfo(tensor.dtype).eps / 2
    return (sums := projection(tensor).cpu()), 4 * torch.finfo(sums.dtype).eps


def _checksums(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: checksum(t) for name, t in tensors.items() if t is not None and is_dense(t)}
