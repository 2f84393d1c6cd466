"""The model's parameters and buffers: their names, the layers that use them, and those that a rank holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer


@dataclass(frozen=True)
class Usage:
    """Where one parameter or buffer is used."""

    names: tuple[str, ...]  # the first is its name in the uncut model
    layers: tuple[int, ...]
    is_parameter: bool

    @property
    def name(self) -> str:
        return self.names[0]


def usages(layers: Sequence[Layer]) -> list[Usage]:
    """Every parameter and buffer once, in the layers' order."""
    found: dict[int, tuple[dict[str, None], dict[int, None], bool]] = {}
    for index, (path, module) in ((layer.index, part) for layer in layers for part in layer.parts):
        for is_parameter, named in ((True, module.named_parameters), (False, module.named_buffers)):
            for name, tensor in named(path, remove_duplicate=False):
                if nn.parameter.is_lazy(tensor):
                    raise ConfigError(f"{name} is lazy; run the model once before cutting it")
                names, users, _ = found.setdefault(id(tensor), ({}, {}, is_parameter))
                names[name] = users[index] = None
    # A model's own forward may use its modules in another order than it names them in.
    model = layers[0].host.model if layers[0].host else nn.Module()
    listed = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    order = {name: position for position, (name, _) in enumerate(listed)}
    return [
        Usage(tuple(sorted(names, key=lambda name: order.get(name, 0))), tuple(users), kind)
        for names, users, kind in found.values()
    ]


class Weights:
    """One rank's tensors. `layers` are its own by index, and layer i is on pipeline rank `owners[i]`."""

    def __init__(self, usages: list[Usage], layers: dict[int, Layer], owners: Sequence[int]) -> None:
        self.usages, self.owners, self._layers = usages, owners, layers
        self._holders = {
            usage.name: holder(layers[own[0]], usage)
            for usage in usages
            if (own := [index for index in usage.layers if index in layers])
        }
        self.own = [usage for usage in usages if usage.name in self._holders]
        self._tables = [
            table
            for layer in layers.values()
            for m in layer.whole().modules()
            for table in (m._parameters, m._modules)
        ]
        self._filled = self._filled_keys()

    def __getitem__(self, usage: Usage) -> Tensor:
        return getattr(*self._holders[usage.name])  # a module may replace a buffer at any time

    def named(self, parameters: bool) -> Iterator[tuple[str, Tensor]]:
        named = ((usage.name, self[usage]) for usage in self.own if usage.is_parameter == parameters)
        return ((name, tensor) for name, tensor in named if tensor is not None)

    def ranks_of(self, usage: Usage) -> list[int]:
        """The pipeline ranks that hold a copy."""
        return sorted({self.owners[index] for index in usage.layers})

    def _filled_keys(self) -> list[str]:
        return [key for table in self._tables for key, item in table.items() if item is not None]

    def refuse_additions(self) -> None:
        """A parameter that came later is in no optimizer, checkpoint or sum over ranks."""
        if self._filled_keys() == self._filled:
            return
        known = {id(tensor) for _, tensor in self.named(parameters=True)}
        for name, parameter in (pair for layer in self._layers.values() for pair in layer.named_parameters()):
            if id(parameter) not in known:
                raise ConfigError(
                    f"the parameter {name} was made after the Pipeline, so nothing would train it; "
                    "build the whole model first, and run it once if it builds itself"
                )

    def leads(self, usage: Usage) -> bool:
        """Whether this rank has the tensor's first user, and so speaks for it."""
        return usage.layers[0] in self._layers


def holder(layer: Layer, usage: Usage) -> tuple[nn.Module, str]:
    """The module and attribute under which the layer holds that tensor."""
    part, name = next(
        (part, name) for part in layer.parts for name in usage.names if f"{name}.".startswith(f"{part.home}.")
    )
    path, _, attribute = name.removeprefix(f"{part.path}." if part.path else "").rpartition(".")
    return nn.Module.get_submodule(part.module, path), attribute  # a scripted module hides the method
