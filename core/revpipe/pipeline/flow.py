"""What passes between layers, and so between ranks.

Layers update these objects in place. No caller keeps a stale tensor alive that way, which is what
holds a stage's memory to that of one layer.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from revpipe import tree

Spec = list[tuple[tuple[int, ...], torch.dtype]]


def spec_of(tensors: list[Tensor]) -> Spec:
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


@dataclass
class Flow:
    """A microbatch on its way forward: any nest of tensors, or inside a sequence the two streams."""

    tensors: list[Tensor]  # detached and contiguous
    needs_grad: list[bool]
    skeleton: Any = None
    working_dtype: torch.dtype | None = None  # of branch inputs and gradients; None outside a sequence

    @staticmethod
    def of(value: Any) -> "Flow":
        # Contiguous, as after a transfer: kernels, and so bits, must not depend on the cut.
        tensors, skeleton = tree.flatten(value)
        return Flow([t.detach().contiguous() for t in tensors], [t.requires_grad for t in tensors], skeleton)

    def value(self) -> Any:
        return tree.unflatten(self.tensors, self.skeleton)

    def copy(self) -> "Flow":
        return Flow(self.tensors[:], self.needs_grad[:], self.skeleton, self.working_dtype)

    def become(self, other: "Flow") -> None:
        vars(self).update(vars(other))

    def reply(self, with_streams: bool) -> "Reply":
        spec = spec_of(self.tensors)
        grads = [
            (shape, self.working_dtype or dtype)
            for (shape, dtype), needed in zip(spec, self.needs_grad, strict=True)
            if needed
        ]
        return Reply(self.needs_grad[:], grads, spec if with_streams and any(self.needs_grad) else [])


@dataclass
class Backflow:
    """A microbatch on its way back: a gradient for each tensor of the Flow, and the streams if wanted."""

    grads: list[Tensor | None]
    streams: list[Tensor] = field(default_factory=list)  # owned: a reversed branch rewinds them in place


@dataclass(frozen=True)
class Reply:
    """The shape of the Backflow that answers a Flow. Both ends work it out, so it needs no header."""

    needs_grad: list[bool]
    grads: Spec
    streams: Spec

    def pack(self, back: Backflow, device: torch.device) -> list[Tensor]:
        wanted = (grad for grad, needed in zip(back.grads, self.needs_grad, strict=True) if needed)
        grads = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype) in zip(wanted, self.grads, strict=True)
        ]
        return grads + (back.streams if self.streams else [])

    def unpack(self, tensors: list[Tensor]) -> Backflow:
        rest = iter(tensors)
        return Backflow([next(rest) if needed else None for needed in self.needs_grad], list(rest))
