"""An exact stream's arithmetic for one microbatch, with the kernels chosen once for many branches."""

import torch
from torch import Tensor

from revpipe.streams.checks import Record
from revpipe.streams.formats import ExactStream
from revpipe.streams.kernels import FLOATS, eager, is_dense
from revpipe.streams.kernels.eager import ORIGINAL, REBUILT


class BoundStream:
    """It does what `stream` does, to states that are laid out like `a` and `b`, and updates of their shape.

    An update that no fused kernel can take as it is goes to `stream`. One that is subtracted may still have
    its graph. States are decoded to `dtype`.
    """

    def __init__(self, stream: ExactStream, a: Tensor, b: Tensor, dtype: torch.dtype) -> None:
        self._stream, self._scale, self._dtype = stream, stream.scale, dtype
        kernels = stream.kernels(a, b)
        self._couple, self._device = kernels.couple, None if kernels is eager else a.device

    def _takes(self, update: Tensor) -> bool:
        is_alike = type(update) is Tensor and update.device == self._device
        return is_alike and is_dense(update, FLOATS)

    def add(
        self,
        state: Tensor,
        update: Tensor,
        total: Tensor,
        decoded: Tensor | None,
        record: Record,
        will_subtract: bool,
    ) -> None:
        if self._takes(update):
            checksum = ORIGINAL if will_subtract else None
            self._couple(state, update, total, decoded, record.values, self._scale, False, checksum)
        else:
            self._stream.add(state, update, total, decoded, record, will_subtract)

    def subtract(self, state: Tensor, update: Tensor, record: Record) -> None:
        if self._takes(update):
            self._couple(state, update, None, None, record.values, self._scale, True, REBUILT)
        else:
            self._stream.subtract(state, update.detach(), record)

    def decode(self, state: Tensor) -> Tensor:
        decoded = torch.empty_like(state, dtype=self._dtype)
        self._couple(state, None, None, decoded, None, self._scale, False, None)
        return decoded
