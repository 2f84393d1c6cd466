"""A backward pass in two parts, for the zero-bubble schedules: the inputs' gradients now, the weights' later.

The graph is split at its *forks*, the nodes at which paths to weights leave the paths to the inputs.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge, Node

from revpipe import _torch


class Split(NamedTuple):
    input_grads: dict[Node, Tensor | None]
    weights_job: Callable[[], None]


class _Fork(NamedTuple):
    entries: list[GradientEdge]
    weights: list[Tensor]


def split_backward(edges: list[GradientEdge], grads: list[Tensor], inputs: Collection[Node]) -> Split | None:
    """Compute the inputs' gradients. If the graph cannot be split, do nothing and return None."""
    forks, reached = _forks(edges, inputs)
    if not forks:
        return None
    wanted = [GradientEdge(node, 0) for node in reached] + [edge for fork in forks for edge in fork.entries]
    found = iter(torch.autograd.grad(edges, wanted, grads, retain_graph=True, allow_unused=True))
    input_grads: dict[Node, Tensor | None] = {node: next(found) for node in reached}
    jobs = [
        ({edge: grad for edge in fork.entries if (grad := next(found)) is not None}, fork.weights)
        for fork in forks
    ]

    def weights_job() -> None:
        while jobs:
            arrived, weights = jobs.pop()
            if arrived:
                torch.autograd.backward(list(arrived), list(arrived.values()), inputs=weights)

    return Split(input_grads, weights_job)


def _forks(edges: list[GradientEdge], inputs: Collection[Node]) -> tuple[list[_Fork], list[Node]]:
    """Return the forks, and the inputs that the graph reaches.

    There are no forks to use if two share a weight, which would then be counted twice, or if one is opaque
    (a compiled or custom function) and would do all its work twice.
    """
    leads_to_input = dict.fromkeys(inputs, True)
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
        if (leaf := _torch.leaf_of(node)) is not None:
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
        or any(_needs_whole_backward(node) for node in leads_to_input if node not in inputs)
        or not all(leads_to_input[edge.node] for edge in edges)
    ):
        return [], []
    found = [_Fork([GradientEdge(n, i) for i in sorted(entries[n])], list(weights[n])) for n in forks]
    return found, [node for node in inputs if node in entries]


def _needs_whole_backward(node: Node) -> bool:
    """A reentrant checkpoint hides its weights. Another layer's input has to be reached, to be refused."""
    return isinstance(node, FunctionCtx) and ("Checkpoint" in type(node).__name__ or hasattr(node, "caught"))
