"""A stage: consecutive layers on one rank, each under its policy.

A layer whose policy keeps nothing needs its input back before its backward, and the stage sees to that:

    an invertible layer   gets its output back with the gradient, and inverts it. If the next layer is not
                          inverted too, the stage keeps that output for it.
    any other             is recomputed. A run of such layers keeps one input between them.

A loss that may have side effects is never rerun. If the last layer is not stored, its backward pass then
follows its forward pass at once, and the stage keeps the gradient of its input.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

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
from revpipe.layers.policies import Policy, policy_named
from revpipe.layers.policies.store import Store


def is_inverted(invertible: bool, policy: type[Policy]) -> bool:
    return invertible and policy.rebuilds_input


def _is_recomputed(layer: Layer, policy: type[Policy]) -> bool:
    return not layer.invertible and policy.rebuilds_input


@dataclass(frozen=True)
class Member:
    layer: Layer | Chain
    policy: type[Policy]
    inverted: bool
    recomputed: bool
    returns_input: bool  # with the gradient, since the layer before it is inverted
    scope: Scope
    splits_backward: bool


@dataclass(slots=True)
class Entry:
    member: Member
    saved: Saved
    streams: list[Tensor]  # its input, if it has to return that: kept, or once it is rebuilt
    input: Activation | None  # of the first in a run of recomputed layers
    ready: bool = False  # for backward


Tape = list[Entry]  # what one microbatch's forward pass left


class Stage:
    """`after_inverted`: the layer before the stage is inverted, so the stage returns its input to it.

    `immediate`: each forward is followed at once by its backward. Whatever the stage would rerun first is
    then stored, which saves the rerun and costs no memory.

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
        chosen = list(map(policy_named, policies))
        inverted = [after_inverted, *map(is_inverted, (layer.invertible for layer in layers), chosen)]
        self.returns_input, self.needs_output = inverted[0], inverted[-1]
        if immediate:
            start = len(layers) - 1
            while start and all(_is_recomputed(layers[i], chosen[i]) for i in (start - 1, start)):
                start -= 1
            chosen[start:] = [Store] * (len(layers) - start)
        self.members = [
            Member(
                layer,
                policy,
                is_inverted(layer.invertible, policy),
                _is_recomputed(layer, policy),
                returns_input,
                scope_of(layer.index) or nullcontext,
                # An inner sequence is rebuilt as one backward goes through it, and not for a second.
                all(sequence.activations == "store" for sequence in sequences_within(layer.module)),
            )
            for layer, policy, returns_input in zip(layers, chosen, inverted, strict=False)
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
        with torch.set_grad_enabled(ctx.training), ctx.autocast.applied():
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
        kept = x if member.recomputed and not (tape and tape[-1].member.recomputed) else None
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
                if not (member.returns_input and member.inverted):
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
    """Make the tape's last layer ready for backward, unless it is."""
    last = tape[-1]
    if last.ready:
        return
    if not last.member.recomputed:
        if (rebuilt := last.saved.rerun(streams)) and last.member.returns_input:
            last.streams = rebuilt
        last.ready = True
        return
    # Recomputed layers are rerun together, from the input that the first of them kept.
    start = len(tape) - 1
    while (x := tape[start].input) is None:
        start -= 1
    tape[start].input = None
    for entry in tape[start:]:
        x, entry.ready = entry.saved.recompute(x), True


def _run_jobs(jobs: Deferred, scope: Scope) -> None:
    with scope():
        while jobs:
            jobs.pop(0)()
