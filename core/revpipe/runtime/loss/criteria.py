"""What the last stage calls for each microbatch, and the gradients with which its backward passes begin."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe._torch import next_node_number
from revpipe.layers import extras
from revpipe.layers.activation import Activation
from revpipe.layers.context import Criterion, StepContext, as_it_is
from revpipe.layers.graph import Grads, Graph
from revpipe.layers.random_state import seed_of
from revpipe.logits.head import settled
from revpipe.loss import ChunkedCrossEntropy
from revpipe.runtime.batch import concatenated
from revpipe.runtime.loss import outputs
from revpipe.runtime.loss.lineage import Lineage
from revpipe.runtime.loss.objective import LossFn, one_number
from revpipe.runtime.loss.outputs import Dims, Output
from revpipe.runtime.loss.rules import LOSS
from revpipe.runtime.loss.tracer import LossTracer
from revpipe.tree import own_leaf


@dataclass(frozen=True)
class Weighting:
    """How a step's microbatches add up. The lists have an entry for each of this replica's."""

    loss_fn: LossFn
    shares: Sequence[float]  # of the loss. If it waits, they add up to the replica's share
    repeatable: bool = False
    waits: bool = False  # the loss is called once, on all outputs
    merges: bool = False  # the batch runs as one microbatch, since its outputs cannot be joined
    traced: frozenset[int] = frozenset()  # the subjects whose counts are checked
    pooled: Mapping[int, Sequence[float]] = field(default_factory=dict)  # the factors on those outputs
    dims: Dims = field(default_factory=dict)
    structure: tuple[Any, ...] = ()  # of the outputs that wait
    items: tuple[float, Sequence[float]] | None = None  # `num_items_in_batch`, and each one's share
    is_empty: bool = False  # nothing counts in any replica, so the loss is 0/0
    is_declared: bool = False  # by the loss itself, so no trial has to run it on whole logits
    guards_nan: bool = False  # the weights are foretold, so a loss of 0/0 may only show that one is wrong


class _Tracing(Criterion):
    """It gets the model's output for one microbatch, and notes what went into the subjects in `traced`."""

    thorough = False

    def __init__(self, traced: frozenset[int] | None) -> None:
        self.lineages: dict[int, Lineage] = {}
        self._traced = traced  # None: all
        self._tracer = LossTracer(None, self.thorough) if traced is None or traced - {LOSS} else None

    def tracing(self) -> AbstractContextManager[Any]:
        return self._tracer or nullcontext()

    def _output(self, head: Callable[[Any], Any], value: Any) -> Output:
        if self._tracer is None:
            return Output.of(head(value))
        with self._tracer.tracing():
            result = head(value)
        output = Output.of(result)
        for number, tensor in enumerate(output.tensors):
            if self._traced is None or number in self._traced:
                self.lineages.setdefault(number, self._tracer.lineage_of(tensor))
        return output


class _Target:
    """Leaves of our own catch a target's gradient, since all microbatches' targets share one graph."""

    def __init__(self, target: Any) -> None:
        given = tree.needing_grad(target)
        self.value = tree.map_tensors(target, own_leaf) if given else target
        self.caught = list(zip(given, tree.needing_grad(self.value), strict=True))


def _on_a_part(head: Callable[[Any], Any], whole: Tensor, chunk: Tensor) -> Any:
    with extras.part(chunk.numel() / max(whole.numel(), 1)):
        return head(chunk)


class MicrobatchLoss(_Tracing):
    """It returns the microbatch's loss. `gain` is a factor on all gradients."""

    waits = False

    def __init__(self, weighting: Weighting, number: int, target: Any, gain: float, device: torch.device):
        super().__init__(weighting.traced)
        self._weighting, self._number, self._device = weighting, number, device
        self.target = _Target(target)
        self.share, self.repeatable = weighting.shares[number], weighting.repeatable
        self.factor, self.takes_lazy_logits = self.share * gain, weighting.is_declared
        if isinstance(weighting.loss_fn, ChunkedCrossEntropy):
            self.most_rows = weighting.loss_fn.tokens

    def __call__(self, head: Callable[[Any], Any], value: Any) -> Tensor:
        if not self.share:  # its mean would be 0/0, and so might its gradient
            head(value)
            return torch.zeros((), device=self._device)
        loss_fn, target = self._weighting.loss_fn, tree.to_device(self.target.value, self._device)
        if not self.repeatable:  # it may write to its target, which is a view of the caller's batch
            target = tree.map_tensors(target, Tensor.clone)
        if head is not as_it_is and (with_head := getattr(loss_fn, "with_head", None)):
            return one_number(with_head(partial(_on_a_part, head, value), value, target))
        if not self._weighting.traced:
            return settled(one_number(loss_fn(head(value), target)))
        output = self._output(head, value)
        for number, factors in self._weighting.pooled.items():
            if number < len(output.tensors):  # if not, the check after the step notices
                output.tensors[number] = outputs.scaled(
                    output.tensors[number], factors[self._number] / self.share
                )
        tracer, result = LossTracer(output.tensors), output.value()
        with tracer.tracing():
            loss = loss_fn(result, target)
        number_alone = settled(one_number(loss))
        if self._weighting.guards_nan and not number_alone.isfinite():
            # Nothing will confirm its weight, so the step is repeated.
            return torch.zeros((), device=self._device)
        self.lineages[LOSS] = tracer.lineage_of(loss)
        return number_alone


class KeptOutput(_Tracing):
    """It returns the model's tensors, which wait for those of the other microbatches."""

    keeps_output = True

    def __call__(self, head: Callable[[Any], Any], value: Any) -> list[Tensor]:
        tensors, self.skeleton, self.plain_values = self._output(head, value)
        self.lineages[LOSS] = outputs.structure(tensors)
        return tensors


class WeightedLosses:
    """A step's losses on the last stage, one for each microbatch."""

    def __init__(self, weighting: Weighting, targets: Sequence[Any], gain: float, device: torch.device):
        self.criteria = [MicrobatchLoss(weighting, m, own, gain, device) for m, own in enumerate(targets)]
        self._losses: dict[int, Tensor] = {}

    def take(self, microbatch: int, output: Activation, ctx: StepContext) -> None:
        self._losses[microbatch] = output.value()

    def gradients(self, microbatch: int) -> Grads:
        return [self.criteria[microbatch].gradient(self._losses[microbatch])]

    def values(self) -> list[Tensor]:
        return [self._losses[m] for m in range(len(self.criteria))]

    def total(self, values: Sequence[float]) -> float:
        """Add them in their order, whatever the schedule's."""
        total = 0.0
        for criterion, value in zip(self.criteria, values, strict=True):
            total += criterion.share * value
        return total

    def caught(self) -> list[tuple[Tensor, Tensor]]:
        """Return the targets that need a gradient, each with the leaf that has it."""
        return [pair for criterion in self.criteria for pair in criterion.target.caught]


class BatchLoss:
    """A step's one loss on the last stage. It is computed when the last microbatch's output arrives."""

    def __init__(
        self, weighting: Weighting, targets: Sequence[Any], sizes: Sequence[int], gain: float
    ) -> None:
        self._weighting, self._sizes, self._gain = weighting, sizes, gain
        self._share, self._targets = math.fsum(weighting.shares), list(map(_Target, targets))
        self.criteria = [KeptOutput(weighting.traced) for _ in sizes]
        self._outputs: dict[int, Activation] = {}
        self._grads: dict[int, Grads] = {}
        self._loss: list[Tensor] = []

    def take(self, microbatch: int, output: Activation, ctx: StepContext) -> None:
        self._outputs[microbatch] = output
        if len(self._outputs) < len(self._sizes):
            return
        lengths = [len(self._outputs[m].tensors) for m in range(len(self._sizes))]
        grads = iter(self._compute(ctx, ctx.share / (self._sizes[microbatch] or 1)) or [None] * sum(lengths))
        for m, length in enumerate(lengths):
            self._grads[m] = [None if grad is None else grad.contiguous() for grad in islice(grads, length)]

    def _compute(self, ctx: StepContext, share_of_a_sample: float) -> Grads:
        """Call the loss, and return the gradients of all outputs."""
        if not self._can_be_joined():
            for criterion in self.criteria:  # the check after the step notices this, and repeats the step
                criterion.lineages.clear()
            self._loss = [torch.zeros(())]
            return []
        graph, first_node = Graph("loss_fn"), next_node_number()
        for generator in ctx.generators:
            generator.manual_seed(seed_of((*(ctx.key or ())[:-1], "loss")))
        outer = extras.current.site
        extras.current.site = ctx.site(graph)._replace(weight=share_of_a_sample * sum(self._sizes))
        try:
            with torch.set_grad_enabled(ctx.has_backward), ctx.autocast.applied():
                loss = one_number(self._weighting.loss_fn(*self._arguments(graph, ctx.device)))
                graph.finish([loss])
        finally:
            extras.current.site = outer
        self._loss = [loss.detach()]
        if ctx.audit:
            ctx.audit.note("loss_fn", graph, first_node)
        return (
            graph.backward([torch.full_like(loss, self._share * self._gain)], None)
            if ctx.has_backward
            else []
        )

    def _can_be_joined(self) -> bool:
        """Say whether the model still returns what it did when it was examined."""
        first, weighting = self.criteria[0], self._weighting
        return all(
            own.lineages[LOSS].signature == weighting.structure and own.plain_values == first.plain_values
            for own in self.criteria
        )

    def _arguments(self, graph: Graph, device: torch.device) -> tuple[Any, Any]:
        apart = []
        for m, criterion in enumerate(self.criteria):
            x = self._outputs.pop(m)
            apart.append(Output(list(map(graph.input, x.tensors, x.needs_grad)), criterion.skeleton))
            x.tensors = []
        output = outputs.joined(apart, self._weighting.dims, self._weighting.pooled)
        targets = concatenated([tree.to_device(own.value, device) for own in self._targets], self._sizes)
        return output.value(), tree.map_tensors(targets, Tensor.clone) if len(apart) == 1 else targets

    def gradients(self, microbatch: int) -> Grads:
        return self._grads.pop(microbatch)

    def values(self) -> list[Tensor]:
        return self._loss

    def total(self, values: Sequence[float]) -> float:
        return self._share * math.fsum(values)

    def caught(self) -> list[tuple[Tensor, Tensor]]:
        return [pair for target in self._targets for pair in target.caught]


class Predictions:
    """The outputs of `predict`, or of a dry run with its `criteria`."""

    def __init__(self, criteria: Sequence[Any] = ()) -> None:
        self.criteria = criteria
        self.outputs: dict[int, Any] = {}

    def take(self, microbatch: int, output: Activation, ctx: StepContext) -> None:
        self.outputs[microbatch] = output.value()

    def gradients(self, microbatch: int) -> Grads:
        raise NotImplementedError("there is no backward pass")


class Inspection(_Tracing):
    """It shows the model's output in a dry run to `see`, and keeps nothing."""

    thorough = True

    def __init__(self, see: Callable[[Output, dict[int, Lineage], LossTracer], None]) -> None:
        super().__init__(None)
        self._see = see

    def __call__(self, head: Callable[[Any], Any], value: Any) -> list[Tensor]:
        output = self._output(head, value)
        assert self._tracer
        self._see(output, self.lineages, self._tracer)
        self._tracer = None
        return []
