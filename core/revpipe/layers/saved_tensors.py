"""An autograd graph without its saved tensors, which a rerun puts back just before backward.

This is the idea of torch's non-reentrant checkpoint. Ours is filled on request rather than on first
use, because the rerun's result is what inverts a stream, and because a split backward reads it twice.
"""

import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

# Hides a hook from torch.compile, which would trace it in the eager parts of a module. Unlike
# torch.compiler.disable, it adds nothing to each call.
from torch._dynamo.decorators import skip
from torch.autograd.graph import saved_tensors_hooks

from revpipe.errors import StreamError

T = TypeVar("T")


class _Slot:
    """Owned by the graph alone, so its tensor is freed as soon as backward has used it."""

    __slots__ = ("__weakref__", "shape", "tensor", "version")

    shape: torch.Size
    tensor: Tensor | None
    version: int


class _Filled(BaseException):
    """Ends a rerun early. Not an Exception, so that the module cannot catch it by accident."""


class SavedTensors:
    """The tensors that autograd saves in one run of the layer `name`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._slots: list[weakref.ref[_Slot]] = []

    def dropped(self) -> saved_tensors_hooks:
        """The context for the first run."""
        return saved_tensors_hooks(self._pack, self._unpack)

    def refill(self, rerun: Callable[[], T], to_the_end: bool) -> T | None:
        """Rerun, and unless `to_the_end` stop at the last saved tensor, before the last product."""
        self._filled, self._stops = 0, not to_the_end
        try:
            with saved_tensors_hooks(self._fill_next, lambda tensor: tensor):
                result = rerun()
        except _Filled:
            return None
        if self._filled < len(self._slots):
            raise self._diverged()
        return result

    def drop(self) -> None:
        for reference in self._slots:
            if (slot := reference()) is not None:
                slot.tensor = None

    @skip
    def _pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot()
        slot.shape, slot.tensor = tensor.shape, None
        self._slots.append(weakref.ref(slot))
        return slot

    @skip
    def _fill_next(self, tensor: Tensor) -> Tensor:
        if self._filled == len(self._slots):
            raise self._diverged()
        detached = tensor.detach()
        if (slot := self._slots[self._filled]()) is not None:
            if slot.shape != tensor.shape:
                raise self._diverged()
            slot.tensor, slot.version = detached, detached._version
        self._filled += 1
        if self._stops and self._filled == len(self._slots):
            raise _Filled
        return detached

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
