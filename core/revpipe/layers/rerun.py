"""The one place that runs a layer's module, and the one that runs it again.

A rerun must find what the first run found: the random state, autocast and the module's buffers.

First runs have gradients enabled even where the graph is dropped at once. Some modules, and
torch.compile, take other kernels under `no_grad`, and a rerun must give the same bits.
"""

import torch

from revpipe.layers.activation import Activation
from revpipe.layers.buffers import Snapshot
from revpipe.layers.context import Autocast, StepContext
from revpipe.layers.graph import Graph
from revpipe.layers.layer import Layer
from revpipe.layers.random_state import RandomState, reseed
from revpipe.spans import span


class Run:
    """A layer's work on one microbatch, or on one chunk of it. The first run is recorded in `graph`."""

    __slots__ = ("_buffers", "_chunk", "_graph", "_random", "ctx", "layer")

    def __init__(self, layer: Layer, ctx: StepContext, chunk: int = 0, graph: Graph | None = None) -> None:
        self.layer, self.ctx, self._chunk, self._graph = layer, ctx, chunk, graph
        self._buffers: Snapshot = {}
        self._random: RandomState | None = None

    def once(self, x: Activation) -> tuple[Graph, Activation]:
        """A run that will not be repeated."""
        ctx, layer = self.ctx, self.layer
        graph, self._graph = self._graph or Graph(), None
        if ctx.key is not None:
            reseed(ctx.generators, (*ctx.key, layer.index, self._chunk))
        outside = Autocast.current(ctx.autocast.device_type)
        if outside == ctx.autocast:
            return graph, layer.compute(x, graph, ctx, self._chunk)
        ctx.autocast.apply()
        try:
            return graph, layer.compute(x, graph, ctx, self._chunk)
        finally:
            outside.apply()

    def first(self, x: Activation) -> tuple[Graph, Activation]:
        """A run that `again` can repeat."""
        buffers, standalone = self.layer.buffers, self.ctx.standalone
        if standalone:
            self._random = RandomState(self.ctx.generators)
        if not buffers.slots:
            return self.once(x)
        before = buffers.before_run()
        result = self.once(x)
        self._buffers = buffers.changed(before, stall_once=not standalone)
        return result

    def again(self, x: Activation) -> tuple[Graph, Activation]:
        """Repeat the first run in a new graph, and leave the buffers and the random state as they are."""
        buffers = self.layer.buffers
        real = buffers.replace(self._buffers) if buffers.slots else None
        present = RandomState(self.ctx.generators) if self._random else None
        try:
            if self._random:
                self._random.restore()
            with span("rebuild"), torch.enable_grad():
                return self.once(x)
        finally:
            if real:
                buffers.put(real)
            if present:
                present.restore()
