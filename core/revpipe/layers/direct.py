"""The half step of `coupling.py` for the usual branch, which needs none of that one's provisions.

On a GPU, a step is no faster than Python can launch its kernels, and the general half step takes nearly as
long as the branch's own code. This one is for a branch in one chunk on an exact stream, which takes no side
input, and whose earlier runs have shown that it has no state. It gives the same bits. It still watches the
module, and leaves the rerun to `rerun.py` if a run has changed anything.
"""

import torch
from torch import Tensor

from revpipe.errors import note_layer
from revpipe.layers import extras
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.contents import Contents
from revpipe.layers.context import StepContext
from revpipe.layers.coupling import Coupling
from revpipe.layers.extras import Site
from revpipe.layers.graph import Deferred, Graph
from revpipe.layers.layer import Layer, Saved
from revpipe.layers.rerun import LayerRun
from revpipe.spans import span
from revpipe.streams.formats import add_gradients


def forward_directly(
    layer: Layer, x: Activation, ctx: StepContext, inverted: bool, in_place: bool = True
) -> tuple[Activation, Saved] | None:
    """Take the half step, and either store its graph or invert it later. Return None if it is no usual one.

    `in_place` says that the caller keeps neither stream.
    """
    if type(layer) is not Coupling or layer.chunks > 1 or layer.tiled or not layer.stream.exact:
        return None
    if ctx.audit or ctx.dry or (ctx.side and layer.side_names) or not all(x.needs_grad):
        return None
    if not inverted:
        step: _Stored = _Stored(layer, ctx)
        return step.forward(x, False, in_place), step
    contents, seen = layer.contents(ctx), layer.observations
    has_state = seen.assigns or seen.written or seen.generators or not contents.is_stateless
    if has_state or contents.modes not in seen.examined:
        return None
    step, versions = _Inverted(layer, ctx, contents), contents.versions()
    output = step.forward(x, True, in_place)
    seen.note_changes(contents, versions)
    return output, step


class _Stored(Saved):
    _graph: Graph

    def __init__(self, layer: Coupling, ctx: StepContext, contents: Contents | None = None) -> None:
        self._layer, self._ctx, self._contents = layer, ctx, contents
        self._record = layer.record(ctx, 0)

    def forward(self, x: Activation, inverted: bool, in_place: bool) -> Activation:
        layer, (a, b), dtype = self._layer, x.tensors, x.working_dtype
        assert dtype is not None
        handed = [layer.stream.decode(b, dtype) if x.decoded is None else x.decoded]
        x.decoded = None
        graph, update = self._run(handed, is_first=True)
        if not inverted:
            graph.finish([update])
            self._graph = graph
        update = update.detach()  # which frees an inverted branch's graph
        self._shape, self._dtype, self._update_dtype = update.shape, dtype, update.dtype
        total = a if in_place and x.overwritable else torch.empty_like(a)
        decoded = torch.empty_like(a, dtype=dtype) if layer.decodes_ahead else None
        layer.stream.add(a, update, total, decoded, self._record, inverted)
        return Activation([b, total], [True, True], None, dtype, decoded, in_place)

    def _run(self, handed: list[Tensor], is_first: bool) -> tuple[Graph, Tensor]:
        """Take the branch's input out of the list, so that only the branch holds it."""
        layer, ctx, current = self._layer, self._ctx, extras.current
        graph, seed, outer = Graph(layer.name), ctx.seed(layer.index, 0), current.site
        for generator in ctx.generators:
            generator.manual_seed(seed)
        current.site = Site(ctx.collector, ctx.share, graph, is_first)
        try:
            shape = handed[0].shape
            update = layer.call(layer.module, graph.input(handed.pop(), True), {})
            if not isinstance(update, Tensor) or update.shape != shape:
                raise layer.wrong_output(update, shape)
        except Exception as error:
            note_layer(error, layer.name)
            raise
        finally:
            current.site = outer
        return graph, update

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        (grad_b, grad_a), streams = gradient.tensors, gradient.streams[::-1]
        if grad_a is None or grad_b is None:  # both, since the streams are joined
            if not self._graph.losses:
                return Gradient([None, None], streams)
            grad_a, grad_b = torch.zeros(2, *self._shape, dtype=self._dtype, device=self._ctx.device)
        cast, gradient.cast = gradient.cast, None
        (caught,) = self._graph.backward(
            [cast if cast is not None and cast.dtype == self._update_dtype else grad_a], deferred
        )
        del self._graph, cast
        if caught is None:
            caught = torch.zeros_like(grad_a, dtype=self._dtype)
        grad_b, cast = add_gradients(grad_b, caught, self._update_dtype if deferred is None else self._dtype)
        return Gradient([grad_a, grad_b], streams, cast)


class _Inverted(_Stored):
    def prepare_backward(self, streams: list[Tensor]) -> list[Tensor]:
        layer, ctx, (b, total) = self._layer, self._ctx, streams
        handed = [layer.stream.decode(b, self._dtype)]
        if layer.observations.assigns or layer.observations.written:
            assert self._contents
            run = LayerRun.after_stateless_run(layer, ctx, self._contents)
            self._graph, output = run.in_new_graph(Activation(handed, [True]))
            update = output.tensors[0]
        else:
            with span("rebuild"), ctx.autocast_of_reruns:
                self._graph, update = self._run(handed, is_first=False)
            self._graph.finish([update])
            update = update.detach()
        layer.stream.subtract(total, update, self._record)
        return [total, b]
