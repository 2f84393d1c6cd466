"""What passes between layers, and so between ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe import tree
from revpipe.layers import aliases
from revpipe.nests import flatten, unflatten

Spec = list[tuple[tuple[int, ...], torch.dtype]]


def spec_of(tensors: list[Tensor]) -> Spec:
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


class Buffer(NamedTuple):
    """What the receiver of a message has to know of one of its tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool = False  # it belongs in the host's memory, whatever the receiver's device


def buffers_of(tensors: list[Tensor]) -> list[Buffer]:
    return [Buffer(tuple(tensor.shape), tensor.dtype, tensor.is_cpu) for tensor in tensors]


@dataclass(slots=True)
class Activation:
    """A microbatch on its way forward: any nest of tensors, or inside a sequence the two streams."""

    tensors: list[Tensor]  # detached and contiguous
    needs_grad: list[bool]
    skeleton: Any = None
    working_dtype: torch.dtype | None = None  # of branch inputs and gradients; None outside a sequence
    decoded: Tensor | None = None  # the second stream in that type, if the kernel that made it wrote both
    overwritable: bool = False  # nothing else holds the first stream

    @staticmethod
    def of(value: Any) -> "Activation":
        return Activation.detached(*flatten(value))

    @staticmethod
    def detached(tensors: list[Tensor], skeleton: Any) -> "Activation":
        # Contiguous, as after a transfer: kernels, and so bits, must not depend on the cut.
        needs_grad = [tensor.requires_grad for tensor in tensors]
        return Activation([tensor.detach().contiguous() for tensor in tensors], needs_grad, skeleton)

    def value(self) -> Any:
        return unflatten(self.tensors, aliases.plain(self.skeleton))

    def with_tensors(self, tensors: list[Tensor]) -> "Activation":
        return Activation(tensors, self.needs_grad, self.skeleton, self.working_dtype)

    def clone(self) -> "Activation":
        return self.with_tensors([tensor.clone() for tensor in self.tensors])

    def to(self, device: torch.device) -> "Activation":
        return self.with_tensors(tree.to_device(self.tensors, device))


@dataclass(slots=True)
class Gradient:
    """A microbatch on its way back: a gradient for each tensor of the Activation that it answers."""

    tensors: list[Tensor | None]
    streams: list[Tensor] = field(default_factory=list)  # for a reversed branch, which inverts them in place
    cast: Tensor | None = None  # the second gradient in lower precision, if its kernel wrote both


@dataclass(frozen=True)
class GradientLayout:
    """The tensors in which a Gradient travels. Both ends work them out, so they need no header."""

    needs_grad: list[bool]
    gradients: list[Buffer]
    streams: list[Buffer]

    @staticmethod
    def answering(x: Activation, with_streams: bool) -> "GradientLayout":
        buffers = buffers_of(x.tensors)
        streams = buffers[:2] if x.working_dtype else []  # a model's own forward may send more after them
        floats = [own._replace(dtype=x.working_dtype or own.dtype) for own in streams]
        floats += buffers[len(streams) :]
        gradients = [own for own, needed in zip(floats, x.needs_grad, strict=True) if needed]
        return GradientLayout(x.needs_grad, gradients, streams if with_streams and x.needs_grad[0] else [])

    def pack(self, grads: list[Tensor | None]) -> list[Tensor | None]:
        return [grad for grad, needed in zip(grads, self.needs_grad, strict=True) if needed]

    def unpack(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        rest = iter(tensors)
        return [next(rest) if needed else None for needed in self.needs_grad]
