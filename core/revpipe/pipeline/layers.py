"""A model as a flat list of layers, between any two of which it can be cut.

A layer is an ordinary module or one branch of a reversible block. A layer's index is the same on
every rank and for every cut, and keys its random numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn

from revpipe.errors import ConfigError
from revpipe.reversible.branch import Branch
from revpipe.reversible.kernels import fused
from revpipe.reversible.modules import ReversibleBlock, ReversibleSequence
from revpipe.reversible.side import Call, call, is_plain
from revpipe.reversible.stream import Stream


@dataclass(frozen=True)
class Layer:
    index: int
    name: str  # its path in the uncut model
    module: nn.Module
    branch: Branch | None = None
    stream: Stream | None = None  # of the streams that it works on or joins
    opens: bool = False  # the first branch of a sequence: it copies its input into both streams
    join_dim: int | None = None  # the layer after a sequence: it joins the streams first
    call: Call = call

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return self.module.named_parameters(self.name)

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.named_parameters()
        yield from self.module.named_buffers(self.name)

    def inner_sequences(self) -> list[ReversibleSequence]:
        """Those within the user's own module, which the pipeline can neither cut nor run itself."""
        return [module for module in self.module.modules() if isinstance(module, ReversibleSequence)]


def layers_of(model: nn.Module) -> list[Layer]:
    if not (isinstance(model, ReversibleSequence) or (isinstance(model, nn.Module) and is_plain(model))):
        raise ConfigError(
            "Pipeline cuts an nn.Sequential with no forward or hooks of its own, "
            f"not a {type(model).__name__}; list the model's layers in one"
        )
    layers: list[Layer] = []
    unjoined: ReversibleSequence | None = None

    def ordinary(name: str, module: nn.Module) -> None:
        nonlocal unjoined
        layer = Layer(len(layers), name, module)
        if unjoined is not None:
            stream = Stream.named(unjoined.stream, unjoined.fraction_bits)
            layer = replace(layer, stream=stream, join_dim=unjoined.dim)
        layers.append(layer)
        unjoined = None

    for name, module in _leaves(model, ""):
        if not isinstance(module, ReversibleSequence):
            ordinary(name, module)
            continue
        if not is_plain(module, ReversibleSequence) or not all(is_plain(b, ReversibleBlock) for b in module):
            raise ConfigError(
                f"Pipeline runs the branches of the sequence {name!r} itself, so it and its blocks can have "
                "no forward or hooks of their own; move them into the branches or a layer beside it"
            )
        if unjoined is not None:
            ordinary(f"(join before {name})", nn.Identity())
        stream = Stream.named(module.stream, module.fraction_bits)
        for half, branch in enumerate(module.branches(f"{name}." if name else "")):
            layers.append(Layer(len(layers), branch.name, branch.module, branch, stream, opens=half == 0))
        unjoined = module
    if unjoined is not None:
        ordinary("(final join)", nn.Identity())
    if not layers:
        raise ConfigError("the model has no layers")
    return layers


def _leaves(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if not is_plain(module):
        yield path, module
        return
    if own := [name for name, _ in module.named_parameters(path, recurse=False)]:
        raise ConfigError(f"the parameter {own[0]} belongs to no layer")
    for name, child in module._modules.items():  # named_children() would skip a module that is used twice
        if child is not None:
            yield from _leaves(child, f"{path}.{name}" if path else name)


@dataclass(frozen=True)
class Usage:
    """Where one parameter or buffer is used."""

    names: tuple[str, ...]  # the first is its name in the uncut model
    layers: tuple[int, ...]
    is_parameter: bool

    @property
    def name(self) -> str:
        return self.names[0]


def compiled(layer: Layer) -> Layer:
    """Compiles the module, and has the stream's arithmetic fused."""
    if type(layer.module).forward.__module__.startswith("torch.nn."):
        # Module.compile would leave it eager: tracing never starts in torch's own code.
        branch = layer.branch and replace(layer.branch, call=fused(call))
        layer = replace(layer, branch=branch, call=fused(call))
    else:
        layer.module.compile(dynamic=False)
    return replace(layer, stream=layer.stream and replace(layer.stream, fused=True))


def usages(layers: list[Layer]) -> list[Usage]:
    """Every parameter and buffer once, in the uncut model's order."""
    found: dict[int, tuple[list[str], dict[int, None], bool]] = {}
    for layer in layers:
        for is_parameter, named in (
            (True, layer.module.named_parameters),
            (False, layer.module.named_buffers),
        ):
            for name, tensor in named(layer.name, remove_duplicate=False):
                if nn.parameter.is_lazy(tensor):
                    raise ConfigError(f"{name} is lazy; run the model once before cutting it")
                names, users, _ = found.setdefault(id(tensor), ([], {}, is_parameter))
                names.append(name)
                users[layer.index] = None
    return [Usage(tuple(names), tuple(users), kind) for names, users, kind in found.values()]


def holder(layers: list[Layer] | dict[int, Layer], usage: Usage, index: int) -> tuple[nn.Module, str]:
    """The module and attribute under which layer `index` holds that tensor."""
    prefix = f"{layers[index].name}."
    path, _, attribute = (
        next(n for n in usage.names if n.startswith(prefix)).removeprefix(prefix).rpartition(".")
    )
    return layers[index].module.get_submodule(path), attribute
