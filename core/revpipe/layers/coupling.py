"""The half step, the unit of all reversible work: the streams (a, b) become (b, a + branch(b)).

Two of them make a block. One rerun of the branch serves both to invert it, a = (a + branch(b)) − branch(b),
and to differentiate it. A branch that treats the slices of one dimension independently can run in chunks, so
that only one chunk's activations are alive when it is rerun.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from revpipe import tree
from revpipe.errors import ConfigError
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.chunks import check_independent
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Deferred, Graph
from revpipe.layers.layer import Layer, Saved
from revpipe.layers.policies import Policy
from revpipe.layers.policies.restart import Restart
from revpipe.layers.rerun import Run
from revpipe.streams.checks import Record
from revpipe.streams.formats import Stream, add_gradients


@dataclass(eq=False)
class Coupling(Layer):
    """One branch of a reversible block."""

    invertible = True

    stream: Stream
    chunks: int
    chunk_dim: int
    decodes_ahead: bool = False  # the kernel of the sum also writes the next branch's input
    chunks_planned: bool = False  # and not the block's own

    def forward(self, x: Activation, policy: type[Policy], ctx: StepContext) -> tuple[Activation, Saved]:
        step = HalfStep(self, policy, ctx, x)
        for _ in self.split(x.tensors[1]):
            step.run_branch(x)
        return step.add(x), step

    def compute(self, x: Activation, graph: Graph, ctx: StepContext, side: dict[str, Any]) -> Activation:
        value = graph.input(x.tensors.pop(), x.needs_grad[0])
        shape = value.shape
        update = self.branch(value, side)
        if not isinstance(update, Tensor) or update.shape != shape:
            gave = tuple(update.shape) if isinstance(update, Tensor) else f"a {type(update).__name__}"
            raise ConfigError(f"{self.name} must keep its input's shape {tuple(shape)}, but gave {gave}")
        graph.finish([update])
        return Activation([update.detach()], [update.requires_grad or bool(graph.losses)])

    def branch(self, value: Tensor, side: dict[str, Any]) -> Any:
        return self.call(self.module, value, side)

    def side_inputs(self, ctx: StepContext, chunk: int) -> dict[str, Any]:
        side = super().side_inputs(ctx, chunk)
        if not side or self.chunks == 1 or self.chunk_dim != 0:
            return side
        samples = ctx.samples[self.index]
        size = -(-samples // self.chunks)
        return tree.rows(side, slice(chunk * size, (chunk + 1) * size), samples)

    def split(self, whole: Tensor) -> Sequence[Tensor]:
        """Views of the chunks."""
        return (whole,) if self.chunks == 1 else whole.chunk(self.chunks, self.chunk_dim)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(list(parts), self.chunk_dim)

    def record(self, ctx: StepContext, chunk: int, of_input: bool = False) -> Record:
        key = (2 * self.index - of_input, chunk)
        if key not in ctx.records:
            name = f"the input of {self.name}" if of_input else self.name
            ctx.records[key] = self.stream.record(name, key[0], ctx.device)
        return ctx.records[key]

    def settings(self) -> tuple[Any, ...]:
        return *super().settings(), self.stream, self.chunks, self.chunk_dim


@dataclass(eq=False)
class FirstCoupling(Coupling):
    """A sequence's first branch. It begins by copying its input into both streams."""

    def forward(self, x: Activation, policy: type[Policy], ctx: StepContext) -> tuple[Activation, Saved]:
        dtype = check_stream_input(x.value(), f"the sequence that starts with {self.name}").dtype
        output, step = super().forward(self.streams_of(x.tensors.pop(), x.needs_grad[0], ctx), policy, ctx)
        return output, _SummedGradients(step, dtype, partial(self.streams_of, ctx=ctx))

    def streams_of(self, value: Tensor, needs_grad: bool, ctx: StepContext) -> Activation:
        # Under autocast, branches see the streams in at least fp32, as its norms do.
        dtype = torch.promote_types(value.dtype, torch.float32) if ctx.autocast.enabled else value.dtype
        state = value.new_empty(value.shape, dtype=self.stream.storage)
        decoded = value.new_empty(value.shape, dtype=dtype) if self.chunks == 1 else None
        self.stream.add(None, value, state, decoded, self.record(ctx, 0, of_input=True))
        return Activation([state, state], [needs_grad] * 2, None, dtype, decoded)


class HalfStep(Saved):
    """One microbatch's way through a Coupling and back."""

    def __init__(self, layer: Coupling, policy: type[Policy], ctx: StepContext, x: Activation) -> None:
        assert x.working_dtype is not None
        self.layer, self._policy, self._ctx = layer, policy, ctx
        self._shape, self._dtype = x.tensors[1].shape, x.working_dtype
        self._input_needs_grad, self._trains = x.needs_grad[1], any(x.needs_grad)
        self.runs: list[Policy] = []  # one for each chunk
        self._updates: list[Tensor] = []
        self._restored: dict[int, Graph] = {}  # by chunk
        self._inverts = policy.rebuilds_input and policy.inverts
        if layer.chunks > 1:
            ctx.samples[layer.index] = self._shape[0]
            check_independent(layer, x.tensors[1], self._dtype, ctx)

    def run_branch(self, x: Activation, graph: Graph | None = None) -> None:
        """Run the branch on the next chunk of b. By default the run has a graph of its own."""
        layer, chunk = self.layer, len(self.runs)
        if x.decoded is None:
            x.decoded = layer.stream.decode(layer.split(x.tensors[1])[chunk], self._dtype)
        value, x.decoded = self._input(x.decoded), None
        fraction = 1.0 if layer.chunks == 1 else value.tensors[0].numel() / max(self._shape.numel(), 1)
        # The stream checks only a run that inverts it. A recomputation is compared, if its input is exact.
        compared = self._policy is Restart or (self._policy.recomputes and layer.stream.exact)
        inverts = self._inverts and (self._ctx.standalone or not compared)
        run = Run(layer, self._ctx, chunk, graph, inverts, fraction)
        self.runs.append(self._policy(run))
        output = self.runs[chunk].forward(value)
        if self._ctx.dry:  # no backward pass follows, so the chunk's graph goes before the next is made
            self.runs[chunk] = self._policy(run)
        self._updates += output.tensors
        self._trains |= output.needs_grad[0]

    def add(self, x: Activation) -> Activation:
        """Add the chunks' outputs to a, and return the new streams."""
        layer, ctx, trains, (a, b) = self.layer, self._ctx, self._trains, x.tensors
        updates, self._updates, self._update_dtype = self._updates, [], self._updates[0].dtype
        self._kept = b if trains and self._policy.keeps_input and not ctx.standalone else None
        keeps_nothing = self._inverts and not ctx.standalone
        total = a if keeps_nothing and x.overwritable else torch.empty_like(a)
        decoded = torch.empty_like(a, dtype=self._dtype) if layer.decodes_ahead else None
        states = layer.split(a)
        totals = states if total is a else layer.split(total)
        will_subtract = trains and self._inverts
        for chunk, state in enumerate(states):
            record = layer.record(ctx, chunk)
            layer.stream.add(state, updates[chunk], totals[chunk], decoded, record, will_subtract)
        return Activation([b, total], [trains] * 2, None, self._dtype, decoded, keeps_nothing)

    def _input(self, value: Tensor) -> Activation:
        return Activation([value], [self._input_needs_grad])

    def restore(self, chunk: int, streams: Sequence[Tensor], kept: Tensor | None = None) -> Graph:
        """That chunk's graph, ready for backward.

        A policy that rebuilds the input inverts that chunk of `streams`, the layer's output, in place. One
        that keeps it works from the layer's own copy, or from `kept`, that chunk's input in floats.
        """
        layer, stream, inverts = self.layer, self.layer.stream, self._inverts
        x = None if kept is None else self._input(kept.clone())
        if (state := streams[0] if inverts else self._kept) is not None:
            x = self._input(stream.decode(layer.split(state)[chunk], self._dtype))
        graph, output = self.runs[chunk].restore(x, to_the_end=inverts)
        if inverts:
            assert output is not None
            stream.subtract(layer.split(streams[1])[chunk], output.tensors[0], layer.record(self._ctx, chunk))
        return graph

    def rerun(self, streams: list[Tensor]) -> list[Tensor]:
        """Only the first chunk's: backward must free each chunk's graph before the next is restored."""
        if not self._trains:
            return []
        self._restored[0] = self.restore(0, streams)
        return streams[::-1] if self._inverts and len(self.runs) == 1 else []

    def invert(self, streams: list[Tensor]) -> list[Tensor]:
        if not self._trains:
            return []
        for chunk in range(len(self.runs)):
            self.restore(chunk, streams)
        return streams[::-1]

    def recompute(self, x: Activation) -> Activation:
        layer, stream, (a, b) = self.layer, self.layer.stream, x.tensors
        total = torch.empty_like(a)
        for chunk, parts in enumerate(zip(*map(layer.split, (a, b, total)), strict=True)):
            value = self._input(stream.decode(parts[1], self._dtype))
            self._restored[chunk], output = self.runs[chunk].restore(value, to_the_end=True)
            assert output is not None
            stream.add(parts[0], output.tensors[0], parts[2], None, layer.record(self._ctx, chunk))
            if self._policy is Restart:
                del self._restored[chunk]
                self.runs[chunk].run.inverts = True
        return Activation([b, total], [self._trains] * 2, None, self._dtype)

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        if not self._trains:  # neither in this branch nor before it
            return Gradient([None, None])
        layer = self.layer
        grad_b, grad_a = gradient.tensors
        if grad_a is None or grad_b is None:  # both, since the streams are joined
            if not self._restored[0].losses:
                for chunk in range(len(self._restored), len(self.runs)):  # the checks need the reruns
                    self.restore(chunk, gradient.streams)
                return Gradient([None, None], gradient.streams[::-1])
            grad_a, grad_b = torch.zeros(2, *self._shape, dtype=self._dtype, device=self._ctx.device)
        cast, gradient.cast = gradient.cast, None
        through = []
        for chunk, grad in enumerate(layer.split(grad_a)):
            if cast is not None and cast.dtype == self._update_dtype:
                grad = layer.split(cast)[chunk]
            if chunk not in self._restored:
                self._restored[chunk] = self.restore(chunk, gradient.streams)
            (caught,) = self._restored.pop(chunk).backward([grad], deferred)
            through.append(torch.zeros_like(grad, dtype=self._dtype) if caught is None else caught)
        # The branch before this one most likely gave its output in the same type. Casting for it now would
        # raise the peak if this one runs in chunks, or keeps its graph for the weights' gradients.
        wanted = self._update_dtype if layer.chunks == 1 and deferred is None else self._dtype
        grad_b, cast = add_gradients(grad_b, layer.join(through), wanted)
        return Gradient([grad_a, grad_b], gradient.streams[::-1], cast)


class _SummedGradients(Saved):
    """Both streams were copies, by `streams_of`, of one tensor of type `dtype`."""

    def __init__(self, step: Saved, dtype: torch.dtype, streams_of: Callable[..., Activation]) -> None:
        self._step, self._dtype, self._streams_of = step, dtype, streams_of

    def recompute(self, x: Activation) -> Activation:
        return self._step.recompute(self._streams_of(x.tensors.pop(), x.needs_grad[0]))

    def rerun(self, streams: list[Tensor]) -> list[Tensor]:
        return self._step.rerun(streams)

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        first, second = self._step.backward(gradient, deferred).tensors
        if first is None or second is None:
            return Gradient([None])
        return Gradient([first.to(self._dtype) + second.to(self._dtype)])


def set_chunks(layers: Sequence[Layer], chunks: Sequence[int] | None) -> None:
    """Give a model's layers a plan's chunks, in place of any earlier plan's."""
    for layer, count in zip(layers, chunks or [1] * len(layers), strict=True):
        if count > 1 and (layer.host or not isinstance(layer, Coupling)):
            raise ConfigError(
                f"the plan runs {layer.name} in chunks, but that is no branch of a ReversibleBlock"
            )
        if isinstance(layer, Coupling) and (count > 1 or layer.chunks_planned):
            layer.chunks, layer.chunks_planned = count, count > 1
    for layer, following in pairwise(layers):
        if isinstance(layer, Coupling) and type(following) is Coupling:
            layer.decodes_ahead = layer.chunks == following.chunks == 1


def check_stream_input(value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        gave = value.dtype if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ConfigError(f"{name} takes one floating-point tensor, not {gave}; pass the rest as side inputs")
    return value
