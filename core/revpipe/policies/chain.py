"""Consecutive stored layers in one graph, so that their backward starts autograd's engine only once.

The gradients have the same bits as with a graph for each layer, provided that the layers share no tensor
besides what they hand on. The engine runs later nodes first, so it still finishes one layer before the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from revpipe._torch import fast_apply
from revpipe.layers import aliases, extras
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Deferred, Grads, Graph
from revpipe.layers.layer import Layer, Saved
from revpipe.layers.ordinary import Join, Ordinary
from revpipe.layers.policy import Policy
from revpipe.layers.rerun import LayerRun, run_plainly
from revpipe.nests import ONE_TENSOR


class _Link(torch.autograd.Function):
    """It leads from a layer's output to the next one's input, and sums the gradient contiguously."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, value: list[Tensor], on_leaving: Callable[[], object]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.on_leaving = on_leaving
        return value.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        ctx.on_leaving()
        return None if grad is None else grad.contiguous(), None, None


class _End(torch.autograd.Function):
    """It hands in an output's gradient. Given to the engine directly, it would live as long as the pass."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, grads: Grads, index: int) -> Tensor:
        ctx.grads, ctx.index = grads, index
        return output.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None, None]:
        grad, ctx.grads[ctx.index] = ctx.grads[ctx.index], None
        return grad, None, None


_link, _end = fast_apply(_Link), fast_apply(_End)


class _SharedGraph(Graph):
    """Links and ends are made last first, so that they run in the order of the outputs."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._begun = False
        self._latest: list[Tensor] = []  # the outputs of the layer that has just run
        self._grads: Grads = []

    def input(self, value: Tensor, needs_grad: bool) -> Tensor:
        return value if self._begun else super().input(value, needs_grad)

    def finish(self, outputs: Sequence[Tensor]) -> None:
        self._begun, self._latest = True, list(outputs)

    def roots(self) -> list[Node | None]:
        return [output.grad_fn for output in self._latest]

    def link(self, x: Activation, on_leaving: Callable[[], object]) -> None:
        """Attach `x`, the latest layer's detached output. Backward calls `on_leaving` on its way here."""
        for index in reversed(range(len(x.tensors))):
            if (output := self._latest.pop()).requires_grad:
                x.tensors[index] = _link(output, [x.tensors[index]], on_leaving)

    def close(self) -> None:
        self._grads = [None] * len(self._latest)
        ends = [_end(self._latest.pop(), self._grads, index) for index in reversed(range(len(self._grads)))]
        super().finish(ends[::-1])

    def take(self, grads: Grads) -> Grads:
        """Empty `grads`, and return the stand-ins with which to call `backward`."""
        self._grads[:], grads[:] = grads, []
        return [None if grad is None else grad.new_empty(0) for grad in self._grads]


@dataclass(eq=False)
class Chain(Layer):
    """It stands for `layers` in a stage whose backward passes are not split."""

    layers: Sequence[Ordinary]

    def forward(
        self, x: Activation, policy: Callable[[LayerRun], Policy], ctx: StepContext
    ) -> tuple[Activation, Saved]:
        graph, given = _SharedGraph(self.name), x
        first, *inner, last = self.layers
        x = LayerRun(first, ctx, graph=graph).once(first.writable(x, copy=False))[1]
        given.tensors = []  # or the caller would hold the first layer's input until the last has run
        graph.link(x, partial(ctx.after_layer, first.index + 1))
        with extras.reporting_to(ctx.site(graph)):
            for layer in inner:
                ctx.after_layer(layer.index - 1)
                x = _run_and_link(layer, x, graph, ctx)
        ctx.after_layer(last.index - 1)
        x = LayerRun(last, ctx, graph=graph).once(x)[1]
        graph.close()
        return x, _Saved(graph)


def _run_and_link(layer: Ordinary, x: Activation, graph: _SharedGraph, ctx: StepContext) -> Activation:
    """A module that takes one tensor and gives one, as most do, is spared the general way's Python."""
    on_leaving = partial(ctx.after_layer, layer.index + 1)
    if ctx.audit or layer.tiled or layer.has_large_table or x.skeleton != ONE_TENSOR:
        x = LayerRun(layer, ctx, graph=graph).once(x)[1]
    else:
        result = run_plainly(layer, x.tensors[0], ctx.seed(layer.index, 0), ctx.generators)
        if type(result) is Tensor and result.requires_grad:
            return Activation([_link(result, [result.detach().contiguous()], on_leaving)], [True], ONE_TENSOR)
        x = layer.output_of(result, graph, aliases.Inputs((), None))
    graph.link(x, on_leaving)
    return x


class _Saved(Saved):
    def __init__(self, graph: _SharedGraph) -> None:
        self._graph = graph

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        assert deferred is None
        grads = self._graph.backward(self._graph.take(gradient.tensors), None)
        return Gradient([None if grad is None else grad.contiguous() for grad in grads])


def chained(layers: Sequence[Layer], may_share_graph: Callable[[Layer], bool]) -> list[Layer]:
    """Return the layers, with a Chain in place of each run of ordinary ones that may share a graph."""
    found: list[Layer] = []
    for shares, group in groupby(layers, lambda own: type(own) in (Ordinary, Join) and may_share_graph(own)):
        run: list[Any] = list(group)
        if shares and len(run) > 1:
            modules = nn.ModuleList(layer.module for layer in run)
            run = [Chain(run[0].index, f"{run[0].name} to {run[-1].name}", modules, run)]
        found += run
    return found
