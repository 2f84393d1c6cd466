"""The half step, the unit of all reversible work: the streams (a, b) become (b, a + branch(b)).

Two of them make a block. One rerun of the branch serves both to invert it, a = (a + branch(b)) − branch(b),
and to differentiate it. A branch that treats the slices of one dimension independently can run in chunks, so
that only one chunk's activations are alive when it is rerun.

In forward, the kernel that adds a branch also writes the next branch's input. In reverse it does not, since
that tensor would be alive during the backward pass, which is the peak of memory.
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
from revpipe.layers.chunks import Branch, check_independent
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Deferred, Graph
from revpipe.layers.layer import Layer, Saved
from revpipe.layers.policy import Policy
from revpipe.layers.rerun import LayerRun
from revpipe.streams.checks import Record
from revpipe.streams.formats import StreamFormat, add_gradients
from revpipe.streams.grid import position_of


@dataclass(eq=False)
class Coupling(Layer):
    """One branch of a reversible block."""

    invertible = True

    stream: StreamFormat
    chunks: int
    chunk_dim: int
    decodes_ahead: bool = False  # the kernel of the sum also writes the next branch's input
    chunks_planned: bool = False  # its chunks are a plan's, and not its block's own
    takes_planned_chunks: bool = True

    def forward(
        self, x: Activation, policy: Callable[[LayerRun], Policy], ctx: StepContext, inverted: bool = False
    ) -> tuple[Activation, Saved]:
        """With `inverted`, backward will rebuild the input from the output, so no one keeps the streams."""
        step = HalfStep(self, ctx, x, inverted)
        for chunk, fraction in enumerate(self.fractions(x.tensors[1])):
            step.run_branch(x, policy(LayerRun(self, ctx, chunk, fraction)))
        step.keep(x)
        return step.add(x, in_place=inverted), step

    def compute(self, x: Activation, graph: Graph, ctx: StepContext, side: dict[str, Any]) -> Activation:
        value = graph.input(x.tensors.pop(), x.needs_grad[0])
        shape = value.shape
        update = self.branch(value, side)
        if not isinstance(update, Tensor) or update.shape != shape:
            raise self.wrong_output(update, shape)
        graph.finish([update])
        return Activation([update.detach()], [update.requires_grad or bool(graph.losses)])

    def wrong_output(self, update: object, shape: torch.Size) -> ConfigError:
        gave = tuple(update.shape) if isinstance(update, Tensor) else f"a {type(update).__name__}"
        return ConfigError(f"{self.name} must keep its input's shape {tuple(shape)}, but gave {gave}")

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
        """Return views of the chunks."""
        return (whole,) if self.chunks == 1 else whole.chunk(self.chunks, self.chunk_dim)

    def fractions(self, whole: Tensor) -> list[float]:
        """Return each chunk's part of the microbatch."""
        if self.chunks == 1:
            return [1.0]
        return [chunk.numel() / max(whole.numel(), 1) for chunk in self.split(whole)]

    def check_chunks(self, stream: Tensor, dtype: torch.dtype, ctx: StepContext) -> None:
        ctx.samples[self.index] = len(stream)
        sizes = [chunk.shape[self.chunk_dim] for chunk in self.split(stream)]
        check_independent(Branch(self, self.stream, stream, dtype, self.chunk_dim), sizes, ctx)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(list(parts), self.chunk_dim)

    def record(self, ctx: StepContext, chunk: int, of_input: bool = False) -> Record:
        key = (position_of(self.index, of_input), chunk)
        if key not in ctx.records:
            name = f"the input of {self.name}" if of_input else self.name
            ctx.records[key] = self.stream.record(name, key[0], ctx.device)
        return ctx.records[key]

    def settings(self) -> tuple[Any, ...]:
        return *super().settings(), self.stream, self.chunks, self.chunk_dim


@dataclass(eq=False)
class FirstCoupling(Coupling):
    """A sequence's first branch. It begins by copying its input into both streams."""

    begins_streams = True

    def forward(
        self, x: Activation, policy: Callable[[LayerRun], Policy], ctx: StepContext, inverted: bool = False
    ) -> tuple[Activation, Saved]:
        dtype = check_stream_input(x.value(), f"the sequence that starts with {self.name}").dtype
        x = self.streams_of(x.tensors.pop(), x.needs_grad[0], ctx)
        output, step = super().forward(x, policy, ctx, inverted)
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

    def __init__(self, layer: Coupling, ctx: StepContext, x: Activation, inverted: bool) -> None:
        assert x.working_dtype is not None
        self.layer, self._ctx, self._inverted = layer, ctx, inverted
        self._shape, self._dtype = x.tensors[1].shape, x.working_dtype
        self._input_needs_grad = x.needs_grad[1]
        self._needs_backward = any(x.needs_grad)  # backward has work in this branch, or before it
        self.policies: list[Policy] = []  # one for each chunk
        self._updates: list[Tensor] = []
        self._restored: dict[int, Graph] = {}  # by chunk
        if layer.chunks > 1:
            layer.check_chunks(x.tensors[1], self._dtype, ctx)

    def run_branch(self, x: Activation, policy: Policy) -> None:
        """Run the branch on the next chunk of b."""
        if x.decoded is None:
            x.decoded = self.layer.stream.decode(
                self.layer.split(x.tensors[1])[len(self.policies)], self._dtype
            )
        value, x.decoded = self._input(x.decoded), None
        output = policy.forward(value)
        if self._ctx.dry:  # no backward pass follows, so the chunk's graph goes before the next is made
            policy = type(policy)(policy.run)
        self.policies.append(policy)
        self._updates += output.tensors
        self._needs_backward |= output.needs_grad[0]

    def keep(self, x: Activation) -> None:
        """Offer each chunk's policy its part of b."""
        if self._needs_backward and not self._inverted:
            for policy, state in zip(self.policies, self.layer.split(x.tensors[1]), strict=True):
                policy.keep([state])

    def add(self, x: Activation, in_place: bool) -> Activation:
        """Add the chunks' outputs to a, and return the new streams.

        `in_place` says that this layer keeps neither stream. If the layer before it keeps none either, the
        sum overwrites a.
        """
        layer, (a, b) = self.layer, x.tensors
        updates, self._updates = self._updates, []
        self._update_dtype = updates[0].dtype
        total = a if in_place and x.overwritable else torch.empty_like(a)
        decoded = torch.empty_like(a, dtype=self._dtype) if layer.decodes_ahead else None
        states = layer.split(a)
        totals = states if total is a else layer.split(total)
        will_subtract = self._needs_backward and self._inverted
        for chunk, state in enumerate(states):
            record = layer.record(self._ctx, chunk)
            layer.stream.add(state, updates[chunk], totals[chunk], decoded, record, will_subtract)
        return Activation([b, total], [self._needs_backward] * 2, None, self._dtype, decoded, in_place)

    def _input(self, value: Tensor) -> Activation:
        return Activation([value], [self._input_needs_grad])

    def prefetch(self) -> None:
        for policy in self.policies:
            policy.prefetch()

    def restore(self, chunk: int, streams: Sequence[Tensor]) -> Graph:
        """Return that chunk's graph, ready for backward.

        `streams` are the output of an inverted branch, and that chunk of them is turned into its input.
        """
        layer, policy = self.layer, self.policies[chunk]
        if not self._inverted:
            kept = policy.fetch()
            x = self._input(layer.stream.decode(kept.pop(), self._dtype)) if kept else None
            return policy.restore(x, to_the_end=False)[0]
        x = self._input(layer.stream.decode(layer.split(streams[0])[chunk], self._dtype))
        graph, output = policy.restore(x, to_the_end=True)
        assert output is not None
        layer.stream.subtract(
            layer.split(streams[1])[chunk], output.tensors[0], layer.record(self._ctx, chunk)
        )
        return graph

    def restore_from(self, chunk: int, value: Tensor) -> None:
        """Fill that chunk's graph by a rerun on `value`, its input in floats."""
        self.policies[chunk].restore(self._input(value.clone()), to_the_end=False)

    def prepare_backward(self, streams: list[Tensor]) -> list[Tensor]:
        """Restore only the first chunk, since backward must free each graph before the next is restored."""
        if not self._needs_backward:
            return []
        self._restored[0] = self.restore(0, streams)
        return streams[::-1] if self._inverted and len(self.policies) == 1 else []

    def invert(self, streams: list[Tensor]) -> list[Tensor]:
        if not self._needs_backward:
            return []
        for chunk in range(len(self.policies)):
            self.restore(chunk, streams)
        return streams[::-1]

    def recompute(self, x: Activation, keep_graph: bool) -> Activation:
        layer, stream, (a, b) = self.layer, self.layer.stream, x.tensors
        total = torch.empty_like(a)
        for chunk, parts in enumerate(zip(*map(layer.split, (a, b, total)), strict=True)):
            value = self._input(stream.decode(parts[1], self._dtype))
            self._restored[chunk], output = self.policies[chunk].restore(value, to_the_end=True)
            assert output is not None
            stream.add(parts[0], output.tensors[0], parts[2], None, layer.record(self._ctx, chunk))
            if not keep_graph:
                del self._restored[chunk]
        return Activation([b, total], [self._needs_backward] * 2, None, self._dtype)

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        if not self._needs_backward:  # neither in this branch nor before it
            return Gradient([None, None])
        layer = self.layer
        grad_b, grad_a = gradient.tensors  # of the outputs (b, a + branch(b))
        if grad_a is None or grad_b is None:  # both, since the streams are joined
            if not self._restored[0].losses:
                for chunk in range(len(self._restored), len(self.policies)):  # the checks need the reruns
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

    def prefetch(self) -> None:
        self._step.prefetch()

    def recompute(self, x: Activation, keep_graph: bool) -> Activation:
        return self._step.recompute(self._streams_of(x.tensors.pop(), x.needs_grad[0]), keep_graph)

    def prepare_backward(self, streams: list[Tensor]) -> list[Tensor]:
        return self._step.prepare_backward(streams)

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        first, second = self._step.backward(gradient, deferred).tensors
        if first is None or second is None:
            return Gradient([None])
        return Gradient([first.to(self._dtype) + second.to(self._dtype)])


def set_chunks(layers: Sequence[Layer], chunks: Sequence[int] | None) -> None:
    """Give a model's layers a plan's chunks, in place of any earlier plan's."""
    for layer, count in zip(layers, chunks or [1] * len(layers), strict=True):
        if count > 1 and not (isinstance(layer, Coupling) and layer.takes_planned_chunks):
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
