"""Walks over the tensors in nested tuples, lists and dicts. `nests.py` takes them out and puts them back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revpipe.errors import ConfigError


def items_in(value: Any) -> list[Any]:
    """Return all that it holds at any depth, other than the containers themselves."""
    if not isinstance(value, dict | tuple | list):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [inner for item in items for inner in items_in(item)]


def tensors_in(value: Any) -> list[Tensor]:
    return [item for item in items_in(value) if isinstance(item, Tensor)]


def like(container: Any, contents: Any) -> Any:
    """Return another container of that type."""
    try:
        return type(container)(*contents) if hasattr(container, "_fields") else type(container)(contents)
    except (TypeError, AttributeError):
        raise ConfigError(
            f"a {type(container).__name__} cannot be rebuilt from its items; use a plain tuple, list or dict"
        ) from None


def map_items(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Return it with each item of that kind changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return like(value, {key: map_items(item, kind, change) for key, item in value.items()})
    if isinstance(value, tuple | list):
        return like(value, [map_items(item, kind, change) for item in value])
    return value


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    return map_items(value, Tensor, change)


def to_device(value: Any, device: torch.device) -> Any:
    """A copy to a GPU is queued before its use. One to the host has to block, since the host has no queue."""
    return map_tensors(value, lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"))


def is_per_sample(value: list[Any] | tuple[Any, ...], samples: int) -> bool:
    """Say whether it has an item for each sample, none of them a tensor.

    A tuple holds settings, such as a shape, unless it holds strings, as `default_collate` makes it.
    """
    if len(value) != samples or type(value) not in (list, tuple):
        return False
    if isinstance(value, tuple):
        return all(isinstance(item, str) for item in value)
    return not tensors_in(value)


def rows(value: Any, part: slice, samples: int) -> Any:
    """Return that part of a batch of `samples`."""
    if isinstance(value, Tensor | np.ndarray):
        return value[part] if value.ndim and (isinstance(value, Tensor) or len(value) == samples) else value
    if isinstance(value, dict):
        return like(value, {key: rows(item, part, samples) for key, item in value.items()})
    if not isinstance(value, tuple | list):
        return value
    if is_per_sample(value, samples):
        return value[part]
    return like(value, [rows(item, part, samples) for item in value])


def own_leaf(tensor: Tensor) -> Tensor:
    """Return it as a new leaf, which catches its gradient."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


def needing_grad(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.requires_grad]


def foreign_type(value: Any) -> type | None:
    """Return the type of an object in it that may hide tensors, if there is one."""
    plain = Tensor | bool | int | float | str | None
    return next((type(item) for item in items_in(value) if not isinstance(item, plain)), None)


def storage_id(value: Any) -> int | None:
    """Return what is the same for tensors that share memory, as long as one of them lives."""
    return (
        id(value.untyped_storage()) if isinstance(value, Tensor) and value.layout == torch.strided else None
    )


def as_bytes(contiguous: Tensor) -> Tensor:
    """Return a view, in a type that NCCL has. `reshape` would keep the odd stride of a single element."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def without_repeats(tensor: Tensor) -> Tensor:
    """Return a view in which each expanded dimension has one entry, so that a copy stays small."""
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
