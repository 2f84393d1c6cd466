"""One call of step, evaluate or predict: agree on the batch, run the program, agree on the result."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe.errors import ConfigError, RankError, RevpipeError, StreamError
from revpipe.pipeline.batch import Batch, Intent, loss_weights, reconcile, split
from revpipe.pipeline.ends import BatchEnds, LossFn
from revpipe.pipeline.executor import Executor
from revpipe.pipeline.flow import spec_of
from revpipe.pipeline.layers import Layer
from revpipe.pipeline.mesh import Mesh
from revpipe.pipeline.plan import Plan
from revpipe.pipeline.stage import Stage
from revpipe.pipeline.transport import Transport
from revpipe.pipeline.weights import Weights
from revpipe.reversible.ledger import Fault, audit, first_cause
from revpipe.reversible.replay import Autocast, random_state_kept
from revpipe.reversible.side import check_named, side_names
from revpipe.schedule.actions import Program, Schedule
from revpipe.schedule.generators import forward_only, generate
from revpipe.schedule.lowering import lower
from revpipe.schedule.table import is_file

_VERIFY_EVERY = 16  # steps between full reruns of one microbatch of checkpointed branches
_CACHED_PROGRAMS = 16


@dataclass(frozen=True)
class Objective:
    loss_fn: LossFn
    loss_weight: Callable[[Any], Any] | None


@dataclass(frozen=True)
class Outcome:
    loss: Tensor
    drift: float
    predictions: Any


@dataclass(frozen=True)
class _Report:
    loss: float | None
    fault: Fault | None
    drift: float
    touched: Any
    tracked: set[int]


class Engine:
    def __init__(
        self,
        mesh: Mesh,
        weights: Weights,
        layers: Mapping[int, Layer],
        objective: Objective,
        all_side_names: frozenset[str],
    ) -> None:
        self._mesh, self._weights, self._layers, self._objective = mesh, weights, layers, objective
        self._all_side_names = all_side_names
        self._own_side_names = frozenset().union(*(side_names(layer.module) for layer in layers.values()))
        self.transport = Transport(mesh)

    def follow(self, plan: Plan, schedule: Schedule, is_branch: list[bool]) -> None:
        """Build this rank's stages. The plan must keep the layers where they are."""
        self._plan, self.schedule = plan, schedule
        self._ordinary = {index for index, branch in enumerate(is_branch) if not branch}
        self._programs: dict[tuple[bool, int], tuple[Schedule, Program]] = {}
        reversed_ = {i: branch and plan.activations[i] == "reverse" for i, branch in enumerate(is_branch)}
        self._stages = {
            stage: Stage(
                [self._layers[index] for index in range(start, end)],
                plan.activations,
                reversed_,
                self._weights.scope,
                immediate=stage == schedule.stages - 1 and schedule.immediate,
            )
            for stage, (start, end) in enumerate(pairwise(plan.bounds))
            if schedule.placement[stage] == self._mesh.place
        }

    def _program(self, training: bool, microbatches: int) -> tuple[Schedule, Program]:
        if (training, microbatches) not in self._programs:
            schedule = self.schedule
            if not training or not microbatches:
                schedule = forward_only(schedule.placement, microbatches)
            elif microbatches <= schedule.microbatches:
                schedule = schedule.truncated(microbatches)
            else:
                schedule = generate(schedule.name, schedule.ranks, microbatches, self._plan.chunks_per_rank)
            if len(self._programs) >= _CACHED_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[training, microbatches] = schedule, lower(schedule)[self._mesh.place]
        return self._programs[training, microbatches]

    def _intend(self, call: str, inputs: Any, targets: Any, side: Mapping[str, Any]) -> tuple[Batch, Intent]:
        mesh, schedule = self._mesh, self.schedule
        check_named(side, self._all_side_names)
        batch = split(inputs, targets, side, schedule.microbatches)
        scores = schedule.stages - 1 in self._stages and call != "predict"
        if 0 in self._stages and inputs is None:
            raise ConfigError(f"rank {mesh.rank} has the first stage, so its inputs cannot be None")
        if scores and targets is None:
            raise ConfigError(f"rank {mesh.rank} has the last stage, so its targets cannot be None")
        if call == "step" and is_file(self._plan.schedule) and len(batch.sizes or ()) > schedule.microbatches:
            raise ConfigError(f"schedule {schedule.name} has only {schedule.microbatches} microbatches")
        tracked = {
            name: [t for t in tree.flatten(pieces)[0] if t.requires_grad]
            for name, pieces in batch.side.items()
        }
        autocast = Autocast.current(mesh.device)
        return batch, Intent(
            call,
            str(autocast.dtype) if autocast.enabled else "off",
            batch.sizes,
            batch.ready_made,
            frozenset(batch.side),
            self._own_side_names - batch.side.keys(),
            {name: spec_of(tensors) for name, tensors in tracked.items() if tensors and call == "step"},
            loss_weights(batch, self._objective.loss_weight) if scores else None,
        )

    def _agree(
        self, call: str, inputs: Any, targets: Any, side: Mapping[str, Any]
    ) -> tuple[Batch, list[Intent]]:
        """Bad arguments on any rank raise on all, before anything has changed."""
        try:
            batch, intent = self._intend(call, inputs, targets, side)
        except Exception as error:
            self._mesh.gather(self._mesh.shareable(error))
            raise
        intents = self._mesh.gather(intent)
        for other in intents:
            if isinstance(other, RevpipeError):
                raise other
            if not isinstance(other, Intent):
                raise RankError(f"rank {self._mesh.rank} called {call}, but another rank did not")
        return batch, intents

    def run(
        self,
        call: str,
        inputs: Any,
        targets: Any,
        side: Mapping[str, Any],
        step: int,
        loss_scale: float | None,
    ) -> Outcome:
        mesh, training = self._mesh, call == "step"
        with torch.enable_grad():  # slices of a batch that needs a gradient must lead back to it
            batch, intents = self._agree(call, inputs, targets, side)
        microbatches = reconcile(intents, mesh.ranks)[mesh.replica]
        total = math.fsum(weight for intent in intents for weight in intent.weights or ())
        ends = BatchEnds(
            batch,
            mesh.device,
            (torch.initial_seed(), step, mesh.replica),
            Autocast.current(mesh.device),
            training,
            None if call == "predict" else self._objective.loss_fn,
            [weight / (total or 1) for weight in intents[mesh.rank].weights or ()],
            gain=mesh.replicas * (loss_scale or 1.0),
            verify=step % _VERIFY_EVERY == 0,
        )
        try:
            # Backward runs outside autocast, as torch asks; each op switches it on for its forward.
            with (
                mesh.in_step(),
                random_state_kept(mesh.device),
                torch.autocast(mesh.device.type, enabled=False),
            ):
                reports = self._execute(ends, microbatches)
                fault = first_cause(report.fault for report in reports)
                if training and not fault:
                    self._weights.finish_step([report.touched for report in reports])
                    severed = self._ordinary.difference(*(report.tracked for report in reports))
                    self._weights.forget_before(max(severed, default=0))
                    self._pass_on_gradients(ends, intents)
            skipped = training and loss_scale is not None and fault is not None and fault.kind == "non-finite"
            if fault and not skipped:
                raise StreamError(fault.message)
        except BaseException:
            if training:  # a partial gradient must never reach an optimizer
                for _, parameter in self._weights.named(parameters=True):
                    parameter.grad = None
            raise
        if skipped:
            for _, parameter in self._weights.named(parameters=True):
                parameter.grad = torch.full_like(parameter, torch.nan) if parameter.requires_grad else None
        loss = math.fsum(r.loss for r in reports if r.loss is not None) if total and not skipped else math.nan
        wide = any(p.dtype == torch.float64 for _, p in self._weights.named(parameters=True))
        return Outcome(
            torch.tensor(loss, dtype=torch.float64 if wide else torch.float32),
            max(report.drift for report in reports),
            ends.predictions(as_list=any(intents[mesh.rank_of(p)].ready_made for p in range(mesh.ranks))),
        )

    def _execute(self, ends: BatchEnds, microbatches: int) -> list[_Report]:
        schedule, program = self._program(ends.training, microbatches)
        self._weights.begin_step()
        Executor(schedule, self._stages, self.transport, ends).run(program)
        loss = ends.loss()
        self._mesh.await_device()
        fault, drift, (value,) = audit(ends.accounts.values(), balanced=ends.training, also=[loss])
        return self._mesh.gather(_Report(value, fault, drift, self._weights.touched(), ends.tracked))

    def _pass_on_gradients(self, ends: BatchEnds, intents: list[Intent]) -> None:
        """Carry backward on into the caller's inputs and side inputs, where they need a gradient."""
        mesh, pairs = self._mesh, list(ends.input_grads)
        members = (intents[mesh.rank_of(place)] for place in range(mesh.ranks))
        specs = {name: spec for intent in members for name, spec in intent.side_grads.items()}
        for name, spec in sorted(specs.items()):
            pieces = ends.batch.side.get(name, [])
            given = [t for t in tree.flatten(pieces)[0] if t.requires_grad]
            leaves = tree.flatten([ends.context(m).side[name] for m in range(len(pieces))])[0]
            caught = [leaf.grad for leaf in leaves if leaf.requires_grad]
            if not given and name in self._own_side_names and pieces:
                raise ConfigError(
                    f"the side input {name!r} needs a gradient on other ranks, but not on {mesh.rank}"
                )
            for index, (shape, dtype) in enumerate(spec):
                total = torch.zeros(shape, dtype=dtype, device=mesh.device)
                if caught and (grad := caught[index]) is not None:
                    total.copy_(grad)
                self._weights.sum_over_pipeline(total)
                if given:
                    pairs.append((given[index], total.to(given[index].device) / ends.gain))
        if pairs:
            torch.autograd.backward([tensor for tensor, _ in pairs], [grad for _, grad in pairs])
