"""One call of `step`, `evaluate` or `predict` on one rank, from top to bottom.

1. The ranks agree on the batch.
2. Each follows its program: forward and backward passes of its stages, and transfers between them.
3. They exchange the loss and what their checks found. Only this reads values from the device.
4. They complete the gradients: of tied weights, over replicas, and of the caller's own tensors.
"""

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe import tree
from revpipe.distributed.gradients import added
from revpipe.errors import ConfigError, StreamError
from revpipe.layers import extras
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.audit import Audit
from revpipe.layers.context import Autocast, StepContext
from revpipe.layers.graph import Deferred
from revpipe.layers.random_state import random_state_kept
from revpipe.runtime import callers, objective, report
from revpipe.runtime.agreement import agree
from revpipe.runtime.batch import joined
from revpipe.runtime.mailbox import Mailbox
from revpipe.runtime.report import Report
from revpipe.runtime.stage import Tape
from revpipe.runtime.worker import Worker
from revpipe.schedule.actions import Message, Pass, Transfer
from revpipe.spans import span
from revpipe.streams import checks

_SPANS = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}


class Outcome(NamedTuple):
    loss: Tensor
    drift: float
    predictions: Any
    extents: list[checks.Extent]
    doubts: list[str]
    metrics: dict[str, float]


class Step:
    """`call` is the Pipeline's method, and `number` counts its earlier steps."""

    def __init__(self, worker: Worker, call: str, number: int, loss_scale: float | None) -> None:
        self.worker, self.mesh, self.call, self.training = worker, worker.mesh, call, call == "step"
        self.loss_scale = loss_scale
        self.gain = self.mesh.replicas * (loss_scale or 1.0)  # on all gradients; replicas are later averaged
        self.autocast = Autocast.for_layers(self.mesh.device)
        self.number = number
        self.parameters = [parameter for _, parameter in worker.weights.named(parameters=True)]
        self.audit = Audit() if self.training and worker.outside is None else None
        self.token, self.collector = object(), extras.Collector(self.gain)
        self.records: dict[tuple[int, int], checks.Record] = {}
        self.side: dict[int, dict[str, Any]] = {}
        self.uploads: dict[str, Any] = {}  # the side inputs of the present pass, on the device
        self.tapes: dict[tuple[int, int], Tape] = {}  # by stage and microbatch, from F to B or I
        self.deferred: dict[tuple[int, int], Deferred] = {}  # likewise, from I to W
        self.outputs: dict[int, Any] = {}  # each microbatch's loss, or its predictions
        self.input_grads: list[tuple[Tensor, Tensor]] = []
        self.doubts: list[str] = []

    def run(self, inputs: Any, targets: Any, side: Mapping[str, Any]) -> Outcome:
        mesh, worker = self.mesh, self.worker
        with torch.enable_grad():  # slices of a batch that needs a gradient must lead back to it
            self.batch, self.everyone = agree(worker, self.call, inputs, targets, side)
        # Tensor-parallel shards have copies of their activations, and so need the same dropout.
        self.key = (self.everyone[mesh.rank_of(mesh.pp_rank, tp_rank=0)].seed, self.number, mesh.replica)
        self.peers = mesh.in_replica(self.everyone)
        self.sizes = self.sizes_in(mesh.replica)
        self.samples = sum(sum(self.sizes_in(replica)) for replica in range(mesh.replicas))
        own = self.everyone[mesh.rank]
        weight = math.fsum(w for other in mesh.in_all_replicas(self.everyone) for w in other.weights)
        self.losses = objective.Losses(
            worker.objective,
            self.batch.targets or [],
            [part / (weight or 1) for part in own.weights],
            own.sizes if own.watched else None,
            self.gain,
            mesh.device,
        )

        try:
            # Backward runs outside autocast, as torch asks; it is switched on for each forward and rerun.
            with (
                mesh.watchdog.reporting_errors(),
                random_state_kept(mesh.device),
                torch.autocast(mesh.device.type, enabled=False, cache_enabled=False),
            ):
                self.set_earlier_gradients_aside()
                worker.copies.begin_step()
                with worker.foreign.watched(), worker.tied.catching_strays():
                    self.follow_program()
                reports = mesh.control.gather(self.report())
                for peer in mesh.in_replica(reports):
                    worker.needs.learn(peer.needs)
                problem = worker.copies.problem([other.checksums for other in reports])
                fault = checks.first_cause(other.findings.fault for other in reports)
                counted = mesh.in_all_replicas(reports)
                total = objective.total([other.tally for other in counted if other.tally], mesh.replica)
                added_losses, metrics, clash = extras.totals([s for other in counted for s in other.extras])
                if self.training and total.uneven and added_losses:
                    problem = problem or objective.UNKNOWN_WEIGHT
                problem = problem or clash
                if self.training and not (problem or fault):
                    self.complete_gradients(reports, total)
            if problem:
                raise ConfigError(problem)
            # Under a LossScaler, NaN gradients make every rank skip the step.
            skipped = self.training and self.loss_scale is not None and fault and fault.kind == "non-finite"
            if fault and not skipped:
                raise StreamError(fault.message)
        except BaseException:
            for parameter in self.parameters if self.training else ():
                parameter.grad = None  # a partial gradient must never reach an optimizer
            raise
        for parameter in self.parameters if skipped else ():
            parameter.grad = torch.full_like(parameter, torch.nan) if parameter.requires_grad else None

        wide = any(parameter.dtype == torch.float64 for parameter in self.parameters)
        loss = total.loss + sum(added_losses.values()) if weight and not skipped else math.nan
        return Outcome(
            torch.tensor(loss, dtype=torch.float64 if wide else torch.float32),
            max(other.findings.drift for other in reports),
            self.predictions(),
            [extent for other in reports for extent in other.findings.extents],
            [*self.doubts, *filter(None, [total.doubt]), *report.doubts(reports, mesh.whole_replicas())],
            added_losses | metrics,
        )

    def sizes_in(self, replica: int) -> tuple[int, ...]:
        peers = self.mesh.in_replica(self.everyone, replica)
        return next(peer.sizes for peer in peers if peer.sizes is not None)

    def predictions(self) -> Any:
        if self.call != "predict" or not self.outputs:
            return None
        outputs = [self.outputs[m] for m in sorted(self.outputs)]
        return outputs if any(peer.ready_made for peer in self.peers) else joined(outputs, self.sizes)

    def set_earlier_gradients_aside(self) -> None:
        """If this step's gradient is likely to need a factor at its end, which theirs must not get."""
        owners = [*self.parameters, *(self.worker.outside or ())] if self.training else []
        self.accumulates = any(owner.grad is not None for owner in owners)
        self.earlier: list[tuple[Tensor, Tensor]] = []
        likely = self.worker.uneven_loss or any(other.padded for other in self.everyone)
        if self.accumulates and likely and any(other.watched for other in self.everyone):
            self.earlier = [(owner, owner.grad) for owner in owners if owner.grad is not None]
            self.accumulates = False
            for owner in owners:
                owner.grad = None

    def follow_program(self) -> None:
        self.schedule, program = self.worker.program(self.training, len(self.sizes))
        self.mailbox = Mailbox(self.schedule, program, self.worker.transport)
        for action in program:
            if isinstance(action, Transfer):
                self.mailbox.transfer(action)
                continue
            if self.mesh.nccl and self.mesh.pp_size > 1:
                # A message's memory cannot be reused until the GPU is done with it. If the host queued
                # several passes ahead, a rank's memory would grow with the number of microbatches.
                self.mesh.watchdog.await_gpu()
            if (message := self.schedule.consumes(action)) and not message.forward:
                self.rerun_ahead(action, message)
            self.mailbox.wait_for(message)
            with span(_SPANS[action.kind], action):
                if action.kind == "F":
                    self.forward(action)
                elif action.kind == "W":
                    jobs = self.deferred.pop((action.stage, action.microbatch))
                    while jobs:
                        jobs.pop(0)()
                else:
                    self.backward(action)
            self.uploads.clear()

    def forward(self, action: Pass) -> None:
        stage, microbatch = self.worker.stages[action.stage], action.microbatch
        output, tape = stage.forward(self.input_of(action), self.context(microbatch))
        if self.training:
            self.tapes[action.stage, microbatch] = tape
        if message := self.schedule.produces(action):
            self.mailbox.activations[message] = output
            if self.training:
                self.mailbox.expect_answer(message, stage.needs_output)
        else:
            self.outputs[microbatch] = output.value()

    def input_of(self, action: Pass) -> Activation:
        if not (message := self.schedule.consumes(action)):
            assert self.batch.inputs is not None
            return Activation.of(self.batch.inputs[action.microbatch]).to(self.mesh.device)
        if self.training:
            self.mailbox.expect_answer(message, self.worker.stages[action.stage].returns_input)
        return self.mailbox.activations.pop(message)

    def context(self, microbatch: int) -> StepContext:
        return StepContext(
            self.mesh.device,
            self.autocast,
            self.side_leaves(microbatch),
            (*self.key, microbatch),
            self.training,
            criterion=self.losses.each[microbatch] if self.losses.each else None,
            local_side=self.worker.local_side,
            audit=self.audit,
            share=self.sizes[microbatch] / (self.samples or 1),
            step=self.token,
            records=self.records,
            collector=self.collector,
            uploads=self.uploads,
        )

    def side_leaves(self, microbatch: int) -> dict[str, Any]:
        """Leaves of our own catch the gradients, which reach the caller's tensors once, summed over ranks."""
        if microbatch not in self.side:
            given = {name: pieces[microbatch % len(pieces)] for name, pieces in self.batch.side.items()}
            self.side[microbatch] = tree.map_tensors(given, objective.own_leaf)
        return self.side[microbatch]

    def rerun_ahead(self, action: Pass, message: Message) -> None:
        """The first rerun of a backward pass needs no gradient, so it fills the time of waiting for one."""
        if (streams := self.mailbox.wait_for_streams(message)) is not None:
            with span("backward", action):
                self.worker.stages[action.stage].rerun_last(
                    self.tapes[action.stage, action.microbatch], streams
                )

    def backward(self, action: Pass) -> None:
        stage, key = self.worker.stages[action.stage], (action.stage, action.microbatch)
        deferred = self.deferred.setdefault(key, []) if action.kind == "I" else None
        message = self.schedule.produces(action)
        send_ahead = partial(self.mailbox.send_ahead, message) if message else None
        gradient = stage.backward(self.tapes.pop(key), self.gradient_of(action), deferred, send_ahead)
        if message:
            self.mailbox.gradients[message] = gradient
            return
        assert self.batch.inputs is not None
        given = tree.flatten(self.batch.inputs[action.microbatch])[0]
        for tensor, grad in zip(given, gradient.tensors, strict=True):
            if tensor.requires_grad and grad is not None:
                self.input_grads.append((tensor, grad))

    def gradient_of(self, action: Pass) -> Gradient:
        if message := self.schedule.consumes(action):
            return self.mailbox.gradients.pop(message)
        return Gradient([self.losses.each[action.microbatch].gradient(self.outputs[action.microbatch])])

    def report(self) -> Report:
        worker, losses = self.worker, self.losses
        worker.weights.refuse_additions()
        ranks = self.mesh.whole_replicas()[self.mesh.replica]
        shared = Counter(name for rank in ranks for name in self.everyone[rank].given)
        copies = worker.copies.to_read(worker.foreign.read)
        wanted: list[Mapping[Any, list[Tensor]]] = [
            self.collector.values,
            {"losses": [self.outputs[m] for m in range(len(losses.each))], "counts": losses.counts()},
            report.samples_of(self.batch, frozenset(name for name, count in shared.items() if count > 1)),
            *({name: [value] for name, value in group.items()} for group in copies),
        ]
        if self.mesh.nccl:
            self.mesh.watchdog.await_gpu()
        findings, (reported, scores, samples, *checksums) = report.read(
            list(self.records.values()), self.training, wanted
        )
        values, counts = ([value for (value,) in scores[key]] for key in ("losses", "counts"))
        is_last = worker.schedule.stages - 1 in worker.stages
        outside = self.outside_leaves()
        return Report(
            findings,
            losses.tally(values, counts) if is_last else None,
            worker.tied.collected(),
            worker.replicas.offer(),
            worker.copies.summary([{name: own[0][0] for name, own in group.items()} for group in checksums]),
            {name: report.digest(own) for name, own in samples.items()},
            set(self.side_gradients()),
            {tuple(leaf.shape): layer for leaf, layer in outside.items()},
            self.audit.escaped() if self.audit and not is_last else None,
            self.accumulates,
            self.collector.sums(reported),
            worker.needs.take_news(),
        )

    def outside_leaves(self) -> dict[Tensor, str]:
        """In the first step: what got a gradient besides parameters and side inputs, and in which layer."""
        if not self.audit:
            return {}
        ours = {*self.parameters, *tree.flatten(self.side)[0], *(leaf for _, leaf in self.losses.caught())}
        ours |= self.audit.accounted
        found = {leaf: layer for leaf, layer in self.audit.leaves.items() if leaf not in ours}
        self.worker.outside = list(found) if self.sizes else None
        return found

    def side_gradients(self) -> dict[tuple[str, int], Tensor]:
        """What this rank's layers gave to each side input's tensors, numbered over all its microbatches."""
        caught: dict[tuple[str, int], Tensor] = {}
        for name in {name for peer in self.peers for name in peer.side_grads} & self.batch.side.keys():
            leaves = tree.needing_grad([self.side_leaves(m)[name] for m in range(len(self.batch.side[name]))])
            caught |= {(name, index): leaf.grad for index, leaf in enumerate(leaves) if leaf.grad is not None}
        return caught

    def complete_gradients(self, reports: list[Report], total: objective.Total) -> None:
        mesh, worker, peers = self.mesh, self.worker, self.mesh.in_replica(reports)
        worker.tied.add_up({part: layout for peer in peers for part, layout in peer.tied_parts.items()})
        if total.uneven:
            self.rescale(total.factor, any(other.accumulates for other in reports))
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
        for owner, grad in self.earlier:
            owner.grad = grad if owner.grad is None else added(grad, owner.grad)

        specs = {name: spec for peer in self.peers for name, spec in peer.side_grads.items()}
        reached = {key for peer in peers for key in peer.side_grads}
        pairs = callers.side_gradients(worker, specs, self.batch.side, self.side_gradients(), reached)
        pairs += [(target, leaf.grad) for target, leaf in self.losses.caught() if leaf.grad is not None]
        modules = callers.carry_back([*self.input_grads, *pairs], self.gain / total.factor, mesh.replicas)
        if mesh.replicas > 1 and not worker.outside_checked and any(other.tracked for other in self.everyone):
            worker.outside_checked = True
            self.doubts += [] if callers.were_averaged(worker, modules) else [callers.NOT_AVERAGED]

    def rescale(self, factor: float, accumulates: bool) -> None:
        """`accumulates`: on some rank, earlier steps' gradients are mixed with this one's."""
        self.worker.uneven_loss = True
        if accumulates:
            self.doubts.append(objective.MISWEIGHTED)
            return
        for owner in (*self.parameters, *(self.worker.outside or ())):
            if owner.grad is not None:
                owner.grad.mul_(factor)
