"""How a stream is held, added to and subtracted from.

Float subtraction does not undo float addition; integer subtraction does. The exact stream is int32
fixed point, and gradients treat its rounding as the identity. All tensors here are outside any graph.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from revpipe.choices import STREAMS, choose, count
from revpipe.streams import kernels
from revpipe.streams.checks import ExactRecord, FloatRecord, Record
from revpipe.streams.kernels.eager import ORIGINAL, REBUILT

_FLOATS = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Stream(ABC):
    """A format. A *state* is a stream's contents in it, and an *update* is a branch's output."""

    name: str
    storage: torch.dtype
    exact: bool

    @staticmethod
    def named(name: str, fraction_bits: int) -> "Stream":
        name, bits = choose("stream", name, STREAMS), count("fraction_bits", fraction_bits, 30, least=0)
        return ExactStream(bits) if name == "exact" else FloatStream(name)

    @abstractmethod
    def record(self, name: str, position: int, device: torch.device) -> Record:
        """A blank record for the checks on one branch."""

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
        """Write `state + update` to `total`, and as floats to `decoded`. No state counts as zero."""

    @abstractmethod
    def subtract(self, state: Tensor, update: Tensor, record: Record) -> None:
        """Undo `add` in place."""

    @abstractmethod
    def decode(self, state: Tensor, dtype: torch.dtype) -> Tensor:
        """A new contiguous float tensor, which a branch may overwrite."""

    def fingerprint(self, update: Tensor, record: Record, rerun: bool) -> None:  # noqa: B027
        """Have the record compare an update with its rerun's, if the format can."""


@dataclass(frozen=True)
class ExactStream(Stream):
    fraction_bits: int
    name, storage, exact = "exact", torch.int32, True

    @property
    def scale(self) -> float:
        return 2.0**self.fraction_bits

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
        checksum = ORIGINAL if will_subtract else None
        kernels.couple(
            state,
            update.contiguous(),
            self.scale,
            total=total,
            decoded=decoded,
            record=record.values,
            checksum=checksum,
        )

    def subtract(self, state: Tensor, update: Tensor, record: Record) -> None:
        kernels.couple(
            state, update.contiguous(), self.scale, record=record.values, subtract=True, checksum=REBUILT
        )

    def decode(self, state: Tensor, dtype: torch.dtype) -> Tensor:
        decoded = state.new_empty(state.shape, dtype=dtype)
        kernels.couple(state, None, self.scale, decoded=decoded)
        return decoded

    def fingerprint(self, update: Tensor, record: Record, rerun: bool) -> None:
        checksum = REBUILT if rerun else ORIGINAL
        kernels.couple(None, update.contiguous(), self.scale, record=record.values, checksum=checksum)


@dataclass(frozen=True)
class FloatStream(Stream):
    name: str
    exact = False

    @property
    def storage(self) -> torch.dtype:  # type: ignore[override]
        return _FLOATS[self.name]

    def record(self, name: str, position: int, device: torch.device) -> Record:
        return FloatRecord(device)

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
            torch.add(update.to(self.storage), state, out=total)
            if will_subtract:
                record.sample(state, rebuilt=False)
        if decoded is not None:
            decoded.copy_(total)

    def subtract(self, state: Tensor, update: Tensor, record: Record) -> None:
        record.sample(state.sub_(update.to(self.storage)), rebuilt=True)

    def decode(self, state: Tensor, dtype: torch.dtype) -> Tensor:
        return state.to(dtype, copy=True, memory_format=torch.contiguous_format)


def add_gradients(first: Tensor, second: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Their sum. Where a branch's output has the lower precision `dtype`, the same pass also casts it."""
    if first.dtype == second.dtype == torch.float32 and dtype.itemsize == 2 and dtype.is_floating_point:
        return kernels.add_and_cast(first, second, dtype)
    return (first + second).contiguous(), None
