"""The ranks as replicas × pipeline, and the process groups on which their tensors travel.

Rank r has the pipeline rank `r % pp_size` in replica `r // pp_size`.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from revpipe.choices import count
from revpipe.distributed.control import ControlPlane
from revpipe.distributed.launch import new_group
from revpipe.errors import ConfigError
from revpipe.tree import as_bytes

T = TypeVar("T")


class Mesh:
    """A group of one rank is None, and a collective on it does nothing."""

    def __init__(self, replicas: int, device: torch.device, timeout: float) -> None:
        started = dist.is_available() and dist.is_initialized()
        self.world, self.rank = (dist.get_world_size(), dist.get_rank()) if started else (1, 0)
        self.replicas = count("data_parallel", replicas)
        if self.world % self.replicas:
            raise ConfigError(f"data_parallel={replicas} does not divide the {self.world} ranks")
        self.pp_size = self.world // self.replicas
        self.replica, self.pp_rank = divmod(self.rank, self.pp_size)
        self.device = device
        self.nccl = started and device.type == "cuda" and "cuda:nccl" in dist.get_backend_config()
        self.control = ControlPlane(self.rank, self.world, timeout)
        self.watchdog = self.control.watchdog
        self._groups: dict[tuple[int, ...], Any] = {}

    def gather(self, item: T) -> list[T]:
        """Every rank's `item`, on every rank. Users have this as `pipe.mesh.gather`."""
        return self.control.gather(item)

    def rank_of(self, pp_rank: int, replica: int | None = None) -> int:
        return (self.replica if replica is None else replica) * self.pp_size + pp_rank

    def in_replica(self, gathered: Sequence[T]) -> Sequence[T]:
        """Of an item for each rank, those of this rank's replica."""
        return gathered[self.rank_of(0) : self.rank_of(self.pp_size)]

    def pipeline_group(self, pp_ranks: Sequence[int] | None = None) -> Any:
        """Those ranks of this replica, or all of them. Every rank must ask, in the same order."""
        members = range(self.pp_size) if pp_ranks is None else pp_ranks
        groups = [self._group([self.rank_of(p, r) for p in members]) for r in range(self.replicas)]
        return groups[self.replica]

    def replica_group(self) -> Any:
        """The ranks that hold copies of this one's layers. Every rank must ask, in the same order."""
        groups = [
            self._group([self.rank_of(p, r) for r in range(self.replicas)]) for p in range(self.pp_size)
        ]
        return groups[self.pp_rank]

    def _group(self, ranks: list[int]) -> Any:
        if len(ranks) == 1:
            return None
        if len(ranks) == self.world and not self.nccl:
            return self.control.group
        if (key := tuple(ranks)) not in self._groups:
            # NCCL's own watchdog aborts the process, so it must not fire before a culprit is named.
            timeout = self.control.timeout + timedelta(seconds=8 if self.nccl else 0)
            with self.watchdog.waiting_for():
                group = new_group(ranks, timeout, "nccl" if self.nccl else "gloo")
                if self.rank in ranks and self.nccl:  # NCCL needs a collective before point-to-point calls
                    dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            if self.rank in ranks and not self.nccl:
                self.watchdog.gloo_groups.append(group)
            self._groups[key] = group if self.rank in ranks else None
        return self._groups[key]

    def broadcast(self, tensor: Tensor, source: int, group: Any) -> None:
        constant = tensor.layout != torch.strided and not tensor.requires_grad  # such as a graph's edges
        if group is not None and tensor.numel() and not constant:
            dense = tensor.detach().contiguous()
            with self.watchdog.waiting_for():
                dist.broadcast(as_bytes(dense), source, group)
            if dense.data_ptr() != tensor.data_ptr():
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # it may be expanded
                tensor.detach()[once].copy_(dense[once])

    def all_reduce(self, tensor: Tensor, group: Any, kind: str = "wait") -> Tensor:
        if group is not None:
            with self.watchdog.waiting_for(kind=kind):
                dist.all_reduce(tensor, group=group)
        return tensor
