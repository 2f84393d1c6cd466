"""A stage: consecutive layers on one rank, each under its policy.

A layer whose policy keeps nothing needs its input back before its backward, and the stage sees to that, as
`roles.py` describes. If the layer after an inverted one is not inverted too, the stage keeps the output.

A loss that may have side effects is never rerun. If the last layer is not stored, its backward pass then
follows its forward pass at once, and the stage keeps the gradient of its input.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from revpipe.distributed.tied import Scope
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.chain import Chain
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Deferred
from revpipe.layers.layer import Layer, Saved
from revpipe.layers.modules import sequences_within
from revpipe.layers.ordinary import Join, Ordinary
from revpipe.layers.policies import Policy
from revpipe.layers.policies.reverse_stage import ReverseStage
from revpipe.layers.policies.store import Store
from revpipe.runtime.roles import roles


@dataclass(frozen=True)
class Member:
    layer: Layer | Chain
    policy: type[Policy]
    inverted: bool
    recomputed: bool
    returns_input: bool  # with the gradient, since the layer before it is inverted
    scope: Scope
    splits_backward: bool

    @cached_property
    def hands_streams_on(self) -> bool:
        """Whether its backward pass leaves its inverted input with the gradient, for the layer before it."""
        return self.inverted and (self.returns_input or self.recomputed) and self.policy is not ReverseStage


@dataclass(slots=True)
class Entry:
    member: Member
    saved: Saved
    streams: list[Tensor]  # its input, if it has to return that: kept, or once it is rebuilt
    input: Activation | None  # of the first in a run of recomputed layers
    ready: bool = False  # for backward
    restarted: bool = False  # and so it only remains to invert it


Tape = list[Entry]  # what one microbatch's forward pass left


class Stage:
    """`after_inverted`: the layer before the stage is inverted, so the stage returns its input to it.

    `immediate`: each forward is followed at once by its backward.

    `whole_backward`: no backward pass puts off the weights' gradients, so stored layers may share a graph.

    `scope_of(index)` gives the context for a layer's backward, if it needs one.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        policies: Sequence[str],
        after_inverted: bool,
        immediate: bool = False,
        whole_backward: bool = False,
        scope_of: Callable[[int], Scope | None] = lambda index: None,
    ) -> None:
        found = roles(layers, policies, immediate)
        returns = [after_inverted, *(role.needs_output for role in found)]
        self.returns_input, self.needs_output = returns[0], returns[-1]
        self.members = [
            Member(
                layer,
                *role,
                returns_input,
                scope_of(layer.index) or nullcontext,
                # An inner sequence is rebuilt as one backward goes through it, and not for a second.
                all(sequence.activations == "store" for sequence in sequences_within(layer.module)),
            )
            for layer, role, returns_input in zip(layers, found, returns, strict=False)
        ]
        if whole_backward:
            self.members = _chained(self.members)
        last = self.members[-1]
        self._rerun_with_loss = (
            last if getattr(last.layer, "is_last", False) and last.policy is not Store else None
        )
        self._indices = [layer.index for layer in layers]

    def forward(self, x: Activation, ctx: StepContext) -> tuple[Activation, Tape]:
        """Takes over `x`. The caller keeps no reference to it, so that only one layer's input is alive."""
        tape: Tape = []
        for index in self._indices:  # all at once is faster than between runs, which flush the caches
            ctx.seed(index, 0)
        with torch.set_grad_enabled(ctx.training or ctx.dry), ctx.autocast.applied():
            for member in self.members:
                x = self.run(member, x, ctx, tape)
        x.decoded = None
        return x, tape

    def run(self, member: Member, x: Activation, ctx: StepContext, tape: Tape) -> Activation:
        """One layer's forward pass. In training it adds an entry to the tape."""
        if not ctx.training:
            return member.layer.forward(x, Store, ctx)[0]
        streams = x.tensors[:] if member.returns_input and not member.inverted and any(x.needs_grad) else []
        if member is self._rerun_with_loss and ctx.criterion and not ctx.criterion.repeatable:
            held = x.tensors[:] if x.working_dtype else []
            x, saved = member.layer.forward(x, Store, ctx)
            gradient = Gradient([ctx.criterion.gradient(x.value())])
            saved = Finished(backward_now(saved, gradient, member, ctx), held)
            tape.append(Entry(replace(member, recomputed=False), saved, streams, None))
            return x
        kept = None
        if member.recomputed and not (tape and tape[-1].member.recomputed):
            kept = x.clone() if member.layer.invertible else x  # a branch takes its input apart
        x, saved = member.layer.forward(x, member.policy, ctx)
        tape.append(Entry(member, saved, streams, kept))
        return x

    def rerun_last(self, tape: Tape, streams: list[Tensor]) -> None:
        """Begin a backward pass while its gradient is still on the way. `streams` are the stage's output."""
        with torch.enable_grad():
            _rerun(tape, streams)

    def backward(
        self,
        tape: Tape,
        gradient: Gradient,
        deferred: Deferred | None,
        send_ahead: Callable[[list[Tensor]], None] | None = None,
    ) -> Gradient:
        """Each layer's entry is dropped, with all that it kept, as soon as it has been used.

        `send_ahead` gets the stage's input streams if they are ready before their gradient is.
        The caller has switched autocast and its cache off, as torch asks for a backward pass.
        """
        with torch.enable_grad():
            while tape:
                _rerun(tape, gradient.streams)
                entry = tape.pop()
                member = entry.member
                if send_ahead and not tape and entry.streams:
                    send_ahead(entry.streams)
                jobs: Deferred | None = [] if deferred is not None and member.splits_backward else None
                with member.scope():
                    gradient = entry.saved.backward(gradient, jobs)
                if jobs and deferred is not None:
                    deferred.append(partial(_run_jobs, jobs, member.scope))
                if not member.hands_streams_on:
                    gradient.streams = entry.streams
                del entry
        gradient.cast = None
        return gradient


class Finished(Saved):
    """A backward pass that is over. It holds its input `streams`, as the planner expects of this policy."""

    def __init__(self, gradient: Gradient, streams: list[Tensor]) -> None:
        self._gradient, self._streams = gradient, streams

    def rerun(self, streams: list[Tensor]) -> list[Tensor]:
        return []

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        return self._gradient


def backward_now(saved: Saved, gradient: Gradient, member: Member, ctx: StepContext) -> Gradient:
    with ctx.autocast._replace(enabled=False).applied(), member.scope():
        saved.rerun([])
        return saved.backward(gradient, None)


def _chained(members: list[Member]) -> list[Member]:
    """Join runs of stored layers.

    Layers with tied weights or side inputs stay apart, since one graph would sum those gradients in another
    order. So do layers with a sequence inside, which holds its streams as long as the graph lives.
    """
    result: list[Member] = []
    chain: list[Ordinary] = []
    for member in members:
        layer = member.layer
        if (
            isinstance(layer, Ordinary)
            and type(layer) in (Ordinary, Join)
            and member.policy is Store
            and member.scope is nullcontext
            and not (layer.side_names or layer.host)
            and not sequences_within(layer.module)
        ):
            chain = [*chain, layer]
        else:
            chain = []
        result.append(replace(result.pop(), layer=Chain(chain)) if len(chain) > 1 else member)
    return result


def _rerun(tape: Tape, streams: list[Tensor]) -> None:
    """Make the tape's last layer ready for backward, unless it is. A restart fills `streams`."""
    last = tape[-1]
    if last.ready:
        return
    if last.member.recomputed and not last.restarted:
        start = len(tape) - 1
        while tape[start].input is None:
            start -= 1
        output = _recompute(tape[start:])
        if last.ready:
            return
        streams[:] = output.tensors
    elif last.member.inverted and last.member.policy is ReverseStage:
        _reverse_whole(tape, streams)
        return
    if (rebuilt := last.saved.rerun(streams)) and last.member.returns_input:
        last.streams = rebuilt
    last.ready = True


def _recompute(stretch: Tape) -> Activation:
    """From the input that its first layer has."""
    x, stretch[0].input = stretch[0].input, None
    for entry in stretch:
        assert x is not None
        x = entry.saved.recompute(x)
        entry.restarted = entry.member.inverted and entry.member.recomputed
        entry.ready = not entry.restarted
    assert x is not None
    return x


def _reverse_whole(tape: Tape, streams: list[Tensor]) -> None:
    """Invert all the branches at the tape's end that are under this policy, and then recompute them."""
    start = len(tape)
    while start and tape[start - 1].member.inverted and tape[start - 1].member.policy is ReverseStage:
        if not (rebuilt := tape[start - 1].saved.invert(streams)):
            break
        streams, start = rebuilt, start - 1
    if start < len(tape):
        tape[start].streams, tape[start].input = streams, Activation(streams, [True] * 2)
        _recompute(tape[start:])


def _run_jobs(jobs: Deferred, scope: Scope) -> None:
    with scope():
        while jobs:
            jobs.pop(0)()
