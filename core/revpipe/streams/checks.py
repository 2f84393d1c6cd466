"""Run-time checks that the streams held their values and were rebuilt rightly.

Each branch has a record on the device, of a few bytes whatever the number of microbatches. The kernels
fill it as they go, and all records are read at once when the step is over.
"""

import math
import struct
import warnings
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from revpipe.errors import DriftWarning
from revpipe.streams.kernels.eager import ORIGINAL, REBUILT, STATE_PEAK, UPDATE_PEAK

DRIFT_LIMIT = 0.01
_SAMPLES = 64


class Fault(NamedTuple):
    kind: Literal["non-finite", "overflow", "rerun"]
    position: int  # in the model
    message: str


class Record:
    """What one branch's checks have gathered. The methods that take `values` get them as a list."""

    values: Tensor

    def sample(self, state: Tensor, rebuilt: bool) -> None:
        """Note a state that is added to, or the same state once it is rebuilt."""

    def forget_rebuilt(self) -> None:
        """Get ready for another backward pass over the same forward pass."""

    def fault(self, values: list[float], rebuilt: bool) -> Fault | None:
        return None

    def drift(self, values: list[float]) -> float:
        return 0.0


class ExactRecord(Record):
    """The largest magnitudes, since int32 hides NaN, inf and overflow, and two checksums that must agree."""

    def __init__(self, name: str, position: int, fraction_bits: int, device: torch.device) -> None:
        self._name, self._position, self._bits = name, position, fraction_bits
        self.values = torch.zeros(4, dtype=torch.int32, device=device)

    def forget_rebuilt(self) -> None:
        self.values[REBUILT].zero_()

    def fault(self, values: list[float], rebuilt: bool) -> Fault | None:
        peaks = struct.pack("2i", int(values[UPDATE_PEAK]), int(values[STATE_PEAK]))
        update, state = struct.unpack("2f", peaks)
        if not math.isfinite(update):
            advice = "lower the learning rate, check the data, or in fp16 use a LossScaler"
            return Fault("non-finite", self._position, f"{self._name} gave NaN or inf; {advice}")
        reach = update + state / 2**self._bits
        if reach * 2**self._bits >= 2**31 - 256:  # the magnitudes were rounded to fp32
            message = (
                f"{self._name} overflows the exact stream: values reach {reach:.6g} and fraction_bits="
                f"{self._bits} holds ±{2 ** (31 - self._bits)}; lower fraction_bits or scale the values down"
            )
            return Fault("overflow", self._position, message)
        if rebuilt and values[ORIGINAL] != values[REBUILT]:
            message = (
                f"{self._name} gave other bits when rerun, so the gradient would be wrong; make it "
                "deterministic (no generator, counter or cache of its own, no atomic kernels) or use "
                "activations='store'"
            )
            return Fault("rerun", self._position, message)
        return None


class FloatRecord(Record):
    """Sums of a few evenly spaced elements: of the original states, their squares, and the rebuilt states."""

    def __init__(self, device: torch.device) -> None:
        self.values = torch.zeros(3 * _SAMPLES, dtype=torch.float64, device=device)
        self._originals, self._squares, self._rebuilt = self.values.split(_SAMPLES)

    def sample(self, state: Tensor, rebuilt: bool) -> None:
        flat = state.reshape(-1)
        sample = flat[:: (flat.numel() // _SAMPLES) | 1][:_SAMPLES].double()
        (self._rebuilt if rebuilt else self._originals)[: len(sample)].add_(sample)
        if not rebuilt:
            self._squares[: len(sample)].addcmul_(sample, sample)

    def forget_rebuilt(self) -> None:
        self._rebuilt.zero_()

    def drift(self, values: list[float]) -> float:
        if not (energy := sum(values[_SAMPLES:-_SAMPLES])):
            return 0.0
        relative = math.dist(values[:_SAMPLES], values[-_SAMPLES:]) / math.sqrt(energy)
        return math.inf if math.isnan(relative) else relative


class Findings(NamedTuple):
    fault: Fault | None
    drift: float  # the largest relative error of a rebuilt float stream
    loss: float | None


def read(records: Iterable[Record], *, rebuilt: bool, loss: Tensor | None = None) -> Findings:
    """Read the records and the loss with one device synchronisation. `rebuilt` says that backward is over."""
    records = list(records)
    wanted = [record.values for record in records] + ([] if loss is None else [loss.reshape(1)])
    numbers = torch.cat(wanted).tolist() if wanted else []
    faults, drift, start = [], 0.0, 0
    for record in records:
        values = numbers[start : (start := start + record.values.numel())]
        faults.append(record.fault(values, rebuilt))
        drift = max(drift, record.drift(values) if rebuilt else 0.0)
    return Findings(first_cause(faults), drift, None if loss is None else numbers[-1])


def first_cause(faults: Iterable[Fault | None]) -> Fault | None:
    """The fault that explains the others: forward faults spread down the model, rerun faults up."""
    found = [fault for fault in faults if fault]
    return min(found, key=lambda f: (1, -f.position) if f.kind == "rerun" else (0, f.position), default=None)


def warn_of_drift(drift: float) -> None:
    if not drift <= DRIFT_LIMIT:
        warnings.warn(
            f"activations rebuilt from a float stream drift by more than {DRIFT_LIMIT:.0%}, so gradients "
            "are inexact (see .drift); use stream='exact'",
            DriftWarning,
            stacklevel=3,
        )
