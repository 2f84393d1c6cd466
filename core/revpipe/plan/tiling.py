"""A plan names the modules that run in tiles by their paths in the model. Each layer has its own of them.

Tiles are for all layers or none, since a choice for each layer would double the planner's strategies.
"""

from collections.abc import Sequence

from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.layers.parts import joined


def can_tile(layer: Layer) -> bool:
    """The last layer's loss may run it in chunks already, and forward's own code is never rerun."""
    return not layer.is_last and layer.runs_module


def tiled_paths(layers: Sequence[Layer]) -> tuple[str, ...]:
    return tuple(joined(layer.name, path) for layer in layers for path in layer.tiled)


def set_tiles(layers: Sequence[Layer], paths: Sequence[str]) -> None:
    """Give a model's layers a plan's tiles, in place of any earlier plan's."""
    wanted = set(paths)
    for layer in filter(can_tile, layers):
        inner = (path for path, _ in layer.module.named_modules()) if wanted else ()
        layer.tiled = tuple(path for path in inner if joined(layer.name, path) in wanted)
    if unknown := wanted - set(tiled_paths(layers)):
        raise ConfigError(f"the plan runs {min(unknown)} in tiles, but no layer has a module of that name")
