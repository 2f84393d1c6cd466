"""The exact stream's arithmetic, as pure functions that torch.compile can fuse into one pass each.

Scaling by a power of two, rounding and integer sums are exact, so fusing changes no bit.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def encode(value: Tensor, scale: float) -> Tensor:
    return (
        (value.to(_wide(value.dtype)) * scale).round_().to(torch.int32, memory_format=torch.contiguous_format)
    )


def decode(state: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return state.to(_wide(dtype), memory_format=torch.contiguous_format).mul_(1 / scale).to(dtype)


def add(state: Tensor, update: Tensor, scale: float) -> Tensor:
    return encode(update, scale).add_(state)


def subtract_(state: Tensor, update: Tensor, scale: float) -> None:
    state.sub_(encode(update, scale))


def magnitudes(update: Tensor, state: Tensor) -> Tensor:
    """The absolute extremes of `update`, then of `state`. NaN stays NaN."""
    low, high = torch.aminmax(update)
    return torch.stack([low.to(_wide(update.dtype)), high, *torch.aminmax(state)]).abs_()


def checksum(state: Tensor) -> Tensor:
    """The sum of x + x², wrapping: unlike in a plain sum, errors of +1 and −1 do not cancel."""
    return torch.addcmul(state, state, state).sum(dtype=torch.int32)


@cache
def fused(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(kernel, dynamic=False)
