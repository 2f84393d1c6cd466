"""One call of `step`, `evaluate` or `predict` on one rank, from top to bottom.

1. The ranks agree on the batch.
2. Each follows its program: forward and backward passes of its stages, and transfers between them.
3. They exchange the loss and any fault. This is the step's one device synchronisation.
4. They complete the gradients: of tied weights, over replicas, and of the caller's own tensors.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe import tree
from revpipe.distributed.tied import Part
from revpipe.errors import ConfigError, StreamError
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.context import Autocast, StepContext
from revpipe.layers.graph import Deferred
from revpipe.layers.random_state import random_state_kept
from revpipe.runtime.agreement import agree
from revpipe.runtime.batch import joined
from revpipe.runtime.mailbox import Mailbox
from revpipe.runtime.stage import Tape
from revpipe.runtime.worker import Worker
from revpipe.schedule.actions import Message, Pass, Transfer
from revpipe.spans import span
from revpipe.streams import checks

_VERIFY_EVERY = 16  # steps between full reruns of one microbatch of checkpointed branches
_SPANS = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}


class Outcome(NamedTuple):
    loss: Tensor
    drift: float
    predictions: Any


class _Report(NamedTuple):
    """What a rank tells the others when its program is over."""

    findings: checks.Findings
    tied_parts: set[Part]
    with_gradients: set[str]  # parameters, where there are replicas
    undifferentiated: set[int]  # its layers whose output never needed a gradient


class Step:
    """`call` is the Pipeline's method, and `number` counts its earlier steps."""

    def __init__(self, worker: Worker, call: str, number: int, loss_scale: float | None) -> None:
        self.worker, self.mesh, self.call, self.training = worker, worker.mesh, call, call == "step"
        self.number, self.loss_scale = number, loss_scale
        self.gain = self.mesh.replicas * (loss_scale or 1.0)  # on all gradients; replicas are later averaged
        self.autocast = Autocast.for_layers(self.mesh.device)
        self.key = (torch.initial_seed(), number, self.mesh.replica)
        self.records: dict[tuple[int, int], checks.Record] = {}
        self.differentiable: set[int] = set()
        self.side: dict[int, dict[str, Any]] = {}
        self.tapes: dict[tuple[int, int], Tape] = {}  # by stage and microbatch, from F to B or I
        self.deferred: dict[tuple[int, int], Deferred] = {}  # likewise, from I to W
        self.outputs: dict[int, Any] = {}  # each microbatch's loss, or its predictions
        self.input_grads: list[tuple[Tensor, Tensor]] = []

    def run(self, inputs: Any, targets: Any, side: Mapping[str, Any]) -> Outcome:
        mesh, parameters = (
            self.mesh,
            [parameter for _, parameter in self.worker.weights.named(parameters=True)],
        )
        with torch.enable_grad():  # slices of a batch that needs a gradient must lead back to it
            self.batch, everyone = agree(self.worker, self.call, inputs, targets, side)
        self.peers = mesh.in_replica(everyone)
        total = math.fsum(weight for arguments in everyone for weight in arguments.weights)
        self.shares = [weight / (total or 1) for weight in everyone[mesh.rank].weights]

        try:
            # Backward runs outside autocast, as torch asks; it is switched on for each forward and rerun.
            with (
                mesh.watchdog.reporting_errors(),
                random_state_kept(mesh.device),
                torch.autocast(mesh.device.type, enabled=False, cache_enabled=False),
            ):
                had_no_grad = {id(parameter) for parameter in parameters if parameter.grad is None}
                self.follow_program()
                reports = mesh.control.gather(self.report())
                fault = checks.first_cause(report.findings.fault for report in reports)
                if self.training and not fault:
                    self.complete_weight_gradients(reports, had_no_grad)
                    self.complete_callers_gradients()
            # Under a LossScaler, NaN gradients make every rank skip the step.
            skipped = self.training and self.loss_scale is not None and fault and fault.kind == "non-finite"
            if fault and not skipped:
                raise StreamError(fault.message)
        except BaseException:
            for parameter in parameters if self.training else ():
                parameter.grad = None  # a partial gradient must never reach an optimizer
            raise
        for parameter in parameters if skipped else ():
            parameter.grad = torch.full_like(parameter, torch.nan) if parameter.requires_grad else None

        loss = (
            math.fsum(report.findings.loss or 0.0 for report in reports)
            if total and not skipped
            else math.nan
        )
        wide = any(parameter.dtype == torch.float64 for parameter in parameters)
        outputs = [self.outputs[m] for m in sorted(self.outputs)] if self.call == "predict" else []
        return Outcome(
            torch.tensor(loss, dtype=torch.float64 if wide else torch.float32),
            max(report.findings.drift for report in reports),
            (outputs if any(peer.ready_made for peer in self.peers) else joined(outputs))
            if outputs
            else None,
        )

    def follow_program(self) -> None:
        microbatches = next(len(peer.sizes) for peer in self.peers if peer.sizes is not None)
        self.schedule, program = self.worker.program(self.training, microbatches)
        self.mailbox = Mailbox(self.schedule, program, self.worker.transport, self.mesh.device)
        self.worker.tied.begin_step()
        for action in program:
            if isinstance(action, Transfer):
                self.mailbox.transfer(action)
                continue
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
        criterion = None
        if self.shares and self.batch.targets is not None:
            target, share = self.batch.targets[microbatch], self.shares[microbatch]
            criterion = self.worker.objective.criterion(target, share, self.mesh.device)
        return StepContext(
            self.mesh.device,
            self.autocast,
            self.side_leaves(microbatch),
            (*self.key, microbatch),
            self.training,
            verify=self.number % _VERIFY_EVERY == 0 and microbatch == 0,
            criterion=criterion,
            records=self.records,
            differentiable=self.differentiable,
        )

    def side_leaves(self, microbatch: int) -> dict[str, Any]:
        """Leaves of our own catch the gradients, which reach the caller's tensors once, summed over ranks."""
        if microbatch not in self.side:
            given = {name: pieces[microbatch % len(pieces)] for name, pieces in self.batch.side.items()}
            self.side[microbatch] = tree.map_tensors(
                given, lambda t: t.detach().requires_grad_(t.requires_grad)
            )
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
                self.input_grads.append((tensor, grad.to(tensor.device) / self.gain))

    def gradient_of(self, action: Pass) -> Gradient:
        if message := self.schedule.consumes(action):
            return self.mailbox.gradients.pop(message)
        loss = self.outputs[action.microbatch]
        return Gradient([torch.full_like(loss, self.shares[action.microbatch] * self.gain)])

    def report(self) -> _Report:
        worker, loss = self.worker, None
        for microbatch, share in enumerate(self.shares):  # in their order, whatever the schedule's
            part = self.outputs[microbatch].double() * share
            loss = part if loss is None else loss + part
        if self.mesh.nccl:
            self.mesh.watchdog.await_gpu()
        return _Report(
            checks.read(self.records.values(), rebuilt=self.training, loss=loss),
            worker.tied.collected(),
            worker.replicas.with_gradients(),
            worker.layers.keys() - self.differentiable if self.training else set(),
        )

    def complete_weight_gradients(self, reports: list[_Report], had_no_grad: set[int]) -> None:
        mesh, worker = self.mesh, self.worker
        worker.tied.add_up({part for report in mesh.in_replica(reports) for part in report.tied_parts})
        if mesh.replicas > 1:
            tied = {name for report in reports for name, _ in report.tied_parts}
            worker.replicas.synchronise(tied.union(*(report.with_gradients for report in reports)))
        if mesh.replicas > 2:  # the sum's order follows the place in the bucket, so tied copies may differ
            worker.tied.equalise_gradients()

        # Layers before one that let no gradient through may have got zeros, which weight decay would act on.
        copies = (
            [report.undifferentiated for report in reports[p :: mesh.pp_size]] for p in range(mesh.pp_size)
        )
        if barrier := max((layer for sets in copies for layer in set.intersection(*sets)), default=0):
            for usage in worker.weights.own:
                if max(usage.layers) < barrier and id(worker.weights[usage]) in had_no_grad:
                    worker.weights[usage].grad = None

    def complete_callers_gradients(self) -> None:
        """Carry backward on into the caller's inputs and side inputs, where they need a gradient."""
        mesh, pairs = self.mesh, self.input_grads
        specs = {name: spec for peer in self.peers for name, spec in peer.side_grads.items()}
        for name, spec in sorted(specs.items()):
            pieces = self.batch.side.get(name, [])
            given = tree.needing_grad(pieces)
            leaves = tree.needing_grad([self.side_leaves(m)[name] for m in range(len(pieces))])
            if not given and name in self.worker.side_names and pieces:
                raise ConfigError(
                    f"the side input {name!r} needs a gradient on other ranks, but not on {mesh.rank}"
                )
            for index, (shape, dtype) in enumerate(spec):
                total = torch.zeros(shape, dtype=dtype, device=mesh.device)
                if leaves and (grad := leaves[index].grad) is not None:
                    total.copy_(grad)
                mesh.all_reduce(total, mesh.pipeline_group())
                if given:
                    pairs.append((given[index], total.to(given[index].device) / self.gain))
        if pairs:
            torch.autograd.backward([tensor for tensor, _ in pairs], [grad for _, grad in pairs])
