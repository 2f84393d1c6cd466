"""The one place that runs a layer's module, and runs it again.

A rerun must find what the first run found: the random state, autocast and the module's buffers.

First runs have gradients enabled even where the graph is dropped at once. Some modules, and
torch.compile, take other kernels under `no_grad`, and a rerun must give the same bits.
"""

from contextlib import ExitStack

import torch

from revpipe.layers.activation import Activation
from revpipe.layers.buffers import Buffers, Snapshot
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Graph
from revpipe.layers.layer import Layer
from revpipe.layers.random_state import RandomState
from revpipe.spans import span


class Run:
    """A layer's work on one microbatch, or on one chunk of it. The first run is recorded in `graph`."""

    __slots__ = ("_buffers", "_chunk", "_graph", "_random", "ctx", "layer")

    def __init__(self, layer: Layer, ctx: StepContext, chunk: int = 0, graph: Graph | None = None) -> None:
        self.layer, self.ctx, self._chunk, self._graph = layer, ctx, chunk, graph
        self._buffers: Snapshot = {}
        self._random: RandomState | None = None

    def once(self, x: Activation) -> tuple[Graph, Activation]:
        """A run that will not be repeated. The caller has applied the context's autocast."""
        ctx, layer = self.ctx, self.layer
        graph, self._graph = self._graph or Graph(), None
        if ctx.key is not None:
            for generator in ctx.generators:
                generator.manual_seed(ctx.seed(layer.index, self._chunk))
        return graph, layer.compute(x, graph, ctx, self._chunk)

    def first(self, x: Activation) -> tuple[Graph, Activation]:
        """A run that `again` can repeat."""
        buffers, standalone = self._find_buffers(), self.ctx.standalone
        if standalone:
            self._random = RandomState(self.ctx.generators)
        if not buffers.slots:
            return self.once(x)
        before = buffers.before_run()
        result = self.once(x)
        self._buffers = buffers.changed(before, stall_once=not standalone)
        return result

    def again(self, x: Activation) -> tuple[Graph, Activation]:
        """Repeat the first run in a new graph, and leave the buffers and the random state as they are.

        A stage's backward already has gradients on and autocast off, so most reruns need no setting changed.
        """
        ctx, buffers = self.ctx, self._find_buffers()
        with span("rebuild"):
            if not (ctx.standalone or ctx.autocast.enabled or buffers.slots):
                return self.once(x)
            with torch.enable_grad(), ctx.autocast.applied(), ExitStack() as undo:
                if buffers.slots:
                    undo.callback(buffers.put, buffers.replace(self._buffers))
                if self._random:
                    undo.callback(RandomState(ctx.generators).restore)
                    self._random.restore()
                return self.once(x)

    def _find_buffers(self) -> Buffers:
        """A pipeline lists them once. A module on its own may gain or lose one in any run."""
        return Buffers(self.layer.module) if self.ctx.standalone else self.layer.buffers
