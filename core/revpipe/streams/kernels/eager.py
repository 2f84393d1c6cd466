"""The kernels in torch's own operators. They run on any tensor, at several passes over memory a call."""

import torch
from torch import Tensor

# The four int32 slots of a record. A peak is the bit pattern of an fp32 magnitude: those are ordered as the
# magnitudes are, with NaN above inf, so an integer maximum keeps the worst.
UPDATE_PEAK, STATE_PEAK, ORIGINAL, REBUILT = range(4)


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
    """Add `update`, rounded to the grid of 1/`scale`, to the int32 `state`. A missing one counts as zero.

    The result is written to `total`, which may be `state`, and as floats to `decoded`. With `subtract`, the
    update is taken off `state` in place. Writing `total` also raises the peaks in `record`. The slot
    `checksum` gets that of the state without the update, or with no state, that of the rounded update.
    """
    result = state
    if update is not None:
        result = (update.to(_wide(update)) * scale).round_().to(torch.int32)
    assert result is not None
    if state is not None and update is not None:
        result = state.sub_(result) if subtract else result.add_(state)
    if record is not None and result.numel():
        if total is not None:
            _raise_peak(record[UPDATE_PEAK], update)
            _raise_peak(record[STATE_PEAK], state)
        if checksum is not None:
            # The sum of x + x², wrapping: unlike in a plain sum, errors of +1 and −1 do not cancel.
            x = result if state is None else state
            record[checksum].add_(torch.addcmul(x, x, x).sum(dtype=torch.int32))
    if total is not None:
        total.copy_(result)
    if decoded is not None:
        decoded.copy_(result.to(_wide(decoded)).mul_(1 / scale))


def _raise_peak(slot: Tensor, values: Tensor | None) -> None:
    if values is not None:
        slot.clamp_(
            min=torch.stack([end.float() for end in torch.aminmax(values)]).abs_().view(torch.int32).amax()
        )


def add_and_cast(first: Tensor, second: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the sum of two fp32 gradients, and that sum in the sixteen-bit `dtype`."""
    total = (first + second).contiguous()
    return total, total.to(dtype)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32
