"""Lists the layers of a model with a forward of its own: its blocks, and what it does around them."""

from collections.abc import Iterator, Sequence

from torch import nn

from revpipe.cutting.lists import block_lists, blocks_in, is_callable
from revpipe.cutting.reading import places
from revpipe.cutting.sequential import refuse_own_code
from revpipe.errors import ConfigError
from revpipe.layers.blocks import Block, Mean, Outer
from revpipe.layers.host import Call, Host
from revpipe.layers.layer import Layer
from revpipe.layers.modules import ReversibleSequence
from revpipe.layers.ordinary import Join
from revpipe.layers.parts import OneTensor, Part, joined
from revpipe.layers.reversed_list import ReversedList


def hosted_layers(model: nn.Module, blocks: str | Sequence[str] | None) -> list[Layer]:
    lists = block_lists(model, blocks)
    entries = [blocks_in(path, model.get_submodule(path)) for path in lists]
    called = {module: path for listed in entries for path, module in listed}
    parents: dict[str, nn.Module] = {}
    pieces = list(_parts(model, "", called, parents))
    parts = [part for part in pieces if part.module not in called]
    where = places(parents, lists, [part.home for part in parts])
    host = Host(model, lists, parents, [], {})
    for part in parts:
        host.others |= {module: path for path, module in _callable(*part) if module not in host.others}

    layers: list[Layer] = []

    def used_at(place: int) -> tuple[Part, ...]:
        return tuple(part for part in parts if place in where[part.home])

    def add_outer(name: str, place: int) -> None:
        own = used_at(place)
        module, is_last = nn.ModuleList([part.module for part in own]), place == 2 * len(lists)
        layers.append(Outer(len(layers), name, module, host=host, others=own, is_last=is_last))

    for number, (path, listed) in enumerate(zip(lists, entries, strict=True)):
        add_outer(f"(before {path or 'the blocks'})", 2 * number)
        for index, own in enumerate(_layers_of_calls(path, listed, len(layers))):
            span = range(own[0].index, own[-1].index + 1)
            host.calls.append(Call(*listed[index], span, ends_list=index == len(listed) - 1))
            for layer in own:
                layer.host, layer.others = host, used_at(2 * number + 1)
                layer.others += tuple(p for p in pieces if p.module is layer.module and p.path != layer.name)
            layers += own
    add_outer(f"(after {lists[-1] or 'the blocks'})", 2 * len(lists))
    return layers


def _parts(
    module: nn.Module, path: str, called: dict[nn.Module, str], parents: dict[str, nn.Module]
) -> Iterator[Part]:
    """The model in pieces, of which the blocks are some. The modules around those go into `parents`."""
    if module in called or called.keys().isdisjoint(module.modules()):
        yield Part(path, module)
        return
    parents[path] = module
    for key, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            yield Part(path, OneTensor(module, key))
    for name, child in module._modules.items():
        if child is not None:
            yield from _parts(child, joined(path, name), called, parents)


def _callable(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if is_callable(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _callable(joined(path, name), child)


def _layers_of_calls(path: str, listed: list[tuple[str, nn.Module]], index: int) -> Iterator[Sequence[Layer]]:
    """For each entry of a list, the layers that stand for its call. The first is to have `index`."""
    if reversible := ReversedList.of(listed[0][1]):
        if [block for _, block in reversible.blocks] != [block for _, block in listed]:
            raise ConfigError(f"the list {path!r} has changed since make_reversible; call that last")
        *most, last = reversible.layers([name for name, _ in listed], index)
        yield from ([layer] for layer in most)
        yield [last, Join(last.index + 1, f"(join after {path})", Mean(), reversible.stream, -1)]
        return
    for name, module in listed:
        own: list[Layer] = [Block(index, name, module)]
        if isinstance(module, ReversibleSequence):
            refuse_own_code(name, module)
            branches = module.couplings(f"{name}.", index)
            join = Join(
                index + len(branches), f"(join after {name})", nn.Identity(), branches[0].stream, module.dim
            )
            own = [*branches, join]
        yield own
        index += len(own)
