"""A stage is consecutive layers on one rank, divided into the segments of `policies/segments.py`.

A loss that may have side effects is never rerun. If the last layer would be, its backward pass follows its
forward pass at once, and the stage keeps the gradient of its input.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe.errors import note_layer
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.context import AfterLayer, StepContext
from revpipe.layers.coupling import Coupling
from revpipe.layers.direct import can_begin
from revpipe.layers.graph import Deferred
from revpipe.layers.layer import Layer, Saved
from revpipe.policies.layout import segments
from revpipe.policies.registry import reruns
from revpipe.policies.segments import REBUILT_STREAMS, Entry, Segment, Tape
from revpipe.policies.store import Store
from revpipe.reversible.modules import sequences_within

Scope = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class StageOptions:
    """What a stage has to know of the schedule and of the other stages."""

    after_inverted: bool = False  # the stage before it needs its output back
    immediate: bool = False  # each forward pass is followed at once by its backward pass
    splits_backward: bool = True  # some backward passes put off the weights' gradients
    scope_of: Callable[[int], Scope | None] = lambda index: None  # the context for that layer's backward
    in_flight: int = 1  # the most microbatches that it holds at once


class Member(NamedTuple):
    """One layer of a stage, or a chain of them."""

    layer: Layer
    segment: Segment
    scope: Scope
    can_defer: bool  # its weights' gradients
    finishes_loss: bool  # it is the model's last layer, and would be rerun


class Stage:
    def __init__(self, layers: Sequence[Layer], policies: Sequence[str], options: StageOptions) -> None:
        self._options = options
        self._indices = [layer.index for layer in layers]
        divided = segments(layers, policies, options.after_inverted, options.immediate, options.in_flight)
        self.returns_input, self.needs_output = divided[0].returns_input, divided[-1].needs_output
        self.members = {
            layer.index: Member(
                layer,
                segment,
                scope=options.scope_of(layer.index) or nullcontext,
                # An inner sequence can be rebuilt only once, so its backward pass cannot be split.
                can_defer=not any(reruns(inner.activations) for inner in sequences_within(layer.module)),
                finishes_loss=layer.is_last and segment.reruns(layer),
            )
            for segment in divided
            for layer in segment.units(self._may_share_graph)
        }
        self._loops = {
            index: branches for segment in divided for index, branches in self._loops_in(segment).items()
        }

    def _loops_in(self, segment: Segment) -> dict[int, Sequence[Coupling]]:
        """Return for each branch that may begin a loop the branches that the loop may run.

        The first of a row runs alone: the stage may send its input back, or fetch an offloaded input during
        its backward pass. So does each if their weights' gradients are put off.
        """

        def may_loop(layer: Any) -> bool:
            if type(layer) is not Coupling or not layer.stream.exact or not segment.may_loop(layer):
                return False
            return self.members[layer.index].can_defer and not self._options.scope_of(layer.index)

        rows: list[list[Any]] = [list(row) for loops, row in groupby(segment.layers, may_loop) if loops]
        return {
            layer.index: row[place:] if place and not self._options.splits_backward else [layer]
            for row in rows
            for place, layer in enumerate(row)
        }

    def _may_share_graph(self, layer: Layer) -> bool:
        """Say whether a stored layer may be in one graph with its neighbours.

        One graph would sum the gradients of tied weights and side inputs in another order. A sequence inside
        a layer would hold its streams as long as that graph lives.
        """
        if self._options.splits_backward or self._options.scope_of(layer.index):
            return False
        return not (layer.side_names or sequences_within(layer.module))

    def forward(self, x: Activation, ctx: StepContext) -> tuple[Activation, Tape]:
        """Take over `x`. The caller keeps no reference to it, so that only one layer's input is alive."""
        tape: Tape = []
        following = self._indices[0]
        with self._running(ctx):
            for index, member in self.members.items():
                if index < following:  # a loop has run it
                    continue
                if branches := self._loop_from(member, x, ctx):
                    x, count = member.segment.forward_in_loop(branches, x, ctx, tape)
                    following = index + count
                else:
                    x = self.run(member, x, ctx, tape)
        x.decoded = None
        return x, tape

    def _loop_from(self, member: Member, x: Activation, ctx: StepContext) -> Sequence[Coupling]:
        branches = self._loops.get(member.layer.index, ())
        return branches if branches and can_begin(branches[0], x, ctx, member.segment.needs_output) else ()

    @contextmanager
    def _running(self, ctx: StepContext) -> Iterator[None]:
        for index in self._indices:  # all at once is faster than between runs, which flush the caches
            ctx.seed(index, 0)
        with torch.set_grad_enabled(ctx.has_backward or ctx.dry), ctx.autocast.applied():
            yield

    def run(self, member: Member, x: Activation, ctx: StepContext, tape: Tape) -> Activation:
        """Run one layer's forward pass. If backward follows, add an entry to the tape."""
        layer, segment = member.layer, member.segment
        ctx.after_layer(layer.index - 1)
        if not ctx.has_backward:
            return layer.forward(x, Store, ctx)[0]
        if branches := self._loop_from(member, x, ctx):
            return segment.forward_in_loop(branches[:1], x, ctx, tape)[0]
        if not (member.finishes_loss and ctx.criterion and not ctx.criterion.repeatable):
            return segment.forward(layer, x, ctx, tape)
        streams = segment.streams_to_return(layer, x)
        held = x.tensors[:] if x.working_dtype else []
        x, saved = layer.forward(x, Store, ctx)
        gradient = backward_now(saved, Gradient([ctx.criterion.gradient(x.value())]), member, ctx)
        tape.append(Entry(layer.index, segment, Finished(gradient, held), streams, ready=True))
        return x

    def rerun_last(self, tape: Tape, streams: list[Tensor]) -> None:
        """Begin a backward pass while its gradient is still on the way. `streams` are the stage's output."""
        with torch.enable_grad():
            _prepare(tape, streams)

    def backward(
        self,
        tape: Tape,
        gradient: Gradient,
        deferred: Deferred | None,
        send_ahead: Callable[[list[Tensor]], None] | None = None,
        after_layer: AfterLayer = int,
    ) -> Gradient:
        """Go back through the tape, and drop each entry, with all that it kept, as soon as it is used.

        `send_ahead` gets the stage's input streams if they are ready before their gradient is.
        The caller has switched autocast and its cache off, as torch asks for a backward pass.
        """
        with torch.enable_grad():
            while tape:
                _prepare(tape, gradient.streams)
                entry = tape.pop()
                member = self.members[entry.index]
                if tape:
                    tape[-1].saved.prefetch()
                elif send_ahead and entry.streams_back:
                    send_ahead(entry.streams_back)
                jobs: Deferred | None = [] if deferred is not None and member.can_defer else None
                try:
                    with member.scope():
                        gradient = entry.saved.backward(gradient, jobs)
                except Exception as error:
                    note_layer(error, member.layer.name)
                    raise
                if jobs and deferred is not None:
                    deferred.append(partial(_run_deferred, jobs, member, after_layer))
                if entry.streams_back is not REBUILT_STREAMS:
                    gradient.streams = entry.streams_back
                del entry
                after_layer(member.layer.index)
        gradient.cast = None
        return gradient


def _prepare(tape: Tape, streams: list[Tensor]) -> None:
    entry = tape[-1]
    if not entry.ready:
        entry.segment.prepare(tape, streams)
        entry.ready = True


class Finished(Saved):
    """A backward pass that is over. It holds its input `streams`, as the planner expects of its policy."""

    def __init__(self, gradient: Gradient, streams: list[Tensor]) -> None:
        self._gradient, self._streams = gradient, streams

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        return self._gradient


def backward_now(saved: Saved, gradient: Gradient, member: Member, ctx: StepContext) -> Gradient:
    """Run a stored layer's backward pass from within the stage's forward pass."""
    with ctx.autocast._replace(enabled=False).applied(), member.scope():
        saved.prepare_backward([])
        return saved.backward(gradient, None)


def run_jobs(jobs: Deferred) -> None:
    """Run them in turn, and let each free its memory before the next."""
    while jobs:
        jobs.pop(0)()


def _run_deferred(jobs: Deferred, member: Member, after_layer: AfterLayer) -> None:
    try:
        with member.scope():
            run_jobs(jobs)
    except Exception as error:
        note_layer(error, member.layer.name)
        raise
    after_layer(member.layer.index)
