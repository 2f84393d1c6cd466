"""Measuring runs the real loss, and a closure in it or in a layer may reach real tensors."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from revpipe.cutting.foreign import silent_about_stale_layers
from revpipe.fingerprints import is_dense
from revpipe.layers.audit import Audit
from revpipe.layers.contents import Contents
from revpipe.layers.graph import Graph
from revpipe.layers.habits import Habits
from revpipe.layers.layer import Layer
from revpipe.layers.state import State
from revpipe.runtime.objective import Objective


def _variables(function: Any) -> tuple[list[tuple[CellType, Any]], dict[str, Any]]:
    """Those of its closure, and the global ones that it names."""
    if not inspect.isfunction(function):
        return [], {}
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not yet assigned
            cells.append((cell, cell.cell_contents))
    return cells, {
        name: function.__globals__[name]
        for name in function.__code__.co_names
        if name in function.__globals__
    }


class Gradients(Audit):
    """Sets aside the gradient of every leaf that a run leads to, before backward can add to it."""

    def __init__(self) -> None:
        super().__init__()
        self._earlier = WeakIdKeyDictionary()  # the layers' copies must not stay alive

    def set_aside(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self._earlier:
                self._earlier[tensor], tensor.grad = tensor.grad, None

    def note(self, layer: str, graph: Graph, first_node: int) -> None:
        self.set_aside(self.leaves_of(graph, first_node))

    def escaped(self) -> None:
        """That search is for the real first step."""

    def put_back(self) -> None:
        for tensor, grad in self._earlier.items():
            tensor.grad = grad


@contextmanager
def left_as_found(layers: Sequence[Layer], objective: Objective) -> Iterator[Gradients]:
    """Puts back gradients, buffers, and the state that the loss and its weight name or hold."""
    gradients, model = Gradients(), nn.ModuleList(layer.whole() for layer in layers)
    buffers = {own: own.clone() for own in model.buffers() if is_dense(own) and not own.is_meta}
    try:
        gradients.set_aside(model.parameters())
        with (
            _state_kept(objective.loss_fn, gradients),
            _state_kept(objective.loss_weight, gradients),
            silent_about_stale_layers(),
        ):
            yield gradients
    finally:
        gradients.put_back()
        for buffer, values in buffers.items():
            if not buffer.equal(values):
                buffer.detach().copy_(values)


@contextmanager
def _state_kept(given: Any, gradients: Gradients) -> Iterator[None]:
    bound = [*given.args, *given.keywords.values()] if isinstance(given, partial) else []
    function = given.func if isinstance(given, partial) else given
    cells, names = _variables(function)
    reached = [
        getattr(function, "__self__", function),
        *bound,
        *names.values(),
        *(value for _, value in cells),
    ]
    modules = nn.ModuleList([item for item in reached if isinstance(item, nn.Module)])
    contents = Contents(modules, reached, str(getattr(function, "__module__", "")).partition(".")[0])
    gradients.set_aside(item for item in reached if isinstance(item, Tensor) and item.is_leaf)
    gradients.set_aside(modules.parameters())
    try:
        with State(contents, Habits(), examine=True).replayed():
            yield
    finally:
        for cell, value in cells:
            cell.cell_contents = value
        getattr(function, "__globals__", {}).update(names)
