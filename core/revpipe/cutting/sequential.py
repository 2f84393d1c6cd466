"""Lists the layers of an `nn.Sequential`: its ordinary modules, and each branch of its reversible blocks."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from torch import nn

from revpipe import _torch
from revpipe.cutting.model import Copy, LayeredModel, duplicate
from revpipe.cutting.stage import Stage, StageOptions
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.layers.observations import Observations
from revpipe.layers.ordinary import Join, Ordinary
from revpipe.layers.side import is_plain
from revpipe.reversible.modules import ReversibleBlock, ReversibleSequence
from revpipe.streams.formats import StreamFormat


class SequentialModel(LayeredModel):
    needs_targets = repeats_outputs = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, _layers(module), {})

    @property
    def depth(self) -> int:
        """The most modules with weights that one of its Sequentials has of one class."""
        lists = [module for module in self.module.modules() if isinstance(module, nn.Sequential)]
        kinds = [[type(item) for item in own if list(item.parameters())] for own in lists]
        return max((own.count(kind) for own in kinds for kind in set(own)), default=1)

    def keywords(self, layer: Layer) -> frozenset[str]:
        return layer.side_names

    def is_outside_blocks(self, layer: Layer) -> bool:
        return layer.is_last

    def stage(self, layers: Sequence[Layer], policies: Sequence[str], options: StageOptions) -> Stage:
        return Stage(layers, policies, options)

    def copies(self) -> Iterator[AbstractContextManager[Copy]]:
        return map(self._copied, self.layers)

    @contextmanager
    def _copied(self, layer: Layer) -> Iterator[Copy]:
        yield Copy(self, replace(layer, module=duplicate(layer.module), observations=Observations()))


def _layers(model: nn.Module) -> list[Layer]:
    layers: list[Layer] = []
    unjoined: ReversibleSequence | None = None

    def ordinary(name: str, module: nn.Module) -> Ordinary:
        if unjoined is None:
            return Ordinary(len(layers), name, module)
        stream = StreamFormat.named(unjoined.stream, unjoined.fraction_bits)
        return Join(len(layers), name, module, stream, unjoined.dim)

    for name, module in _leaves(model, ""):
        if not isinstance(module, ReversibleSequence):
            layers.append(ordinary(name, module))
            unjoined = None
            continue
        refuse_own_code(name, module)
        if unjoined is not None:
            layers.append(ordinary(f"(join before {name})", nn.Identity()))
        layers += module.couplings(f"{name}." if name else "", len(layers))
        unjoined = module
    if unjoined is not None:
        layers.append(ordinary("(final join)", nn.Identity()))
    if not layers:
        raise ConfigError("the model has no layers")
    layers[-1].is_last = True
    return layers


def refuse_own_code(name: str, sequence: ReversibleSequence) -> None:
    if not is_plain(sequence, ReversibleSequence) or not all(is_plain(b, ReversibleBlock) for b in sequence):
        raise ConfigError(
            f"Pipeline runs the branches of the sequence {name!r} itself, so it and its blocks can have "
            "no forward or hooks of their own; move them into the branches or a layer beside it"
        )


def _leaves(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if not is_plain(module):
        yield path, module
        return
    if own := [name for name, _ in module.named_parameters(path, recurse=False)]:
        raise ConfigError(f"the parameter {own[0]} belongs to no layer")
    for name, child in _torch.children_of(module).items():  # `named_children` skips one that is used twice
        if child is not None:
            yield from _leaves(child, f"{path}.{name}" if path else name)
