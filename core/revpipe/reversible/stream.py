"""How the two residual streams are held, advanced and rewound.

Float subtraction does not undo float addition; integer subtraction does. The exact stream is int32
fixed point, and gradients treat its rounding as the identity.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from revpipe.choices import STREAMS, choose, count
from revpipe.reversible import kernels

_STORAGE = {
    "exact": torch.int32,
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


@dataclass(frozen=True)
class Stream:
    name: str
    fraction_bits: int = 16
    fused: bool = False

    @staticmethod
    def named(name: str, fraction_bits: int) -> "Stream":
        return Stream(choose("stream", name, STREAMS), count("fraction_bits", fraction_bits, 30, least=0))

    @property
    def exact(self) -> bool:
        return self.name == "exact"

    @property
    def storage(self) -> torch.dtype:
        return _STORAGE[self.name]

    @property
    def scale(self) -> float:
        return float(2**self.fraction_bits)

    def run(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        return (kernels.fused(kernel) if self.fused else kernel)(*arguments)

    def encode(self, value: Tensor) -> Tensor:
        """`value` in the stream's format: a new contiguous tensor outside any graph."""
        value = value.detach()
        if not self.exact:
            return value.to(self.storage, copy=True, memory_format=torch.contiguous_format)
        return kernels.encode(value, self.scale)

    def decode(self, state: Tensor, dtype: torch.dtype) -> Tensor:
        """A new contiguous float tensor, which a branch may overwrite."""
        if not self.exact:
            return state.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return self.run(kernels.decode, state, self.scale, dtype)

    def advanced(self, state: Tensor, update: Tensor) -> Tensor:
        """`state + update`, leaving `state` as it is."""
        if not self.exact:
            return self.encode(update).add_(state)
        return self.run(kernels.add, state, update.detach(), self.scale)

    def rewind(self, state: Tensor, update: Tensor) -> None:
        """Take `update` off `state` in place."""
        if self.exact:
            self.run(kernels.subtract_, state, update.detach(), self.scale)
        else:
            state.sub_(self.encode(update))


def working_dtype(value: Tensor) -> torch.dtype:
    """The type in which branches see the streams. Under autocast that is at least fp32, like its norms."""
    if torch.is_autocast_enabled(value.device.type):
        return torch.promote_types(value.dtype, torch.float32)
    return value.dtype
