"""One layer's autograd graph, cut off from its neighbours.

A layer's backward is finished before the next begins, on one rank as on many, so gradients are summed in the
same order however the model is cut. The graph holds neither inputs nor outputs, only what autograd saves.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from revpipe import _torch
from revpipe._torch import fast_apply
from revpipe.errors import ConfigError
from revpipe.layers.split_backward import split_backward

Grads = list[Tensor | None]
Deferred = list[Callable[[], object]]  # jobs that add weight gradients

# Makes a function's output need a gradient. It never gets one itself.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def ancestors(roots: Iterable[Node | None], since: int = 0) -> Iterator[Node]:
    """Yield the roots and the nodes that they depend on, back to the one numbered `since`."""
    stack, seen = list(roots), set()
    while stack:
        node = stack.pop()
        if node is not None and node not in seen and _torch.node_number(node) >= since:
            seen.add(node)
            stack += (child for child, _ in node.next_functions)
            yield node


def leaves(roots: Iterable[Node | None], since: int = 0) -> list[Tensor]:
    """Return the tensors in whose `.grad` a backward pass from the roots would end."""
    found = map(_torch.leaf_of, ancestors(roots, since))
    return [leaf for leaf in found if isinstance(leaf, Tensor) and leaf is not _ANCHOR]


class _Caught:
    """The gradients of a graph's inputs."""

    __slots__ = ("expected", "grads", "name")

    def __init__(self, name: str) -> None:
        self.name, self.expected = name, False
        self.grads: Grads = []


class _Input(torch.autograd.Function):
    """An input that catches its gradient. Unlike a leaf it can be freed, and overwritten in place.

    A leaf would take less of the host's time, but autocast would also cache its cast, which changes the bits.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, value: list[Tensor], caught: _Caught) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.caught, ctx.index = caught, len(caught.grads) - 1
        return value.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        if not ctx.caught.expected:
            raise ConfigError(bypass_message(ctx.caught.name))
        ctx.caught.grads[ctx.index] = grad
        return None, None, None


def bypass_message(name: str) -> str:
    return (
        f"a gradient reaches layer {name} by another way than its output, and would not get to the layers "
        "before it; give an extra loss to revpipe.add_loss"
    )


def depends_on_input(tensor: Tensor) -> bool:
    """Say whether it was computed from the input of some layer."""
    return any(hasattr(node, "caught") for node in ancestors([tensor.grad_fn]))


_apply_input = fast_apply(_Input)


class OneInput(_Caught):
    """It takes the place of a Graph that has one input, one root and a whole backward pass, in less time."""

    __slots__ = ()

    def input(self, value: Tensor) -> Tensor:
        self.grads.append(None)
        return _apply_input(_ANCHOR, [value], self)  # type: ignore[no-any-return]

    def backward(self, root: GradientEdge, grad: Tensor) -> Tensor | None:
        self.expected = True
        _torch.backward([root], [grad])
        self.expected = False
        return self.grads.pop()


def in_this_thread() -> AbstractContextManager[None]:
    """Return a context for layers' backward passes, in which the caller's thread runs a GPU's nodes too.

    Autograd would hand each layer's graph to the GPU's own thread and wait for it, at the host's expense.
    """
    return torch.autograd.set_multithreading_enabled(False)


class Graph:
    def __init__(self, name: str) -> None:
        self._caught = _Caught(name)
        self._inputs: dict[Node, int] = {}
        self._outputs: list[tuple[GradientEdge, torch.dtype] | None] = []
        self.losses: list[tuple[GradientEdge, Tensor]] = []  # extra ones, each with its gradient

    def input(self, value: Tensor, needs_grad: bool) -> Tensor:
        """Make `value`, which is in no other graph, an input of this one."""
        self._caught.grads.append(None)
        if not (needs_grad and torch.is_grad_enabled()):
            return value
        tracked = _apply_input(_ANCHOR, [value], self._caught)
        self._inputs[tracked.grad_fn] = len(self._caught.grads) - 1
        return tracked

    def finish(self, outputs: Sequence[Tensor]) -> None:
        if not torch.is_grad_enabled():  # a view of a parameter would claim a gradient, and have no node
            return
        self._outputs = [(edge_of(t), t.dtype) if t.requires_grad else None for t in outputs]

    def add_root(self, loss: Tensor, factor: float) -> None:
        """Backward will also start from `factor * loss`."""
        self.losses.append((edge_of(loss), torch.full_like(loss, factor)))

    def roots(self) -> list[Node | None]:
        """Return the nodes that made the outputs."""
        return [output[0].node for output in self._outputs if output]

    def backward(self, grads: Sequence[Tensor | None], deferred: Deferred | None) -> Grads:
        """Return the inputs' gradients. The weights' are added now, or by a job put in `deferred`."""
        edges, values = [], []
        for edge, factor in self.losses:
            edges.append(edge)
            values.append(factor)
        for output, grad in zip(self._outputs, grads, strict=True):
            if output and grad is not None:
                edges.append(output[0])
                values.append(grad if grad.dtype == output[1] else grad.to(output[1]))

        if not edges:
            pass
        elif deferred is not None and not self._inputs:
            deferred.append(partial(_torch.backward, edges, values))
        elif deferred is not None and (split := split_backward(edges, values, self._inputs.keys())):
            for node, grad in split.input_grads.items():
                self._caught.grads[self._inputs[node]] = grad
            deferred.append(split.weights_job)
        else:
            self._caught.expected = True
            _torch.backward(edges, values)
            self._caught.expected = False
        caught = self._caught.grads
        self._caught.grads = [None] * len(caught)
        return caught


def edge_of(output: Tensor) -> GradientEdge:
    """Do what `get_gradient_edge` does, with a short way for the output of torch's own operators."""
    if (node := output.grad_fn) is None or isinstance(node, FunctionCtx):
        return get_gradient_edge(output)
    return GradientEdge(node, output.output_nr)
