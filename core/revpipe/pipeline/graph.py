"""One layer's autograd graph, cut off from its neighbours.

Every layer has a graph of its own, on one rank as on many, so gradients are summed in the same order
however the model is cut. The graph holds neither its inputs nor its outputs, only what autograd saves.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

Grads = list[Tensor | None]
Postponed = list[Callable[[], None]]
Scope = Callable[[], AbstractContextManager[None]]


class _Source(torch.autograd.Function):
    """An input that catches its gradient. Unlike a leaf it can be freed, and overwritten in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, value: list[Tensor], caught: Grads, index: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.caught, ctx.index = caught, index
        return value.pop().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        ctx.caught[ctx.index] = grad
        return None, None, None, None


class Graph:
    def __init__(self) -> None:
        self._caught: Grads = []
        self._sources: dict[int, GradientEdge] = {}
        self._outputs: list[tuple[GradientEdge, torch.dtype] | None] = []

    def source(self, value: Tensor, needs_grad: bool) -> Tensor:
        index = len(self._caught)
        self._caught.append(None)
        if not (needs_grad and torch.is_grad_enabled()):
            return value
        tracked = _Source.apply(torch.empty(0, requires_grad=True), [value], self._caught, index)
        self._sources[index] = get_gradient_edge(tracked)
        return tracked

    def finish(self, outputs: Sequence[Tensor]) -> None:
        self._outputs = [(get_gradient_edge(t), t.dtype) if t.requires_grad else None for t in outputs]

    def backward(self, grads: Grads, scope: Scope, postponed: Postponed | None) -> Grads:
        """The inputs' gradients. Those of the weights are added now, or by what is put in `postponed`."""
        pairs = [
            (out, grad) for out, grad in zip(self._outputs, grads, strict=True) if out and grad is not None
        ]
        edges, values = [edge for (edge, _), _ in pairs], [grad.to(dtype) for (_, dtype), grad in pairs]

        def whole() -> None:
            with scope():
                torch.autograd.backward(edges, values)

        if not pairs:
            pass
        elif postponed is not None and not self._sources:
            postponed.append(whole)
        elif postponed is not None and (forks := self._forks(edges)):
            postponed.append(self._inputs_only(edges, values, forks, scope))
        else:
            whole()
        caught = self._caught[:]
        self._caught[:] = [None] * len(caught)
        return caught

    def _inputs_only(
        self,
        edges: list[GradientEdge],
        values: list[Tensor],
        forks: list[tuple[list[GradientEdge], list[Tensor]]],
        scope: Scope,
    ) -> Callable[[], None]:
        wanted = [*self._sources.values(), *(edge for entries, _ in forks for edge in entries)]
        found = iter(torch.autograd.grad(edges, wanted, values, retain_graph=True, allow_unused=True))
        for index in self._sources:
            self._caught[index] = next(found)
        jobs = [
            ([(edge, grad) for edge in entries if (grad := next(found)) is not None], weights)
            for entries, weights in forks
        ]

        def weights_only() -> None:
            with scope():
                while jobs:
                    arrived, weights = jobs.pop()
                    if arrived:
                        torch.autograd.backward(
                            [e for e, _ in arrived], [g for _, g in arrived], inputs=weights
                        )

        return weights_only

    def _forks(self, edges: list[GradientEdge]) -> list[tuple[list[GradientEdge], list[Tensor]]] | None:
        """The nodes at which paths to weights leave the paths to the inputs, each with its weights.

        None if the backward cannot be split there: two forks share a weight, which would then be counted
        twice, or a fork is opaque (a compiled or custom function) and would do all its work twice.
        """
        leads_to_input: dict[Node, bool] = {edge.node: True for edge in self._sources.values()}
        entries: dict[Node, set[int]] = defaultdict(set)
        weights: dict[Node, set[Tensor]] = defaultdict(set)
        for edge in edges:
            entries[edge.node].add(edge.output_nr)
        stack = [edge.node for edge in edges]
        while stack:
            node = stack[-1]
            if node in leads_to_input:
                stack.pop()
                continue
            children = [(child, number) for child, number in node.next_functions if child is not None]
            if unseen := [child for child, _ in children if child not in leads_to_input]:
                stack += unseen
                continue
            leads_to_input[node] = any(leads_to_input[child] for child, _ in children)
            if (leaf := getattr(node, "variable", None)) is not None:
                weights[node].add(leaf)
            for child, number in children:
                entries[child].add(number)
                if not leads_to_input[child]:
                    weights[node] |= weights[child]

        forks = [node for node, leads in leads_to_input.items() if leads and weights[node]]
        claimed = [leaf for node in forks for leaf in weights[node]]
        if (
            len(set(claimed)) < len(claimed)
            or any(isinstance(node, FunctionCtx) for node in forks)
            or not all(leads_to_input[edge.node] for edge in edges)
        ):
            return None
        return [
            ([GradientEdge(node, n) for n in sorted(entries[node])], list(weights[node])) for node in forks
        ]
