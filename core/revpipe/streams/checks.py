"""Run-time checks that the streams held their values and were rebuilt rightly.

Each branch has a record on the device, of a few bytes whatever the number of microbatches. The kernels
fill it as they go, and all records are read at once when the step is over.
"""

import math
import struct
import warnings
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from revpipe.errors import DriftWarning
from revpipe.streams.grid import MOST_STEPS, Extent
from revpipe.streams.kernels.eager import ORIGINAL, REBUILT, STATE_PEAK, UPDATE_PEAK

DRIFT_LIMIT = 0.01
_SAMPLES = 64


class Fault(NamedTuple):
    kind: Literal["non-finite", "overflow", "rerun"]
    position: int  # see `grid.position_of`
    message: str


def other_result(name: str, position: int) -> Fault:
    message = (
        f"{name} gave other bits when rerun, so the gradient would be wrong; make it deterministic (keep "
        "its generators, counters and caches in its own attributes, and use no atomic kernels in a reversed "
        "branch) or use activations='store'"
    )
    return Fault("rerun", position, message)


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

    def extent(self, values: list[float]) -> Extent | None:
        return None


class RerunRecord(Record):
    """The largest difference between a run and its rerun, in multiples of what rounding could explain."""

    def __init__(self, fault: Fault, device: torch.device) -> None:
        self._fault, self.values = fault, torch.zeros(1, dtype=torch.float64, device=device)

    def fault(self, values: list[float], rebuilt: bool) -> Fault | None:
        return self._fault if values[0] > 1 else None


class ExactRecord(Record):
    """The largest magnitudes, since int32 hides NaN, inf and overflow, and two checksums that must agree."""

    def __init__(self, name: str, position: int, fraction_bits: int, device: torch.device) -> None:
        self._name, self._position, self._bits = name, position, fraction_bits
        self.values = torch.zeros(4, dtype=torch.int32, device=device)

    def forget_rebuilt(self) -> None:
        self.values[REBUILT].zero_()

    def extent(self, values: list[float]) -> Extent | None:
        update, state = _peaks(values)
        reach = update + state / 2**self._bits
        return Extent(reach, self._position, self._name) if 0 < reach < math.inf else None

    def fault(self, values: list[float], rebuilt: bool) -> Fault | None:
        update, state = _peaks(values)
        if not math.isfinite(update):
            advice = "lower the learning rate, check the data, or in fp16 use a LossScaler"
            return Fault("non-finite", self._position, f"{self._name} gave NaN or inf; {advice}")
        reach = update + state / 2**self._bits
        if reach * 2**self._bits >= MOST_STEPS:
            message = (
                f"{self._name} overflows the exact stream: values reach {reach:.6g} and fraction_bits="
                f"{self._bits} holds ±{2 ** (31 - self._bits)}; use fraction_bits='auto' or a lower number"
            )
            return Fault("overflow", self._position, message)
        if rebuilt and values[ORIGINAL] != values[REBUILT]:
            return other_result(self._name, self._position)
        return None


def _peaks(values: list[float]) -> tuple[float, float]:
    return struct.unpack("2f", struct.pack("2i", int(values[UPDATE_PEAK]), int(values[STATE_PEAK])))


class FloatRecord(Record):
    """Sums of a few evenly spaced elements: of the original states, their squares, and the rebuilt states."""

    def __init__(self, device: torch.device, refusal: Fault | None) -> None:
        self._refusal = refusal  # for a stream so wide that rounding cannot explain a drift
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

    def fault(self, values: list[float], rebuilt: bool) -> Fault | None:
        return self._refusal if rebuilt and DRIFT_LIMIT < self.drift(values) < math.inf else None

    def drift(self, values: list[float]) -> float:
        if not (energy := sum(values[_SAMPLES:-_SAMPLES])):
            return 0.0
        relative = math.dist(values[:_SAMPLES], values[-_SAMPLES:]) / math.sqrt(energy)
        return math.inf if math.isnan(relative) else relative


class Findings(NamedTuple):
    fault: Fault | None
    drift: float  # the largest relative error of a rebuilt float stream
    extents: list[Extent]


def read(
    records: Iterable[Record], *, rebuilt: bool, others: Sequence[Tensor] = ()
) -> tuple[Findings, list[list[float]]]:
    """Read the records, and `others` too, with one synchronisation. `rebuilt` says that backward is over."""
    records = list(records)
    numbers = to_lists([*(record.values for record in records), *others])
    extents: list[Extent] = []
    faults, drift = [], 0.0
    for record, values in zip(records, numbers, strict=False):
        faults.append(record.fault(values, rebuilt))
        extents += filter(None, [record.extent(values)])
        drift = max(drift, record.drift(values) if rebuilt else 0.0)
    return Findings(first_cause(faults), drift, extents), numbers[len(records) :]


def to_lists(tensors: Sequence[Tensor]) -> list[list[float]]:
    """Return each tensor's values. Those on a GPU come in one transfer."""
    remote = [tensor.reshape(-1).double() for tensor in tensors if not tensor.is_cpu]
    fetched = iter(torch.cat(remote).tolist() if remote else ())
    return [
        (t if t.dim() == 1 else t.reshape(-1)).tolist() if t.is_cpu else list(islice(fetched, t.numel()))
        for t in tensors
    ]


def to_floats(numbers: Sequence[Tensor | float]) -> list[float]:
    """Read numbers, some of which may be tensors, with one synchronisation at most."""
    read = iter(to_lists([number for number in numbers if isinstance(number, Tensor)]))
    return [float(*next(read)) if isinstance(number, Tensor) else float(number) for number in numbers]


def first_cause(faults: Iterable[Fault | None]) -> Fault | None:
    """Return the fault that explains the others: forward faults spread down the model, rerun faults up."""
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
