"""Measuring runs the real loss, and a closure in it or in a layer may reach the real parameters."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType
from typing import Any

from torch import Tensor, nn

from revpipe.cutting.foreign import silent_about_stale_layers
from revpipe.layers.contents import Contents
from revpipe.layers.habits import Habits
from revpipe.layers.layer import Layer
from revpipe.layers.state import State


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


@contextmanager
def left_as_found(layers: Sequence[Layer], loss_fn: Any) -> Iterator[None]:
    """Puts back the gradients, and the state that the loss names or holds."""
    bound = [*loss_fn.args, *loss_fn.keywords.values()] if isinstance(loss_fn, partial) else []
    function = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
    cells, names = _variables(function)
    reached = [
        getattr(function, "__self__", function),
        *bound,
        *names.values(),
        *(value for _, value in cells),
    ]
    modules = nn.ModuleList([item for item in reached if isinstance(item, nn.Module)])
    contents = Contents(modules, reached, str(getattr(function, "__module__", "")).partition(".")[0])
    leaves = [item for item in reached if isinstance(item, Tensor) and item.is_leaf]
    parameters = [
        *leaves,
        *modules.parameters(),
        *(p for layer in layers for p in layer.whole().parameters()),
    ]
    grads = {parameter: parameter.grad for parameter in parameters}
    try:
        for parameter in grads:
            parameter.grad = None
        with State(contents, Habits(), examine=True).replayed(), silent_about_stale_layers():
            yield
    finally:
        for parameter, grad in grads.items():
            parameter.grad = grad
        for cell, value in cells:
            cell.cell_contents = value
        getattr(function, "__globals__", {}).update(names)
