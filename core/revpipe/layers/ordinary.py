"""The kinds of layer that are any module, called as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from revpipe import _torch, tree
from revpipe.errors import ConfigError
from revpipe.fingerprints import is_dense
from revpipe.layers import aliases
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Deferred, Graph
from revpipe.layers.layer import Layer, Saved
from revpipe.layers.lookups import row_gradients
from revpipe.layers.policy import Policy
from revpipe.layers.rerun import LayerRun
from revpipe.nests import flatten, unflatten
from revpipe.streams.formats import StreamFormat


@dataclass(eq=False)
class Ordinary(Layer):
    nests = True

    def forward(
        self, x: Activation, policy: Callable[[LayerRun], Policy], ctx: StepContext
    ) -> tuple[Activation, Saved]:
        keeper = policy(LayerRun(self, ctx))
        keeper.keep(x.tensors)
        saved = _Saved(self, keeper, x.with_tensors([]))
        return keeper.forward(self.writable(x, copy=keeper.reruns)), saved

    def writable(self, x: Activation, copy: bool) -> Activation:
        """Return an input that the module may overwrite.

        The first layer's is a view of the caller's batch.
        """
        return x.clone() if copy or self.index == 0 else x

    def overwritable(self, x: Activation) -> list[Tensor]:
        return x.tensors

    def argument(self, x: Activation, graph: Graph) -> Any:
        return unflatten(list(map(graph.input, x.tensors, x.needs_grad)), aliases.plain(x.skeleton))

    def compute(self, x: Activation, graph: Graph, ctx: StepContext, side: dict[str, Any]) -> Activation:
        value = self.argument(x, graph)
        inputs = aliases.Inputs(x.tensors, x.skeleton)
        if self.is_last and ctx.criterion:
            result = ctx.criterion(lambda hidden: self.call(self.module, hidden, side), value)
        else:
            with row_gradients(self.has_large_table):
                result = self.call(self.module, value, side)
        return self.output_of(result, graph, inputs)

    def output_of(self, result: object, graph: Graph, inputs: aliases.Inputs) -> Activation:
        """Finish the graph with what the module has returned."""
        tensors, skeleton = flatten(result)
        if not (self.is_last or isinstance(result, Tensor)) and (foreign := tree.foreign_type(result)):
            raise ConfigError(
                f"layer {self.name} gave a {foreign.__name__}; layers may pass on tensors, numbers and "
                "strings, in tuples, lists and dicts"
            )
        skeleton = inputs.marked(self.name, () if self.is_last else tensors, skeleton)
        graph.finish(tensors)
        return Activation.detached(tensors, skeleton)

    def settings(self) -> tuple[Any, ...]:
        return *super().settings(), self.index == 0, self.is_last


@dataclass(eq=False)
class Join(Ordinary):
    """The layer after a reversible sequence. Its module gets the two streams, joined along `dim`."""

    stream: StreamFormat
    dim: int

    def writable(self, x: Activation, copy: bool) -> Activation:
        return x  # joining makes a copy

    def argument(self, x: Activation, graph: Graph) -> Any:
        assert x.working_dtype is not None
        decoded = (self.stream.decode(state, x.working_dtype) for state in x.tensors)
        return torch.cat(list(map(graph.input, decoded, x.needs_grad)), self.dim)

    def settings(self) -> tuple[Any, ...]:
        return *super().settings(), self.stream, self.dim


def _owns_its_memory(tensor: Tensor) -> bool:
    """Say whether no other tensor uses it, and it lies as a copy would, so that kernels round alike."""
    if not (is_dense(tensor) and tensor.is_contiguous()) or tensor.storage_offset():
        return False
    return _torch.is_only_user_of_memory(tensor) and tensor.untyped_storage().resizable()  # not NumPy's, say


class _Saved(Saved):
    """`blank` is the layer's input without its tensors, which are the policy's to keep."""

    _graph: Graph

    def __init__(self, layer: Ordinary, policy: Policy, blank: Activation) -> None:
        self._layer, self._policy, self._blank = layer, policy, blank

    def prefetch(self) -> None:
        self._policy.prefetch()

    def recompute(self, x: Activation, keep_graph: bool) -> Activation:
        graph, output = self._policy.restore(self._layer.writable(x, copy=False), to_the_end=True)
        if keep_graph:
            self._graph = graph
        assert output is not None
        return output

    def prepare_backward(self, streams: list[Tensor]) -> list[Tensor]:
        x = None
        if self._policy.reruns:
            x = self._blank.with_tensors(self._policy.fetch())
            # The rerun too gets a copy, if the layer before has saved the original, or anyone else holds it.
            x = self._layer.writable(x, copy=not all(map(_owns_its_memory, self._layer.overwritable(x))))
        self._graph = self._policy.restore(x, to_the_end=False)[0]
        return []

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        grads = self._graph.backward(gradient.tensors, deferred)
        return Gradient([None if grad is None else grad.contiguous() for grad in grads])
