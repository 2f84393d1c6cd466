"""Tensors that tensor parallelism has spread over ranks: torch's DTensors."""

import sys
from typing import Any

from torch import Tensor

from revpipe.errors import ConfigError


def is_sharded(tensor: Any) -> bool:
    loaded = sys.modules.get("torch.distributed.tensor")  # slow to import, and without it there are none
    return loaded is not None and isinstance(tensor, loaded.DTensor)


def local(tensor: Any) -> Tensor:
    """Return this rank's shard, in the same memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Any:
    """All ranks that have a shard must ask."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def sharded_like(template: Any, values: Tensor) -> Tensor:
    """Spread `values`, which every rank has in full, as `template` is spread."""
    if not is_sharded(template):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        values.detach(), template.device_mesh, template.placements, src_data_rank=None
    ).clone()


def settled(tensor: Any) -> Tensor:
    """Return a plain tensor for another stage.

    A tensor-parallel module may return one that is still on its way.
    """
    if type(tensor) is Tensor:
        return tensor
    if is_sharded(tensor):
        raise ConfigError("a DTensor cannot cross a cut; let the layer before it return a local tensor")
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor
