"""One attempt at a call: its passes, the ranks' reports on them, and the completion of its gradients."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe.cutting import absent
from revpipe.layers.closures import reads_only_its_arguments
from revpipe.runtime import callers, report
from revpipe.runtime.batch import Piece, joined
from revpipe.runtime.call import Call
from revpipe.runtime.executor import Executor, Work
from revpipe.runtime.loss import items
from revpipe.runtime.loss.criteria import BatchLoss, Predictions, WeightedLosses, Weighting
from revpipe.runtime.loss.rules import seen_in
from revpipe.runtime.report import Report
from revpipe.streams import checks


class Attempt:
    """`predict` has no `weighting`."""

    reports: list[Report]  # every rank's, once it has run
    fault: checks.Fault | None

    def __init__(self, call: Call, work: Work, weighting: Weighting | None) -> None:
        self._call, self._given, self.weighting = call, work, weighting
        self._worker, self._mesh = call.worker, call.mesh
        self._work = work = self._arranged(work, weighting) if weighting else work
        self._losses: WeightedLosses | BatchLoss | None = None
        self._predictions = Predictions()
        targets = work.batch.targets or []
        if weighting and call.is_last and weighting.waits:
            self._losses = BatchLoss(weighting, targets, work.sizes, work.gain)
        elif weighting and call.is_last:
            self._losses = WeightedLosses(weighting, targets, work.gain, self._mesh.device)
        self._executor = Executor(self._worker, work, self._losses or self._predictions)
        self.outside = self._worker.outside or []  # the tensors besides the model's that get a gradient

    def _arranged(self, work: Work, weighting: Weighting) -> Work:
        if weighting.merges:
            pieces = [Piece(m, 0, size) for m, size in enumerate(work.sizes)]
            with self._mesh.control.together(), torch.enable_grad():
                batch = work.batch.regrouped(work.sizes, [pieces] if any(work.sizes) else [])
            return replace(work, batch=batch, sizes=batch.sizes or ())
        if weighting.items and self._call.is_first:
            work = replace(work, batch=items.shared_out(work.batch, *weighting.items))
        return replace(work, waits=weighting.waits)

    def negated(self) -> "Attempt":
        """Return the same attempt with the gradient's other sign."""
        return Attempt(self._call, replace(self._given, gain=-self._given.gain, audit=None), self.weighting)

    def run(self) -> None:
        worker, mesh = self._worker, self._mesh
        owners = [*worker.weights.parameters, *self.outside]
        self._accumulates = any(owner.grad is not None for owner in owners)
        worker.copies.begin_step()
        self._executor.run()
        with mesh.watchdog.reporting_errors():
            self.reports = mesh.gather(self._report())
        for peer in mesh.in_replica(self.reports):
            worker.needs.learn(peer.needs)
        self.fault = checks.first_cause(other.findings.fault for other in self.reports)

    def weighting_was_right(self) -> bool:
        sights = [own for other in self._mesh.in_all_replicas(self.reports) for own in other.sights]
        return self._worker.weighers[self._call.name].confirms(sights)

    def predictions(self) -> Any:
        if not (outputs := [output for _, output in sorted(self._predictions.outputs.items())]):
            return None
        is_listed = any(peer.ready_made for peer in self._call.peers)
        return outputs if is_listed else joined(outputs, self._work.sizes)

    def _report(self) -> Report:
        worker, call, executor, losses = self._worker, self._call, self._executor, self._losses
        ranks = self._mesh.whole_replicas()[self._mesh.replica]
        shared = Counter(name for rank in ranks for name in call.everyone[rank].given)
        wanted: list[Mapping[Any, list[Tensor]]] = [
            executor.collector.values,
            {"losses": losses.values() if losses else []},
            report.samples_of(call.batch, frozenset(name for name, count in shared.items() if count > 1)),
            *({name: [value] for name, value in group.items()} for group in worker.copies.to_read()),
        ]
        if self._mesh.nccl:
            self._mesh.watchdog.await_gpu()
        findings, (reported, scores, samples, *checksums) = report.read(
            list(executor.records.values()), call.training, wanted
        )
        is_watched = losses and self.weighting and self.weighting.watched
        return Report(
            findings._replace(extents=worker.grids.ends(findings.extents)),
            losses.total([value for (value,) in scores["losses"]]) if losses else 0.0,
            seen_in([own.flows for own in losses.criteria], self._work.sizes)
            if losses and is_watched
            else [],
            worker.tied.collected(),
            worker.replicas.offer(),
            worker.copies.summary([{name: own[0][0] for name, own in group.items()} for group in checksums]),
            {name: report.digest(own) for name, own in samples.items()},
            call.is_last and any(target is not None for target in call.batch.targets or ()),
            set(self._side_gradients()),
            self._audit_leaves(),
            self._escaped(),
            self._accumulates,
            executor.collector.sums(reported),
            worker.needs.take_news(),
            worker.weights.change() or self._use_of_absent(),
        )

    def _caught_by_targets(self) -> list[tuple[Tensor, Tensor]]:
        return self._losses.caught() if self._losses else []

    def _audit_leaves(self) -> dict[tuple[int, ...], str]:
        """In the first step: what got a gradient besides parameters and side inputs, and in which layer."""
        if not (audit := self._work.audit):
            return {}
        ours = {parameter for _, parameter in self._worker.weights.named(parameters=True)}
        ours |= {*tree.flatten(self._executor.side)[0], *(leaf for _, leaf in self._caught_by_targets())}
        found = {leaf: layer for leaf, layer in audit.leaves.items() if leaf not in ours | audit.accounted}
        self.outside = list(found)
        self._accumulates |= bool(found)  # they may have had a gradient before
        return {tuple(leaf.shape): layer for leaf, layer in found.items()}

    def _use_of_absent(self) -> str | None:
        """Compiled and scripted code gets past an absent tensor's class."""
        return next((str(absent.refusal(leaf)) for leaf in self.outside if absent.name_of(leaf)), None)

    def _escaped(self) -> str | None:
        """A kept activation does no harm if the loss cannot be meant to read it."""
        if not self._work.audit or self._call.is_last:
            return None
        return self._work.audit.escaped(not reads_only_its_arguments(self._worker.objective.loss_fn))

    def _side_gradients(self) -> dict[tuple[str, int], Tensor]:
        """What this rank's layers gave to each side input's tensors, numbered over all its microbatches."""
        caught: dict[tuple[str, int], Tensor] = {}
        side = self._work.batch.side
        for name in {name for peer in self._call.peers for name in peer.side_grads} & side.keys():
            leaves = tree.needing_grad([self._executor.side_leaves(m)[name] for m in range(len(side[name]))])
            caught |= {(name, index): leaf.grad for index, leaf in enumerate(leaves) if leaf.grad is not None}
        return caught

    def complete_gradients(self) -> None:
        with self._mesh.watchdog.reporting_errors():
            self._sum_over_ranks()
            outside = self._carry_back()
        if self._mesh.replicas > 1 and any(other.tracked for other in self._call.everyone):
            callers.average_over_replicas(self._mesh, outside)

    def _sum_over_ranks(self) -> None:
        mesh, worker, reports = self._mesh, self._worker, self.reports
        parts = {
            part: layout for peer in mesh.in_replica(reports) for part, layout in peer.tied_parts.items()
        }
        worker.tied.add_up(parts)
        if mesh.replicas > 1:
            offered = [pair for other in reports for pair in other.offer.gradients.items()]
            offered += [
                (name, bool(layout)) for other in reports for (name, _), layout in other.tied_parts.items()
            ]
            worker.replicas.synchronise(
                offered,
                [other.offer for other in mesh.in_all_replicas(reports)[mesh.pp_rank :: mesh.pp_size]],
            )
        if mesh.replicas > 2:  # the sum's order follows the place in the bucket, so tied copies may differ
            worker.tied.equalise_gradients()

    def _carry_back(self) -> list[Tensor]:
        """Go on into the caller's tensors. Return the parameters behind them."""
        mesh, batch = self._mesh, self._work.batch
        specs = {name: spec for peer in self._call.peers for name, spec in peer.side_grads.items()}
        if self.weighting and self.weighting.merges:
            specs = callers.merged_specs(mesh, specs.keys(), batch.side)
        reached = {key for peer in mesh.in_replica(self.reports) for key in peer.side_grads}
        pairs = callers.side_gradients(self._worker, specs, batch.side, self._side_gradients(), reached)
        pairs += [(target, leaf.grad) for target, leaf in self._caught_by_targets() if leaf.grad is not None]
        return callers.carry_back([*self._executor.input_grads, *pairs], self._work.gain, mesh.replicas)
