"""The kernels of `eager.py`, each as one vectorised loop, and digests by which tensors are compared."""

import ctypes
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor

from revpipe.streams.kernels.eager import ORIGINAL, STATE_PEAK, UPDATE_PEAK
from revpipe.streams.kernels.loop import F32, F64, I32, Loop

_ELEMENTS_A_THREAD = 2**19  # fewer would not repay the thread's start
_SLOTS = 4  # of a record
_BLOCK, _READ_WHOLE = 256, 2**17  # bytes


@cache
def _couple(
    has_state: bool,
    update_dtype: torch.dtype | None,
    total: int | None,  # the operand that gets it
    decoded_dtype: torch.dtype | None,
    subtract: bool,
    checksum: int | None,
) -> Callable[..., None]:
    loop = Loop((torch.int32, update_dtype, torch.int32, decoded_dtype))
    result = state = loop.read(0) if has_state else I32(0)
    if update_dtype:
        update = loop.read(1)
        step = loop.fptosi(loop.rint(loop.fmul(update, loop.to_float(loop.scalar, update.type))), I32)
        result = loop.sub(state, step) if subtract else loop.add(state, step)
    if subtract:
        loop.write(0, result)
    if total is not None:
        loop.write(total, result)
        for slot, value in ((UPDATE_PEAK, update), (STATE_PEAK, state)):
            magnitude = loop.and_(loop.bitcast(loop.to_float(value, F32), I32), I32(0x7FFFFFFF))
            loop.reduce(slot, loop.maximum, magnitude)
    if decoded_dtype:
        wide = F64 if decoded_dtype == torch.float64 else F32
        unit = loop.to_float(loop.fdiv(F64(1), loop.scalar), wide)
        loop.write(3, loop.fmul(loop.to_float(result, wide), unit))
    if checksum is not None:
        x = state if has_state and not subtract else result
        loop.reduce(checksum, loop.add, loop.add(x, loop.mul(x, x)))
    return loop.compile()


@cache
def _add_and_cast(dtype: torch.dtype) -> Callable[..., None]:
    loop = Loop((torch.float32, torch.float32, torch.float32, dtype))
    total = loop.fadd(loop.read(0), loop.read(1))
    loop.write(2, total)
    loop.write(3, total)
    return loop.compile()


@cache
def _digest() -> Callable[..., None]:
    loop = Loop((torch.int32,))
    words = loop.read_words(0, _BLOCK // 4)
    mixed = loop.xor(words, loop.lshr(words, words.type(16)))  # a product carries only upwards
    weights = words.type([I32((2 * place + 1) * 0x1E3779B1 % 2**31) for place in range(_BLOCK // 4)])
    place = loop.or_(loop.mul(loop.position(), I32(0x3C6EF372)), I32(1))
    loop.reduce(0, loop.add, loop.mul(loop.sum_of(loop.mul(mixed, weights)), place))
    return loop.compile()


@cache
def _word_sum() -> Callable[..., None]:
    loop = Loop((torch.int32,))
    loop.reduce(0, loop.add, loop.read(0))
    return loop.compile()


def word_sum(address: int, words: int) -> int:
    """Return the wrapping sum of that many 32-bit words, of which there must be some."""
    total = ctypes.c_int32()
    _word_sum()(0, words, 0, ctypes.addressof(total), address)
    return total.value


def digest(address: int, size: int) -> int:
    """Return a digest of that many bytes and their places. Of a large tensor, a fifth is read."""
    total = ctypes.c_int32()
    if size > _READ_WHOLE:
        _digest()(0, size // (5 * _BLOCK), 5, ctypes.addressof(total), address)
        return total.value
    blocks, rest = divmod(size, _BLOCK)
    if blocks:
        _digest()(0, blocks, 1, ctypes.addressof(total), address)
    return zlib.crc32(ctypes.string_at(address + size - rest, rest), total.value)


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
    loop = _couple(
        state is not None,
        None if update is None else update.dtype,
        None if total is None else 0 if total is state else 2,
        None if decoded is None else decoded.dtype,
        subtract,
        checksum,
    )
    size = (update if state is None else state).numel()  # type: ignore[union-attr]
    if size >= 2 * _ELEMENTS_A_THREAD:  # a small tensor is spared the further call
        loop = partial(_in_threads, loop)
    loop(
        0,
        size,
        scale,
        None if record is None else record.data_ptr(),
        None if state is None else state.data_ptr(),
        None if update is None else update.data_ptr(),
        None if total is None else total.data_ptr(),
        None if decoded is None else decoded.data_ptr(),
    )


def add_and_cast(first: Tensor, second: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    total, cast = torch.empty_like(first), torch.empty_like(first, dtype=dtype)
    addresses = map(Tensor.data_ptr, (first, second, total, cast))
    _in_threads(_add_and_cast(dtype), 0, first.numel(), 0.0, None, *addresses)
    return total, cast


def _in_threads(
    loop: Callable[..., None], begin: int, end: int, scalar: float, record: int | None, *addresses: int | None
) -> None:
    """Run the loop on as many threads as torch may use and the size repays."""
    if (threads := min(torch.get_num_threads(), (end - begin) // _ELEMENTS_A_THREAD)) <= 1:
        loop(begin, end, scalar, record, *addresses)
        return
    records = torch.zeros(threads, _SLOTS, dtype=torch.int32, device="cpu")
    bounds = pairwise(begin + (end - begin) * number // threads for number in range(threads + 1))
    with ThreadPoolExecutor(threads) as pool:  # ctypes releases the interpreter's lock
        for job in [
            pool.submit(loop, *share, scalar, own.data_ptr(), *addresses)
            for share, own in zip(bounds, records, strict=True)
        ]:
            job.result()
    if record is not None:
        slots = torch.frombuffer((ctypes.c_int32 * _SLOTS).from_address(record), dtype=torch.int32)
        slots[:ORIGINAL].clamp_(min=records[:, :ORIGINAL].amax(0))
        slots[ORIGINAL:].add_(records[:, ORIGINAL:].sum(0, dtype=torch.int32))
