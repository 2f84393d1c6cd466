"""Checks at the end of each step that a tensor which several ranks use has one value on all of them.

Copies diverge when a forward pass writes to one, or when optimizers differ. The ranks compare checksums,
which travel with the step's loss.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from revpipe.checks.check import Check, Values
from revpipe.cutting.weights import Weights
from revpipe.distributed.mesh import Mesh
from revpipe.fingerprints import checksum, distance, is_dense, projection
from revpipe.streams.kernels import backend, eager


class Checksums(NamedTuple):
    """One rank sends these to the others."""

    own: dict[str, float]
    moved: list[str]  # those that should have stayed as they were


class EqualCopies(Check):
    def __init__(self, mesh: Mesh, weights: Weights) -> None:
        self._mesh, self._weights = mesh, weights
        self._split = [usage for usage in weights.own if len(weights.ranks_of(usage)) > 1]
        self._has_replicas = mesh.world > mesh.pp_size
        self._before: dict[str, Tensor] = {}
        self._known: dict[str, float] = {}  # the checksums that need not be read from a device

    def _constants(self) -> dict[str, Tensor]:
        """Shared state that moves on two ranks, even alike, does not move as it would in one process."""
        frozen = [usage for usage in self._split if not getattr(self._weights[usage], "requires_grad", False)]
        return _checksums({usage.name: self._weights[usage] for usage in frozen})

    def begin(self) -> None:
        self._before = self._constants()

    def wanted(self) -> dict[tuple[str, str], list[Tensor]]:
        if self._has_replicas:
            compared = dict(zip(self._weights.names, self._weights.parameters, strict=True))
        else:
            compared = {usage.name: self._weights[usage] for usage in self._split if usage.is_parameter}
        self._known = _checksums_on_host(compared)
        others = _checksums({name: own for name, own in compared.items() if name not in self._known})
        groups = {"own": others, "before": self._before, "after": self._constants()}
        return {(group, name): [value] for group, own in groups.items() for name, value in own.items()}

    def collect(self, values: Values) -> Checksums:
        own = {name: value[0][0] for (group, name), value in values.items() if group == "own"}
        moved = [name for name in self._before if values["before", name] != values.get(("after", name))]
        return Checksums(self._known | own, moved)

    def verdict(self, everyone: Sequence[Checksums]) -> str | None:
        """Only where checksums differ does this take more messages."""
        if moved := [name for found in everyone for name in found.moved]:
            return f"{moved[0]} changes in forward and is shared between ranks; move the cut"
        first: dict[str, float] = {}
        diverged = {
            n for found in everyone for n, own in found.own.items() if first.setdefault(n, own) != own
        }
        return self._handle_diverged(diverged) if diverged else None

    def _handle_diverged(self, names: set[str]) -> str | None:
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


def _checksums(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: checksum(own) for name, own in tensors.items() if own is not None and is_dense(own)}


def _checksums_on_host(tensors: Mapping[str, Tensor | None]) -> dict[str, float]:
    """Return those that a kernel of ours can take. It gives the same sums as `checksum`, in half the time."""
    on_host = {name: own for name, own in tensors.items() if own is not None and own.is_cpu}
    if not on_host or (kernels := backend("cpu")) is eager:
        return {}
    return {
        name: kernels.word_sum(own.data_ptr(), own.numel())
        for name, own in on_host.items()
        if own.dtype == torch.float32 and is_dense(own) and own.is_contiguous() and own.numel()
    }


def _projected(tensor: Tensor) -> tuple[Tensor, float]:
    """Return the tensor's projection, and the distance that rounding explains."""
    if tensor.is_floating_point() and tensor.itemsize < 4:
        return projection(tensor.float()).cpu(), torch.finfo(tensor.dtype).eps / 2
    return (sums := projection(tensor).cpu()), 4 * torch.finfo(sums.dtype).eps
