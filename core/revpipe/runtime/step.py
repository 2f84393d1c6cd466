"""One call of `step`, `evaluate` or `predict` on one rank, from top to bottom.

1. The ranks agree on the batch, and on how its microbatches' losses add up.
2. Each follows its program: forward and backward passes of its stages, and transfers between them.
3. They exchange the loss and what their checks found. If that shows a wrong weighting or a poor grid, they
   undo what they did and go back to 1.
4. They complete the gradients: of tied weights, over replicas, and of the caller's own tensors.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe.errors import ConfigError, StreamError
from revpipe.layers import extras
from revpipe.layers.audit import Audit
from revpipe.layers.snapshot import Snapshot
from revpipe.runtime import hooks, report
from revpipe.runtime.attempt import Attempt
from revpipe.runtime.call import Call
from revpipe.runtime.executor import Work
from revpipe.runtime.loss.criteria import Weighting
from revpipe.streams.grid import MOST_TRIES, NO_GRID

_OUTGROWN = (
    "; its grid has been moved, but the gradients of the earlier steps since zero_grad are lost, so make "
    "those steps again"
)


class Outcome(NamedTuple):
    loss: Tensor
    drift: float
    predictions: Any
    metrics: dict[str, float]


class GradientsLost(StreamError):
    """A sudden overflow has spoilt accumulated gradients. Their steps will succeed if they are made again."""


class Step:
    """`prepare` is told each training step's weighting before it is used, and may refuse it."""

    def __init__(self, call: Call, loss_scale: float | None, prepare: Callable[[Weighting], None]) -> None:
        self._call, self._worker, self._mesh, self._training = call, call.worker, call.mesh, call.training
        self._loss_scale, self._prepare = loss_scale, prepare
        self.parameters = call.worker.weights.parameters
        self.make_audit: Callable[[], Audit] = Audit
        self._has_begun = False  # whether `.grad` may hold a part of this step's gradient

    def run(self) -> Outcome:
        worker, call = self._worker, self._call
        bits = worker.grids.bits
        if not self._training:
            try:
                return self._outcome(self._good_attempt(call, None), skipped=False)
            finally:
                worker.grids.move_to(bits)  # training must not depend on when it is evaluated

        snapshot = worker.snapshots.take()  # the executor puts back torch's generators
        try:
            with hooks.held_back(self.parameters):
                attempt = self._good_attempt(call, snapshot)
                if not attempt.fault:
                    attempt.complete_gradients()
        except BaseException:
            for parameter in self.parameters if self._has_begun else ():
                parameter.grad = None  # a partial gradient must never reach an optimizer
            snapshot.restore()
            raise
        if attempt.fault:  # under a LossScaler, NaN gradients make every rank skip the step
            snapshot.restore()
            for parameter in self.parameters:
                parameter.grad = torch.full_like(parameter, torch.nan) if parameter.requires_grad else None
        else:
            worker.snapshots.learn(snapshot)
            worker.outside = attempt.outside if call.sizes and worker.outside is None else worker.outside
        return self._outcome(attempt, skipped=bool(attempt.fault))

    def _good_attempt(self, call: Call, snapshot: Snapshot | None) -> Attempt:
        """Return the first attempt that had the right weighting and good grids."""
        worker = self._worker
        for _ in range(MOST_TRIES):
            weighting = None if call.name == "predict" else call.weighting()
            if weighting and self._training:
                self._prepare(weighting)
            if weighting and weighting.doubts_nan and not self._may_accumulate():
                weighting = replace(weighting, doubts_nan=False)  # to look at each loss would stall a GPU
            bits, self._has_begun = worker.grids.bits, True
            attempt = Attempt(call, self._work(call), weighting)
            attempt.run()
            fault = attempt.fault
            overflowed = fault and fault.kind == "overflow" and worker.grids.follows_at(fault.position)
            if problem := report.problem(worker, attempt.reports):
                raise ConfigError(problem)
            if fault and not overflowed:
                if self._training and self._loss_scale is not None and fault.kind == "non-finite":
                    return attempt
                raise StreamError(fault.message)
            extents = [extent for other in attempt.reports for extent in other.findings.extents]
            if worker.grids.follow(extents) and (not weighting or attempt.weighting_was_right()):
                return attempt
            if snapshot:
                self._undo(attempt, snapshot, bits)
                self._has_begun = False
        raise StreamError(NO_GRID)

    def _may_accumulate(self) -> bool:
        """Whether there may be earlier gradients, from which a NaN could not be taken back."""
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        return self._training and (not trained or any(parameter.grad is not None for parameter in trained))

    def _work(self, call: Call) -> Work:
        if not self._training:
            return call.work
        gain = self._mesh.replicas * (self._loss_scale or 1.0)  # replicas are later averaged
        return replace(
            call.work, gain=gain, audit=self.make_audit() if self._worker.outside is None else None
        )

    def _undo(self, attempt: Attempt, snapshot: Snapshot, bits: Mapping[str, int]) -> None:
        """Take back an attempt on the grids `bits`."""
        grids = self._worker.grids
        snapshot.restore()
        if not any(other.accumulates for other in attempt.reports):
            for owner in (*self.parameters, *attempt.outside):
                owner.grad = None
            return
        if attempt.fault:
            raise GradientsLost(attempt.fault.message.partition(";")[0] + _OUTGROWN)
        # To set earlier gradients aside in every step would double their memory. So this step's are
        # computed once more, with the other sign.
        moved = grids.bits
        grids.move_to(bits)
        try:
            attempt.negated().run()
        finally:
            grids.move_to(moved)
        snapshot.restore()

    def _outcome(self, attempt: Attempt, skipped: bool) -> Outcome:
        counted = self._mesh.in_all_replicas(attempt.reports)
        added_losses, metrics, _ = extras.totals([own for other in counted for own in other.extras])
        loss = math.fsum(other.loss for other in counted) + sum(added_losses.values())
        if skipped or not attempt.weighting or attempt.weighting.is_empty:
            loss = math.nan
        wide = any(parameter.dtype == torch.float64 for parameter in self.parameters)
        return Outcome(
            torch.tensor(loss, dtype=torch.float64 if wide else torch.float32),
            max(other.findings.drift for other in attempt.reports),
            attempt.predictions(),
            added_losses | metrics,
        )
