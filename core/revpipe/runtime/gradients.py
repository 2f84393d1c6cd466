"""Completes a step's gradients. The passes leave each rank only with the parts that its own layers made."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from revpipe import _torch, tree
from revpipe.checks.check import Check, Values
from revpipe.checks.graphs import ClosedGraphs
from revpipe.cutting import absent
from revpipe.distributed.gradients import SparseLayout
from revpipe.distributed.replicas import GradientInventory
from revpipe.distributed.tied import Contribution
from revpipe.runtime import callers
from revpipe.runtime.attempt import Attempt
from revpipe.runtime.call import Call


class Inventory(NamedTuple):
    """The gradients that one rank's passes have made."""

    tied: dict[Contribution, SparseLayout]
    replicated: GradientInventory
    lacking: set[str]  # the parameters for which it gave zeros to the replicas' mean
    side: set[tuple[str, int]]  # by a side input's name and its tensor's number
    accumulates: bool  # earlier steps' gradients are mixed with this one's


class GradientSums(Check):
    """It completes one step's gradients.

    It refuses nothing. It is a Check so that each rank's Inventory travels in the one exchange of reports.
    """

    def __init__(self, call: Call) -> None:
        self._call, self._worker, self._mesh = call, call.worker, call.mesh
        self._parameters = call.worker.weights.parameters
        self.outside = call.worker.outside or []  # the tensors besides the model's that get a gradient
        self.is_partial = False  # `.grad` may hold a part of this step's gradient

    def may_accumulate(self) -> bool:
        """Say whether there may be earlier gradients, on this rank or on one that has something to train."""
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        return not trained or any(parameter.grad is not None for parameter in trained)

    def run(self, attempt: Attempt) -> None:
        """Run that attempt, and learn which gradients each rank has made."""
        self._attempt, self._graphs = attempt, None
        self._had_gradients = any(owner.grad is not None for owner in (*self._parameters, *self.outside))
        self.is_partial = True
        self._averaging = self._worker.replicas.averaging() if self._call.replicas_are_in_step else None
        checks: list[Check] = [self]
        if audit := attempt.work.audit:
            loss_fn = None if self._call.is_last else self._worker.objective.loss_fn
            self._graphs = ClosedGraphs(audit, self._worker.weights, loss_fn, self._mesh.tp_size)
            checks.insert(0, self._graphs)
        attempt.run(*checks, averaging=self._averaging)
        if self._averaging:
            self._averaging.put_back(set.intersection(*(rank.lacking for rank in self._copies())))

    def _copies(self) -> Sequence[Inventory]:
        """Return those of the ranks that hold this one's layers."""
        return self._mesh.in_all_replicas(self._everyone)[self._mesh.pp_rank :: self._mesh.pp_size]

    def collect(self, values: Values) -> Inventory:
        if self._graphs and (audit := self._attempt.work.audit):
            self.outside = self._graphs.outside
            self._had_gradients |= not audit.had_gradient.isdisjoint(self.outside)
        worker = self._worker
        return Inventory(
            worker.tied.collected(),
            worker.replicas.inventory(),
            self._averaging.lacking if self._averaging else set(),
            set(self._side_gradients()),
            self._had_gradients,
        )

    def verdict(self, everyone: Sequence[Inventory]) -> None:
        self._everyone = everyone

    @property
    def has_accumulated(self) -> bool:
        """It is true if the attempt has added to earlier gradients on any rank."""
        return any(rank.accumulates for rank in self._everyone)

    def clear(self) -> None:
        """Clear every gradient that holds a part of this step's, with whatever earlier steps had added."""
        if self.is_partial:
            for owner in (*self._parameters, *self.outside):
                if not absent.name_of(owner):
                    owner.grad = None
        self.is_partial = False

    def fill_with_nan(self) -> None:
        for parameter in self._parameters:
            parameter.grad = torch.full_like(parameter, torch.nan) if parameter.requires_grad else None

    def complete(self, attempt: Attempt) -> None:
        mesh = self._mesh
        with mesh.watchdog.reporting_errors():
            self._worker.tied.add_up(
                {part: how for rank in mesh.in_replica(self._everyone) for part, how in rank.tied.items()}
            )
            if mesh.replicas > 1:
                self._average_over_replicas()
            reached = self._carry_back(attempt)
        if mesh.replicas > 1 and any(other.tracked for other in self._call.everyone):
            callers.average_over_replicas(mesh, reached)

    def _average_over_replicas(self) -> None:
        mesh, everyone = self._mesh, self._everyone
        existing = [pair for rank in everyone for pair in rank.replicated.gradients.items()]
        existing += [(name, bool(layout)) for rank in everyone for (name, _), layout in rank.tied.items()]
        if self._averaging:  # a mean that it has put back makes the whole gradient dense
            existing += [(name, False) for name, _ in existing if name in self._averaging.returned]
        self._worker.replicas.synchronise(existing, [rank.replicated for rank in self._copies()])
        if mesh.replicas > 2:  # the sum's order follows the place in the bucket, so tied copies may differ
            self._worker.tied.equalise_gradients()

    def _side_gradients(self) -> dict[tuple[str, int], Tensor]:
        """Return this rank's gradients of the side inputs' tensors, numbered over all microbatches."""
        caught: dict[tuple[str, int], Tensor] = {}
        side, microbatches = self._attempt.work.batch.side, self._attempt.microbatches
        for name in {name for other in self._call.in_replica for name in other.side_grads} & side.keys():
            leaves = tree.needing_grad([microbatches.side_inputs(m)[name] for m in range(len(side[name]))])
            caught |= {(name, index): leaf.grad for index, leaf in enumerate(leaves) if leaf.grad is not None}
        return caught

    def _carry_back(self, attempt: Attempt) -> list[Tensor]:
        """Go on into the caller's tensors. Return the parameters behind them."""
        mesh, side = self._mesh, attempt.work.batch.side
        specs = {name: spec for other in self._call.in_replica for name, spec in other.side_grads.items()}
        if attempt.weighting and attempt.weighting.merges:
            specs = callers.merged_specs(mesh, specs.keys(), side)
        reached = {key for rank in mesh.in_replica(self._everyone) for key in rank.side}
        pairs = callers.side_gradients(self._worker, specs, side, self._side_gradients(), reached)
        if attempt.losses:
            pairs += [
                (target, leaf.grad) for target, leaf in attempt.losses.caught() if leaf.grad is not None
            ]
        return callers.carry_back(
            [*attempt.microbatches.input_grads, *pairs], attempt.work.gain, mesh.replicas
        )


@contextmanager
def hooks_held_back(call: Call) -> Iterator[None]:
    """Let the parameters' hooks see the gradient once and whole, at the end, as under one backward pass.

    All copies of a tied parameter set their earlier gradients aside if one does, since they share those.
    """
    names = frozenset().union(*(rank.hooked for rank in call.everyone))
    tied = {parameter for name, parameter in call.worker.tied.named_parameters() if name in names}
    parameters = call.worker.weights.parameters
    if not (tied or _torch.have_gradient_hooks(parameters)):
        yield
        return
    hooked = [own for own in parameters if own in tied or _torch.gradient_hooks(own)]
    tables = [table for parameter in hooked for table in _torch.gradient_hooks(parameter)]
    hooks, earlier = [dict(table) for table in tables], [parameter.grad for parameter in hooked]
    for table in tables:
        table.clear()
    for parameter in hooked:
        parameter.grad = None
    try:
        yield
    except BaseException:
        for parameter, grad in zip(hooked, earlier, strict=True):
            parameter.grad = grad
        raise
    finally:
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)
    for parameter, grad in reversed(list(zip(hooked, earlier, strict=True))):
        made, parameter.grad = parameter.grad, grad
        if made is not None:
            torch.autograd.backward([parameter], [made])
