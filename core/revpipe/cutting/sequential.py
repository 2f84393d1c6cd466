"""Lists the layers of an `nn.Sequential`: its ordinary modules, and each branch of its reversible blocks."""

from collections.abc import Iterator

from torch import nn

from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.layers.modules import ReversibleBlock, ReversibleSequence
from revpipe.layers.ordinary import Join, Ordinary
from revpipe.layers.side import is_plain
from revpipe.streams.formats import Stream


def sequential_layers(model: nn.Module) -> list[Layer]:
    layers: list[Layer] = []
    unjoined: ReversibleSequence | None = None

    def ordinary(name: str, module: nn.Module) -> Ordinary:
        if unjoined is None:
            return Ordinary(len(layers), name, module)
        stream = Stream.named(unjoined.stream, unjoined.fraction_bits)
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
    assert isinstance(layers[-1], Ordinary)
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
    for name, child in module._modules.items():  # named_children() would skip a module that is used twice
        if child is not None:
            yield from _leaves(child, f"{path}.{name}" if path else name)
