"""The kernels of `eager.py` in Triton, for CUDA and ROCm.

Rounding is written out in exact operations, so that it is the same on both and in Triton's interpreter.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations, and takes tensors and None where there are none.

import torch
import triton
import triton.language as tl
from torch import Tensor

from revpipe.streams.kernels import eager

BLOCK = 2048
_UPDATE_PEAK, _STATE_PEAK = tl.constexpr(eager.UPDATE_PEAK), tl.constexpr(eager.STATE_PEAK)


@triton.jit
def _read(address, inside):
    """Sixteen-bit floats are widened to fp32."""
    value = tl.load(address, inside, 0)
    if value.dtype.primitive_bitwidth == 16:
        value = value.to(tl.float32)
    return value


@triton.jit
def _write(address, value, inside):
    if address.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value != value, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
        value = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(address, value, inside)


@triton.jit
def _round_half_to_even(value):
    whole = value.to(tl.int32)
    rest = tl.abs(value - whole.to(value.dtype))
    away = (rest > 0.5) | ((rest == 0.5) & ((whole & 1) == 1))
    return whole + tl.where(away, tl.where(value < 0, -1, 1), 0)


@triton.jit
def _raise_peak(slot, values):
    tl.atomic_max(slot, tl.max(values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF), sem="relaxed")


@triton.jit
def couple_kernel(
    state,
    update,
    total,
    decoded,
    record,
    size,
    SCALE: tl.constexpr,
    SUBTRACT: tl.constexpr,
    CHECKSUM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    before = tl.zeros((BLOCK,), tl.int32)
    if state is not None:
        before = _read(state + index, inside)
    result = before
    if update is not None:
        value = _read(update + index, inside)
        step = _round_half_to_even(value * SCALE)
        result = before - step if SUBTRACT else before + step
    if SUBTRACT:
        _write(state + index, result, inside)
    if total is not None:
        _write(total + index, result, inside)
        _raise_peak(record + _UPDATE_PEAK, value)
        _raise_peak(record + _STATE_PEAK, before)
    if decoded is not None:
        wide = result.to(tl.float64) if decoded.dtype.element_ty == tl.float64 else result.to(tl.float32)
        _write(decoded + index, wide * (1 / SCALE), inside)
    if CHECKSUM is not None:
        x = result if SUBTRACT or state is None else before
        tl.atomic_add(record + CHECKSUM, tl.sum((x + x * x).to(tl.int64)).to(tl.int32), sem="relaxed")


@triton.jit
def add_and_cast_kernel(first, second, total, cast, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    value = _read(first + index, inside) + _read(second + index, inside)
    _write(total + index, value, inside)
    _write(cast + index, value, inside)


def couple(
    state: Tensor | None,
    update: Tensor | None,
    total: Tensor | None,
    decoded: Tensor | None,
    record: Tensor | None,
    scale: float,
    subtract: bool,
    checksum: int | None,
) -> None:
    some = update if state is None else state
    assert some is not None
    size = some.numel()
    with torch.cuda.device_of(some):  # Triton launches on the current device
        launch = couple_kernel[(-(-size // BLOCK),)]
        launch(state, update, total, decoded, record, size, scale, subtract, checksum, BLOCK)


def add_and_cast(first: Tensor, second: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    total, cast, size = torch.empty_like(first), torch.empty_like(first, dtype=dtype), first.numel()
    with torch.cuda.device_of(first):
        add_and_cast_kernel[(-(-size // BLOCK),)](first, second, total, cast, size, BLOCK)
    return total, cast
