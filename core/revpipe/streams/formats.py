"""How a stream is held, added to and subtracted from.

Float subtraction does not undo float addition; integer subtraction does. The exact stream is int32
fixed point, and gradients treat its rounding as the identity. All tensors here are outside any graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from revpipe.choices import STREAMS, choose, count, is_auto
from revpipe.streams.checks import ExactRecord, FloatRecord, Record, other_result
from revpipe.streams.grid import USUAL_BITS
from revpipe.streams.kernels import eager, kernels_for
from revpipe.streams.kernels.eager import ORIGINAL, REBUILT

_FLOATS = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class StreamFormat(ABC):
    """A stream's format. A *state* is a stream's contents in it, and an *update* is a branch's output."""

    name: str
    storage: torch.dtype
    exact: bool

    @staticmethod
    def named(name: str, fraction_bits: int | str, bits_now: int = USUAL_BITS) -> "StreamFormat":
        """`bits_now` is where the grid stands if `fraction_bits` is `auto`."""
        name, follows = choose("stream", name, STREAMS), is_auto(fraction_bits)
        bits = bits_now if follows else count("fraction_bits", fraction_bits, 30, least=0)
        return ExactStream(bits, follows) if name == "exact" else FloatStream(name)

    @abstractmethod
    def record(self, name: str, position: int, device: torch.device) -> Record:
        """Return a blank record for the checks on one branch."""

    @abstractmethod
    def add(
        self,
        state: Tensor | None,
        update: Tensor,
        total: Tensor,
        decoded: Tensor | None,
        record: Record,
        will_subtract: bool = False,
    ) -> None:
        """Write `state + update` to `total`, which may be `state`, and as floats to `decoded`.

        No state counts as zero.
        """

    @abstractmethod
    def subtract(self, state: Tensor, update: Tensor, record: Record) -> None:
        """Undo `add` in place."""

    @abstractmethod
    def decode(self, state: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a new contiguous float tensor, which a branch may overwrite."""


@dataclass(frozen=True)
class ExactStream(StreamFormat):
    fraction_bits: int
    follows: bool = False  # its grid is moved between calls, to suit its values
    name, storage, exact = "exact", torch.int32, True

    @cached_property
    def scale(self) -> float:
        return 2.0**self.fraction_bits

    @cached_property
    def kernels(self) -> Callable[[Tensor, Tensor], ModuleType]:
        """A tracer sees only torch's own operators. A sequence makes its StreamFormat anew for each call."""
        traced = torch.jit.is_tracing() or get_proxy_mode() is not None
        return (lambda first, second: eager) if traced else kernels_for

    def record(self, name: str, position: int, device: torch.device) -> Record:
        return ExactRecord(name, position, self.fraction_bits, device)

    def add(
        self,
        state: Tensor | None,
        update: Tensor,
        total: Tensor,
        decoded: Tensor | None,
        record: Record,
        will_subtract: bool = False,
    ) -> None:
        update, checksum = _floats(update), ORIGINAL if will_subtract else None
        kernels = self.kernels(update if state is None else state, update)
        kernels.couple(state, update, total, decoded, record.values, self.scale, False, checksum)

    def subtract(self, state: Tensor, update: Tensor, record: Record) -> None:
        update = _floats(update)
        self.kernels(state, update).couple(
            state, update, None, None, record.values, self.scale, True, REBUILT
        )

    def decode(self, state: Tensor, dtype: torch.dtype) -> Tensor:
        decoded = torch.empty_like(state, dtype=dtype, memory_format=torch.contiguous_format)
        self.kernels(state, state).couple(state, None, None, decoded, None, self.scale, False, None)
        return decoded


@dataclass(frozen=True)
class FloatStream(StreamFormat):
    name: str
    exact = False

    @property
    def storage(self) -> torch.dtype:  # type: ignore[override]
        return _FLOATS[self.name]

    def record(self, name: str, position: int, device: torch.device) -> Record:
        return FloatRecord(device, other_result(name, position) if self.storage == torch.float64 else None)

    def add(
        self,
        state: Tensor | None,
        update: Tensor,
        total: Tensor,
        decoded: Tensor | None,
        record: Record,
        will_subtract: bool = False,
    ) -> None:
        if state is None:
            total.copy_(update)
        else:
            if will_subtract:
                record.sample(state, rebuilt=False)
            torch.add(update.to(self.storage), state, out=total)
        if decoded is not None:
            decoded.copy_(total)

    def subtract(self, state: Tensor, update: Tensor, record: Record) -> None:
        record.sample(state.sub_(update.to(self.storage)), rebuilt=True)

    def decode(self, state: Tensor, dtype: torch.dtype) -> Tensor:
        return state.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _floats(update: Tensor) -> Tensor:
    """To a kernel, int32 means a state."""
    return (update if update.dtype.is_floating_point else update.float()).contiguous()


def add_gradients(first: Tensor, second: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Return their sum. If a branch's output has the lower precision `dtype`, also return it in that."""
    if dtype not in (torch.bfloat16, torch.float16) or not first.dtype == second.dtype == torch.float32:
        return (first + second).contiguous(), None
    differentiated = first.requires_grad or second.requires_grad
    return (eager if differentiated else kernels_for(first, second)).add_and_cast(first, second, dtype)
