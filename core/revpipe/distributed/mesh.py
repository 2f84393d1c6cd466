"""The ranks as replicas × tensor-parallel shards × pipeline, and the groups on which their tensors travel.

A *rank* here counts the processes that take part, in the default group's order. Without a DeviceMesh those
are all, and rank r has the pipeline rank `r % pp_size` in replica `r // pp_size`. Under tensor parallelism
each shard has a pipeline of its own. Those of one replica meet only in their modules' own collectives.

Only the ranks are taken from a DeviceMesh, and not its groups. Tied weights need groups that it lacks, and
after a failure the groups are closed, which must not happen to the user's.
"""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import product
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from revpipe import shards
from revpipe.choices import count
from revpipe.distributed import collectives
from revpipe.distributed.communicators import communicators
from revpipe.distributed.control import ControlPlane
from revpipe.distributed.launch import new_group
from revpipe.errors import ConfigError
from revpipe.tree import as_bytes

T = TypeVar("T")


class Mesh:
    """A group of one rank is None, and a collective on it does nothing."""

    def __init__(self, replicas: int, device: torch.device, timeout: float, device_mesh: Any = None) -> None:
        started, grid = dist.is_available() and dist.is_initialized(), grid_of(replicas, device_mesh)
        self.members: list[int] = sorted(grid.flatten().tolist())  # each rank's number in the default group
        self._grid: list[list[list[int]]] = grid.flatten().argsort().argsort().view(grid.shape).tolist()
        self.world, self.rank = len(self.members), self.members.index(dist.get_rank() if started else 0)
        self.replicas, self.tp_size, self.pp_size = grid.shape
        self.replica, self.tp_rank, self.pp_rank = (grid == self.members[self.rank]).nonzero()[0].tolist()
        self.device, self._started = device, started
        has_nccl = started and "cuda:nccl" in dist.get_backend_config()
        self.nccl = has_nccl and device.type == "cuda"
        self.control = ControlPlane(self.rank, self.members, timeout)
        self.watchdog = self.control.watchdog
        if has_nccl:
            self.control.agree({"use of NCCL": self.nccl})
        self._shared = communicators(self.control) if self.nccl else None
        self._groups: dict[tuple[int, ...], Any] = self._shared.groups if self._shared else {}
        self.tp_group = device_mesh.get_group("tp") if self.tp_size > 1 else None
        if self.tp_group and not self.nccl:
            self.watchdog.users_groups.append(self.tp_group)

    @property
    def position(self) -> int:
        """This rank's number if ranks were counted by replica, then by shard, and then along the pipeline."""
        return (self.replica * self.tp_size + self.tp_rank) * self.pp_size + self.pp_rank

    def gather(self, item: T) -> list[T]:
        """Return every rank's `item`, on every rank. Users have this as `pipe.mesh.gather`."""
        return self.control.gather(item)

    def rank_of(self, pp_rank: int, replica: int | None = None, tp_rank: int | None = None) -> int:
        pipelines = self._grid[self.replica if replica is None else replica]
        return pipelines[self.tp_rank if tp_rank is None else tp_rank][pp_rank]

    def pipelines(self) -> list[list[int]]:
        """Return the ranks of each pipeline, from its first to its last."""
        return [pipeline for replica in self._grid for pipeline in replica]

    def whole_replicas(self) -> list[list[int]]:
        """Return the ranks of each replica, with all its shards. They work on one batch."""
        return [[rank for pipeline in replica for rank in pipeline] for replica in self._grid]

    def in_replica(self, gathered: Sequence[T], replica: int | None = None) -> Sequence[T]:
        """From an item for each rank, pick those of this rank's pipeline, or of its like in that replica."""
        return [
            gathered[rank] for rank in self._grid[self.replica if replica is None else replica][self.tp_rank]
        ]

    def in_all_replicas(self, gathered: Sequence[T]) -> Sequence[T]:
        """Pick the items of this rank's pipeline in each replica in turn, which covers each sample once."""
        return [item for replica in range(self.replicas) for item in self.in_replica(gathered, replica)]

    def pipeline_group(self, pp_ranks: Sequence[int] | None = None) -> Any:
        """Return the group of those ranks of this pipeline, or of all. All must ask, in the same order."""
        members = range(self.pp_size) if pp_ranks is None else pp_ranks
        return self._own_among([[pipeline[p] for p in members] for pipeline in self.pipelines()])

    def link_groups(self, links: Iterable[tuple[int, int]]) -> dict[int, Any]:
        """Return the group on which this rank talks to each pipeline rank that it has a link with.

        On NCCL each link has a group of its own. A communicator gives every partner as few channels as its
        slowest gets, so one link between nodes would slow those within a node. Every rank must ask.
        """
        pairs = {(min(link), max(link)) for link in links if link[0] != link[1]}
        groups = {}
        # Every second pair comes first, so that the ranks connect side by side and not in a chain.
        for pair in sorted(pairs, key=lambda pair: (pair[0] % 2, pair)):
            group = self.pipeline_group(pair if self.nccl else None)
            if self.pp_rank in pair:
                groups[sum(pair) - self.pp_rank] = group
        return groups

    def replica_group(self) -> Any:
        """Return the group that holds copies of this rank's layers. All must ask, in the same order."""
        places = product(range(self.tp_size), range(self.pp_size))
        return self._own_among([[replica[t][p] for replica in self._grid] for t, p in places])

    def group_of_one(self) -> Any:
        """Return a real group of this rank alone, or None if no process group was started.

        No other need ask.
        """
        if self._started and (self.rank,) not in self._groups:
            backend = "nccl" if self.nccl else "gloo"
            self._groups[self.rank,] = new_group(
                [self.members[self.rank]], self.control.timeout, backend, True
            )
        return self._groups.get((self.rank,))

    def _own_among(self, groups: list[list[int]]) -> Any:
        return next(filter(None, [self._group(sorted(ranks)) for ranks in groups]), None)

    def _group(self, ranks: list[int]) -> Any:
        if len(ranks) == 1:
            return None
        if len(ranks) == self.world and not self.nccl:
            return self.control.group
        if self._shared:
            self.watchdog.failure = self._shared.failure
        if (key := tuple(ranks)) not in self._groups:
            # NCCL's own watchdog aborts the process, so it must not fire before a culprit is named.
            timeout = self.control.timeout + timedelta(seconds=8 if self.nccl else 0)
            with self.watchdog.waiting_for():
                members = [self.members[rank] for rank in ranks]
                group = new_group(members, timeout, "nccl" if self.nccl else "gloo", self.control.is_partial)
                if self.rank in ranks and self.nccl:  # NCCL needs a collective before point-to-point calls
                    dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            if self.rank in ranks and not self.nccl:
                self.watchdog.gloo_groups.append(group)
            self._groups[key] = group if self.rank in ranks else None
        return self._groups[key]

    def broadcast(self, tensor: Tensor, source: int, group: Any) -> None:
        if group is not None and tensor.layout != torch.strided:
            self._broadcast_sparse(tensor, source, group)
        elif group is not None and tensor.numel():
            tensor = shards.local(tensor)
            dense = tensor.detach().contiguous()
            with self.watchdog.waiting_for():
                collectives.broadcast(as_bytes(dense), self.members[source], group)
            if dense.data_ptr() != tensor.data_ptr():
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # it may be expanded
                tensor.detach()[once].copy_(dense[once])

    def _broadcast_sparse(self, tensor: Tensor, source: int, group: Any) -> None:
        """Its number of entries may differ between the ranks."""
        items = [tensor.detach().cpu() if self.rank == source else None]
        with self.watchdog.waiting_for():
            dist.broadcast_object_list(items, self.members[source], group, self.device if self.nccl else None)
        if self.rank != source and (theirs := items[0]) is not None:
            with torch.no_grad():
                own = (
                    tensor
                    if tensor.layout == torch.sparse_coo
                    else tensor.resize_as_sparse_(theirs.to(tensor.device))
                )
                own.copy_(theirs.to(tensor.device))

    def all_reduce(self, tensor: Tensor, group: Any, kind: str = "wait") -> Tensor:
        if group is not None:
            with self.watchdog.waiting_for(kind=kind):
                collectives.all_reduce(tensor, group)
        return tensor

    def start_all_reduce(self, tensor: Tensor, group: Any) -> collectives.Reduction:
        with self.watchdog.waiting_for(kind="transfer"):
            return collectives.Reduction(tensor, group)


DIMENSIONS = ("dp", "tp", "pp")


def grid_of(replicas: int, device_mesh: Any) -> Tensor:
    """Return the ranks of the default process group that take part, along DIMENSIONS."""
    replicas = count("data_parallel", replicas)
    if device_mesh is None:
        world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        if world % replicas:
            raise ConfigError(f"data_parallel={replicas} does not divide the {world} ranks")
        return torch.arange(world, device="cpu").view(replicas, 1, -1)
    if not isinstance(device_mesh, dist.DeviceMesh):
        raise ConfigError(f"device_mesh must be a torch DeviceMesh, not a {type(device_mesh).__name__}")
    names = list(device_mesh.mesh_dim_names or ())
    if "pp" not in names or not set(names) <= set(DIMENSIONS):
        raise ConfigError(
            f"device_mesh has the mesh_dim_names {tuple(names)}, but needs 'pp' and may have 'dp' and 'tp'"
        )
    if device_mesh.get_coordinate() is None:
        raise ConfigError(f"rank {dist.get_rank()} is not in device_mesh, so it builds no Pipeline on it")
    grid = device_mesh.mesh
    for name in DIMENSIONS:
        if name not in names:
            grid, names = grid.unsqueeze(-1), [*names, name]
    grid = grid.permute(*map(names.index, DIMENSIONS))
    if replicas not in (1, len(grid)):
        raise ConfigError(f"data_parallel={replicas} contradicts device_mesh, which has {len(grid)} replicas")
    return grid
