"""An autograd graph without its saved tensors, which a rerun puts back just before backward.

This is the idea of torch's non-reentrant checkpoint. Ours is filled on request rather than on first
use, because the rerun's result is what inverts a stream, and because a split backward reads it twice.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from revpipe.errors import StreamError

T = TypeVar("T")


class _Slot:
    """Owned by the graph alone, so its tensor is freed as soon as backward has used it."""

    __slots__ = ("__weakref__", "shape", "tensor", "version")

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape
        self.tensor: Tensor | None = None
        self.version = 0


class _Filled(BaseException):
    """Ends a rerun early. Not an Exception, so that the module cannot catch it by accident."""


@torch.compiler.disable
def _untraced(hook: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """Calls a hook out of sight of torch.compile, which would trace it in the eager parts of a module."""
    return hook(tensor)


class SavedTensors:
    """The tensors that autograd saves in one run of the layer `name`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._slots: list[weakref.ref[_Slot]] = []

    def dropped(self) -> saved_tensors_hooks:
        """The context for the first run."""

        def pack(tensor: Tensor) -> _Slot:
            slot = _Slot(tensor.shape)
            self._slots.append(weakref.ref(slot))
            return slot

        return saved_tensors_hooks(partial(_untraced, pack), self._unpack)

    def refill(self, rerun: Callable[[], T], to_the_end: bool) -> T | None:
        """Rerun, and unless `to_the_end` stop at the last saved tensor, before the last product."""
        filled = 0

        def pack(tensor: Tensor) -> Tensor:
            nonlocal filled
            if filled == len(self._slots):
                raise self._diverged()
            detached = tensor.detach()
            if (slot := self._slots[filled]()) is not None:
                if slot.shape != tensor.shape:
                    raise self._diverged()
                slot.tensor, slot.version = detached, detached._version
            filled += 1
            if filled == len(self._slots) and not to_the_end:
                raise _Filled
            return detached

        try:
            with saved_tensors_hooks(partial(_untraced, pack), lambda tensor: tensor):
                result = rerun()
        except _Filled:
            return None
        if filled < len(self._slots):
            raise self._diverged()
        return result

    def drop(self) -> None:
        for reference in self._slots:
            if (slot := reference()) is not None:
                slot.tensor = None

    def _unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is None:
            raise StreamError(f"a gradient bypasses the output of {self._name}; use activations='store'")
        if slot.tensor._version != slot.version:
            raise StreamError(f"{self._name} overwrites in place a tensor that its gradient needs")
        return slot.tensor

    def _diverged(self) -> StreamError:
        return StreamError(
            f"{self._name} took another path when rerun; make it deterministic or use activations='store'"
        )
