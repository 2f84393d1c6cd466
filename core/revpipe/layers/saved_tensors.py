"""An autograd graph without its saved tensors, which a rerun puts back just before backward.

This is the idea of torch's non-reentrant checkpoint. Ours is filled on request rather than on first
use, because the rerun's result is what inverts a stream, and because a split backward reads it twice.

A rerun may stop at the last saved tensor, before the layer's last product. It then has no output to compare
with the first run's. So it stops only if one saved tensor was computed from all the others. That is
the *checked tensor*, by which the two runs are compared.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, saved_tensors_hooks

from revpipe import _torch
from revpipe._torch import next_node_number
from revpipe.errors import StreamError
from revpipe.fingerprints import is_dense
from revpipe.layers.comparison import Fingerprint
from revpipe.layers.graph import ancestors, bypass_message
from revpipe.layers.observations import CheckedTensor

T = TypeVar("T")


class Slot:
    """The graph alone owns it, so its tensor is freed as soon as backward has used it."""

    __slots__ = ("__weakref__", "shape", "tensor", "version")

    shape: torch.Size
    tensor: Tensor | None
    version: int


class _Filled(BaseException):
    """It ends a rerun early. It is no Exception, so that the module cannot catch it by accident."""


class _Origin(NamedTuple):
    slot: int
    maker: Node | None  # the node that computed the tensor
    saver: int  # the number of the node that saved it


class SavedTensors:
    """The tensors that autograd saves in one run of the layer `name`."""

    def __init__(self, name: str, fingerprint_of: Callable[[Tensor], Fingerprint]) -> None:
        self._name, self._fingerprint_of = name, fingerprint_of
        self._slots: list[weakref.ref[Slot]] = []
        self._checked: int | None = None
        self._origins: list[_Origin] | None = None
        self.fingerprint: Fingerprint | None = None  # of the checked tensor in the latest run

    def __len__(self) -> int:
        return len(self._slots)

    def dropped(self, expected: CheckedTensor | None, search: bool) -> saved_tensors_hooks:
        """Return the context for the first run.

        With `search`, it prepares `next_checked` to find a checked tensor.
        """
        self._checked, self._origins = expected.slot if expected else None, [] if search else None
        self._first_node = next_node_number()
        return saved_tensors_hooks(self._pack, self._unpack)

    def next_checked(self, expected: CheckedTensor | None) -> CheckedTensor | None:
        """Return the checked tensor that the next first run should expect, or None if that has to search."""
        graph = (len(self._slots), next_node_number() - self._first_node)
        if self._origins is not None:
            origins, self._origins = self._origins, None
            return CheckedTensor(graph, _checked_among(origins, self._first_node))
        if expected and expected.graph == graph:
            return expected
        self._checked = self.fingerprint = None
        return None

    def refill(self, rerun: Callable[[], T], to_the_end: bool) -> T | None:
        """Rerun. Unless `to_the_end`, stop at the last saved tensor if there is a checked one to compare."""
        self._filled, self._stops = 0, not to_the_end and self._checked is not None
        try:
            with saved_tensors_hooks(self._fill_next, lambda tensor: tensor):
                result = rerun()
        except (_Filled, RuntimeError):  # TorchScript turns the one into the other
            if self._stops and self._filled == len(self._slots):
                return None
            raise
        if self._filled < len(self._slots):
            raise self._diverged()
        return result

    def drop(self) -> None:
        for reference in self._slots:
            if (slot := reference()) is not None:
                slot.tensor = None

    @_torch.hidden_from_compile  # which would trace it in the eager parts of a module
    def _pack(self, tensor: Tensor) -> Slot:
        if len(self._slots) == self._checked:
            self.fingerprint = self._fingerprint_of(tensor)
        elif self._origins is not None and not is_weight(tensor):
            self._origins.append(
                _Origin(
                    len(self._slots), tensor.grad_fn if is_dense(tensor) else None, next_node_number() - 1
                )
            )
        slot = Slot()
        slot.shape, slot.tensor = tensor.shape, None
        self._slots.append(weakref.ref(slot))
        return slot

    @_torch.hidden_from_compile
    def _fill_next(self, tensor: Tensor) -> None:
        """The rerun's own graph gets nothing, so the tensor may keep its link to that graph."""
        if self._filled == len(self._slots):
            raise self._diverged()
        if (slot := self._slots[self._filled]()) is not None:
            if slot.shape != tensor.shape:
                raise self._diverged()
            slot.tensor, slot.version = tensor, _torch.tracked_version(tensor)
        if self._filled == self._checked:
            self.fingerprint = self._fingerprint_of(tensor)
        self._filled += 1
        if self._stops and self._filled == len(self._slots):
            raise _Filled

    def _unpack(self, slot: Slot) -> Tensor:
        if slot.tensor is None:
            raise StreamError(
                f"{bypass_message(self._name)}, or if it calls autograd itself, use activations='store'"
            )
        if _torch.tracked_version(slot.tensor) != slot.version:
            raise StreamError(f"{self._name} overwrites in place a tensor that its gradient needs")
        return slot.tensor

    def _diverged(self) -> StreamError:
        return StreamError(
            f"{self._name} took another path when rerun; make it deterministic or use activations='store'"
        )


def is_weight(tensor: Tensor) -> bool:
    """Say whether it is a parameter, or a view or cast of one."""
    node = tensor.grad_fn
    while node is not None and node.name() in ("TBackward0", "TransposeBackward0", "ToCopyBackward0"):
        node = node.next_functions[0][0]
    return _torch.leaf_of(node) is not None or any(
        isinstance(own, nn.Parameter) for own in (tensor, _torch.base_of(tensor))
    )


def _checked_among(origins: Sequence[_Origin], first_node: int) -> int | None:
    """Return the last saved activation, if every other went into it."""
    if not origins:
        return None
    *others, last = origins
    before = {_torch.node_number(node) for node in ancestors([last.maker], first_node)}
    return (
        last.slot
        if all(other.saver in before or (last.maker and other.maker is last.maker) for other in others)
        else None
    )
