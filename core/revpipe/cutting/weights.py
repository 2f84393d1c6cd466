"""The model's parameters and buffers: their names, the layers that use them, and those that a rank holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any

from torch import Tensor, nn

from revpipe import _torch
from revpipe.cutting.model import LayeredModel
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.layers.parts import joined

_shape_of = attrgetter("shape")


@dataclass(frozen=True)
class Usage:
    """Where one parameter or buffer is used."""

    names: tuple[str, ...]  # the first is its name in the uncut model
    layers: tuple[int, ...]
    is_parameter: bool

    @property
    def name(self) -> str:
        return self.names[0]


def usages(model: LayeredModel) -> list[Usage]:
    """Return every parameter and buffer once, in the layers' order."""
    found: dict[int, tuple[dict[str, None], dict[int, None], bool]] = {}
    for index, (path, module) in ((layer.index, part) for layer in model.layers for part in layer.parts):
        for is_parameter, named in ((True, module.named_parameters), (False, module.named_buffers)):
            for name, tensor in named(path, remove_duplicate=False):
                if nn.parameter.is_lazy(tensor):
                    raise ConfigError(f"{name} is lazy; run the model once before cutting it")
                names, users, _ = found.setdefault(id(tensor), ({}, {}, is_parameter))
                names[name] = users[index] = None
    # A model's own forward may use its modules in another order than it names them in.
    whole = model.module
    listed = (*whole.named_parameters(remove_duplicate=False), *whole.named_buffers(remove_duplicate=False))
    order = {name: position for position, (name, _) in enumerate(listed)}
    return [
        Usage(tuple(sorted(names, key=lambda name: order.get(name, 0))), tuple(users), kind)
        for names, users, kind in found.values()
    ]


class Weights:
    """One rank's tensors. `layers` are its own by index, and layer i is on pipeline rank `owners[i]`."""

    def __init__(self, model: LayeredModel, layers: dict[int, Layer], owners: Sequence[int]) -> None:
        self.usages, self.owners, self._layers = usages(model), owners, layers
        self._holders = {
            usage.name: holder(layers[own[0]], usage)
            for usage in self.usages
            if (own := [index for index in usage.layers if index in layers])
        }
        self.own = [usage for usage in self.usages if usage.name in self._holders]
        modules = [module for layer in layers.values() for module in layer.whole().modules()]
        self._tables = [read(own) for own in modules for read in (_torch.parameters_of, _torch.children_of)]
        self._children = [
            (path, _torch.children_of(own), dict(_torch.children_of(own)))
            for path, own in model.containers().items()
        ]
        self._names = {name: usage for usage in self.own for name in usage.names}
        self._shapes = {name: parameter.shape for name, parameter in self.named(parameters=True)}
        self._note_contents()

    def __getitem__(self, usage: Usage) -> Tensor:
        return getattr(*self._holders[usage.name])  # a module may replace a buffer at any time

    def module_of(self, usage: Usage) -> nn.Module:
        return self._holders[usage.name][0]

    def named(self, parameters: bool) -> Iterator[tuple[str, Tensor]]:
        named = ((usage.name, self[usage]) for usage in self.own if usage.is_parameter == parameters)
        return ((name, tensor) for name, tensor in named if tensor is not None)

    def ranks_of(self, usage: Usage) -> list[int]:
        """Return the pipeline ranks that hold a copy."""
        return sorted({self.owners[index] for index in usage.layers})

    def _listed(self) -> list[Any]:
        return list(chain.from_iterable(map(call, self._readers)))

    def _note_contents(self) -> None:
        self._empty = [table for table in self._tables if not table]
        self._readers = [table.values for table in self._tables if table]
        self._contents = self._listed()
        named = dict(self.named(parameters=True))
        self.names, self.parameters = list(named), list(named.values())  # as of `change`

    def change(self) -> str | None:
        """Say what has been done to the model that the Pipeline cannot follow, if anything."""
        for path, children, before in self._children:
            if children != before:
                name = next(
                    name for name in {**before, **children} if children.get(name) is not before.get(name)
                )
                return _too_late(f"the module {joined(path, name)} was added or replaced")
        listed = self._listed()
        is_same = len(listed) == len(self._contents) and all(map(is_, listed, self._contents))
        if not is_same or any(self._empty):
            if unknown := self._unknown_parameter():
                return _too_late(f"the parameter {unknown} was made")
            self._note_contents()
        if list(map(_shape_of, self.parameters)) == list(self._shapes.values()):
            return None
        for (name, shape), parameter in zip(self._shapes.items(), self.parameters, strict=False):
            if parameter.shape != shape:
                return _too_late(f"the parameter {name} was resized")
        return None

    def _unknown_parameter(self) -> str | None:
        """Return one that no sum over ranks, checkpoint or `pipe.parameters()` would have."""
        for path, module in (part for layer in self._layers.values() for part in layer.parts):
            for name, parameter in module.named_parameters(path, remove_duplicate=False):
                if name not in self._names or self[self._names[name]] is not parameter:
                    return name
        return None

    def leads(self, usage: Usage) -> bool:
        """Say whether this rank has the tensor's first user, and so speaks for it."""
        return usage.layers[0] in self._layers


def _too_late(what: str) -> str:
    return (
        f"{what} after the Pipeline, which would not train it rightly; build the whole model first, with any "
        "resize_token_embeddings, and run it once if it builds itself"
    )


def holder(layer: Layer, usage: Usage) -> tuple[nn.Module, str]:
    """Return the module and attribute under which the layer holds that tensor."""
    part, name = next(
        (part, name) for part in layer.parts for name in usage.names if f"{name}.".startswith(f"{part.home}.")
    )
    path, _, attribute = name.removeprefix(f"{part.path}." if part.path else "").rpartition(".")
    return nn.Module.get_submodule(part.module, path), attribute  # a scripted module hides the method
