"""Collectives after which the caller alone owns the tensor's memory.

Gloo's thread keeps its tensor for a while after a collective has ended. If it were the last to let go, the
memory would be freed late, and where no Meter sees it. So gloo gets an alias, which is emptied in the end.
After a failure the alias keeps the memory, since gloo may still write to it.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor


def broadcast(tensor: Tensor, source: int, group: Any) -> None:
    alias = _lend(tensor)
    dist.broadcast(alias, source, group)
    _take_back(alias)


def all_reduce(tensor: Tensor, group: Any) -> None:
    alias = _lend(tensor)
    dist.all_reduce(alias, group=group)
    _take_back(alias)


class Reduction:
    """An all-reduce that goes on until the caller waits for it."""

    def __init__(self, tensor: Tensor, group: Any) -> None:
        self._alias = _lend(tensor)
        self._work: Any = dist.all_reduce(self._alias, group=group, async_op=True)

    def wait(self) -> None:
        self._work.wait()
        _take_back(self._alias)


def _lend(tensor: Tensor) -> Tensor:
    """A view would not do, since it keeps its base alive when it is emptied."""
    if not tensor.is_cpu:
        return tensor
    return tensor.new_empty(0).set_(tensor.detach())  # type: ignore[call-overload]


def _take_back(alias: Tensor) -> None:
    if alias.is_cpu:
        alias.set_()  # type: ignore[call-overload]
