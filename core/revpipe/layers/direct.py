"""Consecutive plain branches in one loop, without the provisions of the half step in `coupling.py`.

On a GPU, a step is no faster than Python can launch its kernels, and the general half step takes nearly as
long as the branch's own code. A branch is plain if it runs in one chunk on an exact stream, takes no side
input, and is either stored or known from earlier runs to have no state. The loop gives the same bits. It
still watches the modules, and leaves the rerun to `rerun.py` if a run has changed anything.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from revpipe import _torch
from revpipe.errors import note_layer
from revpipe.layers import extras
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.contents import Contents
from revpipe.layers.context import StepContext
from revpipe.layers.coupling import Coupling
from revpipe.layers.graph import Deferred, Graph, OneInput, edge_of
from revpipe.layers.layer import Saved
from revpipe.layers.rerun import LayerRun, run_plainly
from revpipe.spans import span
from revpipe.streams.bound import BoundStream
from revpipe.streams.checks import Record
from revpipe.streams.formats import ExactStream, add_gradients

_Watched = list[
    tuple[Coupling, Contents, list[int]]
]  # each with its trained tensors' versions before the run


def can_begin(layer: Coupling, x: Activation, ctx: StepContext, inverted: bool) -> bool:
    """Say whether a loop can begin with that branch, which is on an exact stream."""
    if ctx.audit or ctx.dry or not ctx.has_backward or not all(x.needs_grad):
        return False
    return _is_plain(layer, ctx, layer.contents(ctx) if inverted else None)


def _is_plain(layer: Coupling, ctx: StepContext, contents: Contents | None) -> bool:
    if layer.chunks > 1 or layer.tiled or (ctx.side and layer.side_names):
        return False
    return contents is None or layer.observations.show_no_state(contents)


@dataclass(slots=True)
class _Step:
    """One microbatch's way through one branch and back."""

    layer: Coupling
    seed: int
    record: Record
    update_dtype: torch.dtype
    graph: Graph | None  # of a stored branch, and of an inverted one after a general rerun
    contents: Contents | None = None  # as an inverted branch's first run found them
    is_simple: bool = False  # that run's graph had the branch's output as its only root


class Loop(Saved):
    """One microbatch's way through branches that are all stored or all inverted."""

    _stream: BoundStream  # for the streams that come back to inverted branches

    def __init__(self, x: Activation, ctx: StepContext, exact: ExactStream, inverted: bool) -> None:
        assert x.working_dtype is not None
        self._ctx, self._exact, self._inverted = ctx, exact, inverted
        self._shape, self._dtype = x.tensors[0].shape, x.working_dtype
        self.steps: list[_Step] = []

    def forward(self, layers: Sequence[Coupling], x: Activation, in_place: bool) -> Activation:
        """Take over `x`, and run the layers as far as they are plain. With `in_place`, nobody keeps it."""
        watched: _Watched = []
        dropped = Graph(layers[0].name)  # it gets the extra losses of inverted branches
        with extras.reporting_to(self._ctx.site(dropped)):
            output = self._forward(layers, x, in_place, dropped, watched)
        for (
            layer,
            contents,
            versions,
        ) in watched:  # together, since each module flushes the processor's caches
            layer.observations.note_changes(contents, versions)
        return output

    def _forward(
        self, layers: Sequence[Coupling], x: Activation, in_place: bool, dropped: Graph, watched: _Watched
    ) -> Activation:
        ctx, dtype, inverted = self._ctx, self._dtype, self._inverted
        (a, b), value, overwritable = x.tensors, x.decoded, in_place and x.overwritable
        x.tensors, x.decoded = [], None  # or the caller would hold them until the last branch has run
        stream = BoundStream(self._exact, a, b, dtype)
        prepared = [(layer, ctx.seed(layer.index, 0), layer.record(ctx, 0)) for layer in layers]
        for layer, seed, record in prepared:
            # Only now, since an earlier branch may have handed this one something.
            contents = layer.contents(ctx) if inverted else None
            if not _is_plain(layer, ctx, contents):
                break
            value = stream.decode(b) if value is None else value
            if contents:
                watched.append((layer, contents, contents.versions()))
                update = self._run(layer, OneInput(layer.name).input(value), seed)
                is_simple = update.requires_grad and not dropped.losses
                dropped.losses.clear()
                self.steps.append(_Step(layer, seed, record, update.dtype, None, contents, is_simple))
            else:
                graph = Graph(layer.name)
                extras.current.site = ctx.site(graph)
                update = self._run(layer, graph.input(value, True), seed)
                graph.finish([update])
                self.steps.append(_Step(layer, seed, record, update.dtype, graph))
            update = update.detach()
            del value  # and with that, an inverted branch's graph is gone
            total = a if overwritable else torch.empty_like(a)
            value = torch.empty_like(a, dtype=dtype) if layer.decodes_ahead else None
            stream.add(a, update, total, value, record, inverted)
            del update
            a, b, overwritable = b, total, in_place
            ctx.after_layer(layer.index)
        return Activation([a, b], [True, True], None, dtype, value, overwritable)

    def _run(self, layer: Coupling, value: Tensor, seed: int) -> Tensor:
        update = run_plainly(layer, value, seed, self._ctx.generators)
        if not isinstance(update, Tensor) or update.shape != self._shape:
            raise layer.wrong_output(update, self._shape)
        return update

    def prepare_backward(self, streams: list[Tensor]) -> list[Tensor]:
        """Invert the last branch. That rebuilds the loop's input only if it has no other."""
        if not self._inverted:
            return []
        self._stream = BoundStream(self._exact, streams[0], streams[1], self._dtype)
        self._graph_of(self.steps[-1], streams)
        return streams[::-1] if len(self.steps) == 1 else []

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        """As in `HalfStep.backward`, the gradients are those of the outputs (b, a + branch(b))."""
        ctx, dtype = self._ctx, self._dtype
        (grad_b, grad_a), streams, cast = gradient.tensors, gradient.streams, gradient.cast
        gradient.tensors, gradient.cast = [], None  # as in the forward pass
        is_bare = not (ctx.autocast.enabled or _torch.is_profiling())
        with extras.reporting_to(ctx.site(Graph(""), rerun=True)):
            while self.steps:
                step = self.steps.pop()
                if grad_a is None and self._graph_of(step, streams).losses:
                    grad_a, grad_b = torch.zeros(2, *self._shape, dtype=dtype, device=ctx.device)
                if grad_a is not None and grad_b is not None:  # both or neither, since the streams are joined
                    if cast is None or cast.dtype != step.update_dtype:
                        cast = grad_a
                    caught = self._through(step, streams, cast, deferred, is_bare)
                    del cast
                    if caught is None:  # the sum must be a new tensor, since autograd may take over `grad_b`
                        caught = torch.zeros_like(grad_a, dtype=dtype)
                    wanted = step.update_dtype if deferred is None else dtype
                    grad_b, cast = add_gradients(grad_b, caught, wanted)
                    del caught
                grad_b, grad_a, streams = grad_a, grad_b, streams[::-1]
                ctx.after_layer(step.layer.index)
        return Gradient([grad_b, grad_a], streams, cast)

    def _through(
        self, step: _Step, streams: list[Tensor], grad: Tensor, deferred: Deferred | None, is_bare: bool
    ) -> Tensor | None:
        """Take the gradient back through the branch. With `is_bare`, a rerun needs no context around it."""
        layer = step.layer
        has_changed = layer.observations.assigns or layer.observations.written
        try:
            if step.graph or not step.is_simple or has_changed or deferred is not None:
                graph, step.graph = self._graph_of(step, streams), None
                return graph.backward([grad], deferred)[0]
            catcher = OneInput(layer.name)
            if is_bare:
                update = self._run(layer, catcher.input(self._stream.decode(streams[0])), step.seed)
            else:
                with span("rebuild"), self._ctx.autocast_of_reruns:
                    update = self._run(layer, catcher.input(self._stream.decode(streams[0])), step.seed)
            self._stream.subtract(streams[1], update, step.record)
            edge = edge_of(update)
            del update
            return catcher.backward(edge, grad)
        except Exception as error:
            note_layer(error, layer.name)
            raise

    def _graph_of(self, step: _Step, streams: list[Tensor]) -> Graph:
        """Return the branch's graph. If that takes a rerun, its output is taken off the second stream."""
        if step.graph is None:
            assert step.contents
            run = LayerRun.after_stateless_run(step.layer, self._ctx, step.contents)
            step.graph, output = run.in_new_graph(Activation([self._stream.decode(streams[0])], [True]))
            self._stream.subtract(streams[1], output.tensors[0], step.record)
        return step.graph
