"""Which rank stands where among replicas × tensor-parallel shards × pipeline ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from revpipe.choices import count
from revpipe.errors import ConfigError

DIMENSIONS = ("dp", "tp", "pp")


def grid_of(replicas: int, device_mesh: Any) -> Tensor:
    """The ranks of the default process group that take part, along DIMENSIONS."""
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
