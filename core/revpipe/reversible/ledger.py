"""Run-time proof that the streams held their values and were rebuilt rightly.

Everything is booked on the device, a few bytes a branch whatever the number of microbatches, and is
read once, when the step is over.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from revpipe.errors import DriftWarning
from revpipe.reversible import kernels
from revpipe.reversible.stream import Stream

DRIFT_LIMIT = 0.01
_SAMPLES = 64


class Fault(NamedTuple):
    kind: Literal["non-finite", "overflow", "rerun"]
    position: int
    message: str


class Audit(NamedTuple):
    fault: Fault | None
    drift: float  # the largest relative error of a rebuilt float stream
    also: list[float | None]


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


@dataclass
class Account:
    """The books of one branch, or of the input of a sequence."""

    name: str
    position: int
    stream: Stream
    entries: dict[str, Tensor] = field(default_factory=dict)

    def adding(self, update: Tensor, state: Tensor | None = None) -> None:
        """Note the magnitudes of a sum, since the conversion to int32 hides NaN, inf and overflow."""
        if not self.stream.exact or not update.numel():
            return
        state = update.new_zeros((), dtype=torch.int32) if state is None else state
        peaks = self.stream.run(kernels.magnitudes, update.detach(), state)
        known = self.entries.get("peaks")
        self.entries["peaks"] = peaks if known is None else torch.maximum(known, peaks)

    def original(self, state: Tensor) -> None:
        """Book a value that `rebuilt` must cancel."""
        mark = self._mark(state)
        self._book("balance", mark)
        if not self.stream.exact:
            self._book("energy", mark.square())

    def rebuilt(self, state: Tensor) -> None:
        self._book("balance", -self._mark(state))

    def _mark(self, state: Tensor) -> Tensor:
        if self.stream.exact:
            return self.stream.run(kernels.checksum, state)
        flat = state.reshape(-1)
        sample = flat[:: (flat.numel() // _SAMPLES) | 1][:_SAMPLES].double()
        return torch.nn.functional.pad(sample, (0, _SAMPLES - len(sample)))

    def _book(self, key: str, amount: Tensor) -> None:
        self.entries[key] = self.entries[key] + amount if key in self.entries else amount

    def _range_fault(self, peaks: list[float]) -> Fault | None:
        if not all(map(math.isfinite, peaks)):
            advice = "lower the learning rate, check the data, or in fp16 use a LossScaler"
            return Fault("non-finite", self.position, f"{self.name} gave NaN or inf; {advice}")
        bits = self.stream.fraction_bits
        reach, limit = max(peaks[:2]) + max(peaks[2:]) / self.stream.scale, 2 ** (31 - bits)
        if reach * self.stream.scale < 2**31 - 256:  # the magnitudes were rounded to fp32
            return None
        message = (
            f"{self.name} overflows the exact stream: values reach {reach:.6g} and fraction_bits={bits} "
            f"holds ±{limit}; lower fraction_bits or scale the values down"
        )
        return Fault("overflow", self.position, message)

    def _rerun_fault(self) -> Fault:
        message = (
            f"{self.name} gave other bits when rerun, so the gradient would be wrong; make it deterministic "
            "(no generator, counter or cache of its own, no atomic kernels) or use activations='store'"
        )
        return Fault("rerun", self.position, message)


def audit(accounts: Iterable[Account], *, balanced: bool, also: Sequence[Tensor | None] = ()) -> Audit:
    """Read the books, and the scalars `also`, with one device synchronisation.

    `balanced` says that everything booked has been rebuilt by now.
    """
    booked = [
        (account, key, entry)
        for account in accounts
        for key, entry in account.entries.items()
        if balanced or key == "peaks"
    ]
    wanted = [entry for _, _, entry in booked] + [scalar for scalar in also if scalar is not None]
    numbers = iter(torch.cat([entry.double().reshape(-1) for entry in wanted]).tolist() if wanted else [])
    faults: list[Fault | None] = []
    drift = error = 0.0
    for account, key, entry in booked:
        values = [next(numbers) for _ in range(entry.numel())]
        if key == "peaks":
            faults.append(account._range_fault(values))
        elif account.stream.exact:
            faults.append(account._rerun_fault() if values[0] else None)
        elif key == "balance":
            error = math.hypot(*values)
        elif energy := sum(values):
            relative = error / math.sqrt(energy)
            drift = max(drift, math.inf if math.isnan(relative) else relative)
    return Audit(first_cause(faults), drift, [None if scalar is None else next(numbers) for scalar in also])
