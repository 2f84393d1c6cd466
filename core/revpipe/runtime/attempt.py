"""One attempt at a call: this rank's passes, and then every rank's report on its own.

An attempt can be invalid although nothing is at fault, since its weighting of the microbatches, the grids of
its streams and the tensors that cross each cut were chosen beforehand. The caller then makes another.

All checks are read from the device in one wait, for the reports, so that the host can run ahead until then.
Targets that are on a GPU cost one more wait, since they are counted before the step.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe.checks.batches import SameBatch
from revpipe.checks.check import Check
from revpipe.checks.graphs import UnchangedModel
from revpipe.distributed.buckets import Averaging
from revpipe.errors import ConfigError, StreamError
from revpipe.layers import extras
from revpipe.layers.extras import Sum
from revpipe.runtime.batch import Piece, side_named
from revpipe.runtime.call import Call
from revpipe.runtime.loss import items
from revpipe.runtime.loss.criteria import BatchLoss, Predictions, WeightedLosses, Weighting
from revpipe.runtime.loss.rules import CountTable, count_table
from revpipe.runtime.microbatches import Microbatches, Work
from revpipe.streams import checks


class Result(NamedTuple):
    loss: Tensor
    drift: float
    metrics: dict[str, float]
    is_unsplit: bool  # the loss was called on all of a replica's outputs at once


class Report(NamedTuple):
    """What a rank tells the others when its program is over."""

    findings: checks.Findings  # of the checks on streams and reruns
    loss: float  # its replica's part of it, on a rank with the last stage
    counts: CountTable  # likewise
    extras: list[tuple[str, Sum]]
    updates: Any  # for the model on the other stages
    collected: list[Any]  # by each check


class Attempt:
    """It runs the passes once, and judges the ranks' reports. A call without a loss has no `weighting`."""

    microbatches: Microbatches  # these three once it has run
    reports: list[Report]
    fault: checks.Fault | None

    def __init__(self, call: Call, work: Work, weighting: Weighting | None) -> None:
        self._call, self.weighting = call, weighting
        self._worker, self._mesh = call.worker, call.mesh
        self.work = work = self._arranged(work, weighting) if weighting else work
        self.losses: WeightedLosses | BatchLoss | None = None
        self.predictions = Predictions()
        if weighting and call.is_last:
            if weighting.waits:
                self.losses = BatchLoss(weighting, work.batch.targets or [], work.sizes, work.gain)
            else:
                self.losses = WeightedLosses(
                    weighting, work.batch.targets or [], work.gain, self._mesh.device
                )
            if work.audit:
                work.audit.accounted.update(leaf for _, leaf in self.losses.caught())

    def _arranged(self, work: Work, weighting: Weighting) -> Work:
        if weighting.merges:
            pieces = [Piece(m, 0, size) for m, size in enumerate(work.sizes)]
            with self._mesh.control.together(), torch.enable_grad():
                batch = work.batch.regrouped(work.sizes, [pieces] if any(work.sizes) else [])
            return replace(work, batch=batch, sizes=batch.sizes or ())
        if weighting.items and self._call.is_first:
            work = replace(work, batch=items.shared_out(work.batch, *weighting.items))
        return replace(work, waits=weighting.waits)

    def run(self, *more_checks: Check, averaging: Averaging | None = None) -> None:
        """Run the passes, exchange the reports, and raise a ConfigError if any check refuses the call."""
        worker, mesh = self._worker, self._mesh
        all_checks = [UnchangedModel(worker.weights), worker.equal_copies, self._same_batch(), *more_checks]
        for check in all_checks:
            check.begin()
        self.microbatches = worker.run(self.work, self.losses or self.predictions, averaging)
        with mesh.watchdog.reporting_errors():
            self.reports = mesh.gather(self._report(all_checks))
        self._had_all_tensors = worker.model.update([report.updates for report in self.reports])
        faults = (report.findings.fault for report in self.reports)
        self.fault = checks.first_cause(faults) if self._had_all_tensors else None
        for number, check in enumerate(all_checks):
            if refusal := check.verdict([report.collected[number] for report in self.reports]):
                raise ConfigError(refusal)
        self._counted = mesh.in_all_replicas(self.reports)  # each sample once
        self._extra_losses, self._metrics = extras.totals(
            [own for one in self._counted for own in one.extras]
        )

    def _same_batch(self) -> SameBatch:
        call, mesh = self._call, self._mesh
        givers = Counter(
            name for rank in mesh.whole_replicas()[mesh.replica] for name in call.everyone[rank].given
        )
        shared = {name: pieces for name, pieces in call.batch.arguments().items() if givers[name] > 1}
        uses_targets = call.is_last and any(target is not None for target in call.batch.targets or ())
        return SameBatch(mesh, shared, side_named(dict.fromkeys(self._worker.later_names)), uses_targets)

    def _report(self, all_checks: Sequence[Check]) -> Report:
        worker, losses, collector = self._worker, self.losses, self.microbatches.collector
        wanted: list[Mapping[Any, Sequence[Tensor]]] = [
            collector.values,
            {"losses": losses.values() if losses else []},
        ]
        wanted += [check.wanted() for check in all_checks]
        if self._mesh.nccl:
            self._mesh.watchdog.await_gpu()
        # All is read from the device at once.
        tensors = [tensor for group in wanted for own in group.values() for tensor in own]
        findings, values = checks.read(
            self.microbatches.records.values(), rebuilt=self.work.has_backward, others=tensors
        )
        rest = iter(values)
        reported, scores, *for_checks = (
            {name: [next(rest) for _ in own] for name, own in group.items()} for group in wanted
        )
        counts = []
        if losses and self.weighting and self.weighting.traced:
            counts = count_table([criterion.lineages for criterion in losses.criteria], self.work.sizes)
        return Report(
            findings=findings._replace(extents=worker.grids.ends(findings.extents)),
            loss=losses.total([value for (value,) in scores["losses"]]) if losses else 0.0,
            counts=counts,
            extras=collector.sums(reported),
            updates=worker.model.pop_updates(),
            collected=[check.collect(own) for check, own in zip(all_checks, for_checks, strict=True)],
        )

    def judge(self) -> bool:
        """Say whether its grids and its weighting were right, and correct them for the next attempt.

        Raises:
            StreamError: For a fault that no other grid would mend.
        """
        fault, grids = self.fault, self._worker.grids
        if not self._had_all_tensors:
            return False
        if fault and not grids.can_mend(fault):
            raise StreamError(fault.message)
        if not grids.adapt(extent for report in self.reports for extent in report.findings.extents):
            return False
        counts = [row for report in self._counted for row in report.counts]
        return not self.weighting or self._call.weigher.confirms(counts)

    def result(self) -> Result:
        loss = math.fsum(report.loss for report in self._counted) + sum(self._extra_losses.values())
        if self.fault or not self.weighting or self.weighting.is_empty:
            loss = math.nan
        is_wide = torch.float64 in map(attrgetter("dtype"), self._worker.weights.parameters)
        return Result(
            torch.tensor(loss, dtype=torch.float64 if is_wide else torch.float32),
            max(report.findings.drift for report in self.reports),
            self._extra_losses | self._metrics,
            bool(self.weighting and (self.weighting.waits or self.weighting.merges)),
        )
