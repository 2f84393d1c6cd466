"""Chooses an exact stream's `fraction_bits` from the size of its values.

An int32 holds 2^31 steps of the grid. The grid stays as it is while every branch's largest value spans
between 2^10 and 2^29 of them. With fewer, rounding would cost over 0.1%. With more, one step of training
might overflow it. So a run that never nears a limit stays at 16 bits.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from revpipe.errors import PrecisionWarning, StreamError

USUAL_BITS = 16
MOST_STEPS = 2**31 - 256  # less a little, since magnitudes are rounded to fp32
MOST_TRIES = 8  # values after an overflow are wrong, so one try may not show how large the right ones are
NO_GRID = "the exact stream's values change with its grid, and outgrow each; use stream='fp32'"
_FEWEST, _AMPLE, _ROOMY, _CROWDED = 10, 16, 27, 29  # powers of two, of steps
_WIDEST = 96  # the scale has to be an fp32 number


class Extent(NamedTuple):
    """How large an exact stream's values get at one branch."""

    reach: float
    position: int  # see `position_of`
    name: str


def position_of(layer: int, of_input: bool = False) -> int:
    """Number the places that are checked in the model's order: each layer's input, and then its result."""
    return 2 * layer - of_input


def layer_at(position: int) -> int:
    return (position + 1) // 2


def overflows(bits: int, extents: Sequence[Extent]) -> bool:
    return any(extent.reach * 2**bits >= MOST_STEPS for extent in extents)


def is_coarse(bits: int, extents: Sequence[Extent]) -> bool:
    return any(extent.reach * 2**bits < 2**_FEWEST for extent in extents)


def is_poor(bits: int, extents: Sequence[Extent]) -> bool:
    """Say whether what was computed on that grid has to be thrown away."""
    return overflows(bits, extents) or is_coarse(bits, extents)


def next_bits(bits: int, extents: Sequence[Extent]) -> int:
    """Return the grid for a stream that had these extents on the grid `bits`.

    Raises:
        StreamError: If no grid suits both its smallest and its largest values.
    """
    if not extents:
        return bits
    least, most = min(extents), max(extents)
    small, large = math.floor(math.log2(least.reach)), math.ceil(math.log2(most.reach))
    ample, roomy = _AMPLE - small, _ROOMY - large
    if min(ample, _FEWEST + 2 - small) <= USUAL_BITS <= roomy:
        return USUAL_BITS
    if not is_poor(bits, extents) and bits + large <= _CROWDED:
        return bits
    if ample <= roomy:
        chosen = min(max(USUAL_BITS, ample), roomy)
    else:  # precision comes before the room to grow
        chosen = max(min(ample, _CROWDED - 1 - large), _FEWEST - small)
    if abs(chosen) <= _WIDEST and not is_poor(chosen, extents):
        return chosen
    if overflows(bits, extents) and (coarsest := _CROWDED + 1 - large) >= -_WIDEST and coarsest < bits:
        return coarsest  # the small values may be a result of the overflow
    raise StreamError(
        f"the exact stream cannot hold both {most.reach:.3g}, at {most.name}, and {least.reach:.3g}, at "
        f"{least.name}; scale these values alike, lower the learning rate, or use stream='fp64'"
    )


def warn_if_coarse(bits: int, extents: Sequence[Extent]) -> None:
    """Warn if a grid that the user has fixed is too coarse for those values."""
    if is_coarse(bits, extents):
        warnings.warn(
            f"the values at {min(extents).name} are too small for fraction_bits={bits}, which rounds them by "
            "more than 0.1%; use fraction_bits='auto'",
            PrecisionWarning,
            stacklevel=3,
        )
