"""Consecutive plain branches in one loop, without the provisions of the half step in `coupling.py`.

On a GPU, a step is no faster than Python can launch its kernels, and the general half step takes nearly as
long as the branch's own code. A branch is plain if it runs in one chunk on an exact stream, takes no side
input, and its earlier runs have shown that it has no state. The loop gives the same bits. It still watches
the modules, and leaves the rerun to `rerun.py` if a run has changed anything.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from revpipe import _torch
from revpipe.errors import note_layer
from revpipe.layers import extras
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.contents import Contents
from revpipe.layers.context import StepContext
from revpipe.layers.coupling import Coupling
from revpipe.layers.graph import Deferred, Graph, closed_input, edge_of
from revpipe.layers.layer import Layer, Saved
from revpipe.layers.policy import Policy
from revpipe.layers.rerun import LayerRun, run_plainly
from revpipe.spans import span
from revpipe.streams.bound import BoundStream
from revpipe.streams.checks import Record
from revpipe.streams.formats import ExactStream, add_gradients


@dataclass(slots=True)
class _Step:
    """One microbatch's way through one branch and back."""

    layer: Coupling
    seed: int
    record: Record
    contents: Contents | None  # as the first run of an inverted branch found them
    graph: Graph | None = None
    update_dtype: torch.dtype | None = None
    takes_leaf: bool = False  # as the input of its rerun


@dataclass(eq=False)
class Branches(Layer):
    """It stands for `layers`, which are all stored or all inverted. Ask `suits` before each forward pass."""

    layers: Sequence[Coupling]
    inverted: bool
    in_place: bool  # nobody keeps the streams that it is given

    @staticmethod
    def of(layers: Sequence[Coupling], inverted: bool) -> "list[Branches]":
        """Return the first alone, and then the rest.

        The stage may send the first one's input back, or fetch an offloaded input during its backward pass.
        """
        parts = ((layers[:1], inverted), (layers[1:], True))
        return [
            Branches(own[0].index, own[0].name, nn.Module(), own, inverted, in_place)
            for own, in_place in parts
            if own
        ]

    def suits(self, x: Activation, ctx: StepContext) -> bool:
        if ctx.audit or ctx.dry or not ctx.has_backward or not all(x.needs_grad):
            return False
        for layer in self.layers:
            if layer.chunks > 1 or layer.tiled or (ctx.side and layer.side_names):
                return False
            if self.inverted and not layer.observations.show_no_state(layer.contents(ctx)):
                return False
        return True

    def forward(
        self, x: Activation, policy: Callable[[LayerRun], Policy], ctx: StepContext, inverted: bool = False
    ) -> tuple[Activation, Saved]:
        """Work for all branches is done outside the loop, whose modules flush the processor's caches."""
        steps = [
            _Step(own, ctx.seed(own.index, 0), own.record(ctx, 0), own.contents(ctx) if inverted else None)
            for own in self.layers
        ]
        watched = [(step.layer, step.contents, step.contents.versions()) for step in steps if step.contents]
        exact, dropped = self.layers[0].stream, Graph(self.name)
        assert isinstance(exact, ExactStream)
        with extras.reporting_to(ctx.site(dropped)):
            output = self._loop(steps, x, ctx, exact, dropped)
        for layer, contents, versions in watched:
            layer.observations.note_changes(contents, versions)
        return output, _Saved(steps, ctx, exact, output)

    def _loop(
        self, steps: list[_Step], x: Activation, ctx: StepContext, exact: ExactStream, dropped: Graph
    ) -> Activation:
        """`dropped` gets the extra losses of inverted branches."""
        (a, b), dtype, value = x.tensors, x.working_dtype, x.decoded
        assert dtype is not None
        x.tensors, x.decoded = [], None  # or the caller would hold them until the last branch has run
        stream, overwritable = BoundStream(exact, a, b, dtype), self.in_place and x.overwritable
        shape, generators = a.shape, ctx.generators
        for step in steps:
            layer, value = step.layer, stream.decode(b) if value is None else value
            if self.inverted:
                value = closed_input(value, layer.name)
            else:
                step.graph = Graph(layer.name)
                value, extras.current.site = step.graph.input(value, True), ctx.site(step.graph)
            update = run_plainly(layer, value, step.seed, generators)
            if not isinstance(update, Tensor) or update.shape != shape:
                raise layer.wrong_output(update, shape)
            if step.graph:
                step.graph.finish([update])
            else:
                # A leaf costs less, but can be neither overwritten nor freed before its backward pass.
                is_usual = update.requires_grad and not dropped.losses
                step.takes_leaf = is_usual and _torch.is_saved_unchanged(value)
                dropped.losses.clear()
            step.update_dtype, update = update.dtype, update.detach()
            del value  # and with that, an inverted branch's graph is gone
            total = a if overwritable else torch.empty_like(a)
            value = torch.empty_like(a, dtype=dtype) if layer.decodes_ahead else None
            stream.add(a, update, total, value, step.record, self.inverted)
            del update
            a, b, overwritable = b, total, self.in_place
            ctx.after_layer(layer.index)
        return Activation([a, b], [True, True], None, dtype, value, overwritable)


def _rerun_in_context(ctx: StepContext, *arguments: Any) -> object:
    with span("rebuild"), ctx.autocast_of_reruns:
        return run_plainly(*arguments)


class _Saved(Saved):
    _stream: BoundStream  # both once the output of inverted branches has come back
    _rerun: Callable[..., object]

    def __init__(self, steps: list[_Step], ctx: StepContext, exact: ExactStream, output: Activation) -> None:
        assert output.working_dtype is not None
        self._steps, self._ctx, self._exact = steps, ctx, exact
        self._shape, self._dtype = output.tensors[0].shape, output.working_dtype

    def prepare_backward(self, streams: list[Tensor]) -> list[Tensor]:
        if (last := self._steps[-1]).graph:
            return []
        self._stream = BoundStream(self._exact, streams[0], streams[1], self._dtype)
        self._rerun = run_plainly
        if self._ctx.autocast.enabled or _torch.is_profiling():
            self._rerun = partial(_rerun_in_context, self._ctx)
        self._graph_of(last, streams)
        return streams[::-1] if len(self._steps) == 1 else []

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        # The gradients are those of a branch's outputs (b, a + branch(b)). Both are None, or neither.
        (grad_b, grad_a), streams, cast, ctx = gradient.tensors, gradient.streams, gradient.cast, self._ctx
        gradient.tensors, gradient.cast = [], None
        with extras.reporting_to(ctx.site(Graph(""), rerun=True)):
            while self._steps:
                step = self._steps.pop()
                if grad_a is None and self._graph_of(step, streams).losses:
                    grad_a, grad_b = torch.zeros(2, *self._shape, dtype=self._dtype, device=ctx.device)
                if cast is None or cast.dtype != step.update_dtype:
                    cast = grad_a
                caught = self._through(step, streams, cast, deferred)
                step.graph = cast = None
                if caught is not None and grad_b is not None:
                    wanted = step.update_dtype if deferred is None else None  # as in `HalfStep.backward`
                    grad_b, cast = add_gradients(grad_b, caught, wanted or self._dtype)
                del caught
                grad_b, grad_a, streams = grad_a, grad_b, streams[::-1]
                ctx.after_layer(step.layer.index)
                if deferred is not None:
                    deferred.append(partial(ctx.after_layer, step.layer.index))
        return Gradient([grad_b, grad_a], streams, cast)

    def _through(
        self, step: _Step, streams: list[Tensor], grad: Tensor | None, deferred: Deferred | None
    ) -> Tensor | None:
        """Take the gradient back through the branch. One that has no graph yet is first inverted."""
        seen = step.layer.observations
        has_changed = seen.assigns or seen.written
        try:
            if step.graph or has_changed or not step.takes_leaf or grad is None or deferred is not None:
                return self._graph_of(step, streams).backward([grad], deferred)[0]
            leaf = self._stream.decode(streams[0]).requires_grad_()
            update = self._rerun(step.layer, leaf, step.seed, self._ctx.generators)
            if not isinstance(update, Tensor) or update.shape != self._shape:
                raise step.layer.wrong_output(update, self._shape)
            self._stream.subtract(streams[1], update, step.record)
            edge = edge_of(update)
            del update
            _torch.backward([edge], [grad])
        except Exception as error:
            note_layer(error, step.layer.name)
            raise
        return leaf.grad

    def _graph_of(self, step: _Step, streams: list[Tensor]) -> Graph:
        """Return the branch's graph. If that takes a rerun, its output is taken off the second stream."""
        if step.graph is None:
            assert step.contents
            run = LayerRun.after_stateless_run(step.layer, self._ctx, step.contents)
            step.graph, output = run.in_new_graph(Activation([self._stream.decode(streams[0])], [True]))
            self._stream.subtract(streams[1], output.tensors[0], step.record)
        return step.graph
