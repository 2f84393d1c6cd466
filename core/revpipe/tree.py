"""Takes the tensors out of nested tuples, lists and dicts, and puts them back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revpipe.errors import ConfigError


@dataclass(frozen=True)
class _Hole:
    index: int


_ONE_TENSOR = _Hole(0)


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return like(value, {key: _mapped(item, kind, change) for key, item in value.items()})
    if isinstance(value, tuple | list):
        return like(value, [_mapped(item, kind, change) for item in value])
    return value


def like(container: Any, contents: Any) -> Any:
    """Another container of that type."""
    try:
        return type(container)(*contents) if hasattr(container, "_fields") else type(container)(contents)
    except (TypeError, AttributeError):
        raise ConfigError(
            f"a {type(container).__name__} cannot be rebuilt from its items; use a plain tuple, list or dict"
        ) from None


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    return _mapped(value, Tensor, change)


def to_device(value: Any, device: torch.device) -> Any:
    """A copy to a GPU is queued before its use. One to the host has to block, since the host has no queue."""
    return map_tensors(value, lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"))


def is_per_sample(value: list[Any] | tuple[Any, ...], samples: int) -> bool:
    """Whether it has an item for each sample, none of them a tensor.

    A tuple holds settings, such as a shape, unless it holds strings, as `default_collate` makes it.
    """
    if len(value) != samples or type(value) not in (list, tuple):
        return False
    if isinstance(value, tuple):
        return all(isinstance(item, str) for item in value)
    found: list[Any] = []
    _mapped(value, Tensor | _Hole, found.append)  # type: ignore[arg-type]
    return not found


def rows(value: Any, part: slice, samples: int) -> Any:
    """That part of a batch of `samples`."""
    if isinstance(value, Tensor | np.ndarray):
        return value[part] if value.ndim and (isinstance(value, Tensor) or len(value) == samples) else value
    if isinstance(value, dict):
        return like(value, {key: rows(item, part, samples) for key, item in value.items()})
    if not isinstance(value, tuple | list):
        return value
    if is_per_sample(value, samples):
        return value[part]
    return like(value, [rows(item, part, samples) for item in value])


def needing_grad(value: Any) -> list[Tensor]:
    return [tensor for tensor in flatten(value)[0] if tensor.requires_grad]


def flatten(value: Any) -> tuple[list[Tensor], Any]:
    """The tensors, and the skeleton that is left."""
    if isinstance(value, Tensor):
        return [value], _ONE_TENSOR
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> _Hole:
        tensors.append(tensor)
        return _Hole(len(tensors) - 1)

    return tensors, map_tensors(value, take)


def unflatten(tensors: Sequence[Tensor], skeleton: Any) -> Any:
    if type(skeleton) is _Hole:
        return tensors[skeleton.index]
    return _mapped(skeleton, _Hole, lambda hole: tensors[hole.index])


def foreign_type(skeleton: Any) -> type | None:
    """The type of an object that may hide tensors from `flatten`, if there is one."""
    if type(skeleton) is _Hole:
        return None
    if isinstance(skeleton, dict | tuple | list):
        items = skeleton.values() if isinstance(skeleton, dict) else skeleton
        return next(filter(None, map(foreign_type, items)), None)
    plain = skeleton is None or isinstance(skeleton, bool | int | float | str)
    return None if plain else type(skeleton)


def as_bytes(contiguous: Tensor) -> Tensor:
    """A view, in a type that NCCL has. `reshape` would keep the odd stride of a single element."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def without_repeats(tensor: Tensor) -> Tensor:
    """A view in which each expanded dimension has one entry, so that a copy is no larger than its memory."""
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
