"""Lists the layers of a model with a forward of its own: its blocks, and what it does around them."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from math import prod

import torch
from torch import nn

from revpipe import _torch
from revpipe.cutting.model import Copy, InputKinds, LayeredModel, duplicate
from revpipe.cutting.sequential import SequentialModel, refuse_own_code
from revpipe.cutting.stage import Stage, StageOptions
from revpipe.errors import ConfigError
from revpipe.layers.activation import Activation
from revpipe.layers.coupling import Coupling
from revpipe.layers.layer import Layer
from revpipe.layers.ordinary import Join
from revpipe.layers.parts import OneTensor, Part, joined
from revpipe.layers.side import is_plain
from revpipe.own_forward.blocks import Block, Mean, Outer
from revpipe.own_forward.lists import block_lists, blocks_in, is_callable
from revpipe.own_forward.parent import BlockCall, ParentModel
from revpipe.own_forward.reading import places
from revpipe.own_forward.reversed_list import ReversedList, is_made_reversible
from revpipe.own_forward.stage import OwnForwardStage
from revpipe.own_forward.unused import UnusedTensors, Updates
from revpipe.reversible.modules import ReversibleSequence


def layered(module: nn.Module, blocks: str | Sequence[str] | None = None) -> LayeredModel:
    """List the layers of any model. `blocks` are the paths of its lists of blocks, if the user gave them."""
    if not isinstance(module, nn.Module):
        raise ConfigError(f"the model must be an nn.Module, not a {type(module).__name__}")
    is_a_list = is_plain(module) and not is_made_reversible(module) and blocks is None
    if is_a_list or isinstance(module, ReversibleSequence):
        return SequentialModel(module)
    return OwnForwardModel(module, block_lists(module, blocks))


class OwnForwardModel(LayeredModel):
    """`lists` are the paths of its lists of blocks."""

    needs_targets = False
    repeats_outputs = False  # an output logs how far forward has come

    def __init__(self, module: nn.Module, lists: list[str], unused: UnusedTensors | None = None) -> None:
        self._lists, self._unused = lists, unused or UnusedTensors()
        self._parent, layers = _layers(module, lists)
        super().__init__(module, layers, self._parent.parents)

    @property
    def depth(self) -> int:
        return len(self._parent.calls)

    def keywords(self, layer: Layer) -> frozenset[str]:
        """Forward begins in the first layer, and hands its arguments on from there."""
        return frozenset() if layer.index else self._parent.keywords

    def is_outside_blocks(self, layer: Layer) -> bool:
        return isinstance(layer, Outer)

    def stage(self, layers: Sequence[Layer], policies: Sequence[str], options: StageOptions) -> Stage:
        return OwnForwardStage(layers, policies, options, self._parent, self._unused)

    def copies(self) -> Iterator[AbstractContextManager[Copy]]:
        """They are the layers of one copy of the whole model, whose parameters take no memory."""
        blanks = {
            id(parameter): nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            for parameter in self.module.parameters()
        }
        twin = OwnForwardModel(duplicate(self.module, blanks), self._lists, self._unused)
        return map(twin._with_values, self.layers)

    @contextmanager
    def _with_values(self, original: Layer) -> Iterator[Copy]:
        """Give one of this copy's layers copies of the original's parameters, for a while."""
        layer = self.layers[original.index]
        tables = [_torch.parameters_of(module) for module in layer.whole().modules()]
        blanks = list(map(dict, tables))
        values = copy.deepcopy([dict(_torch.parameters_of(module)) for module in original.whole().modules()])
        for table, own in zip(tables, values, strict=True):
            table.update(own)
        del values, own
        yield Copy(self, replace(layer, tiled=original.tiled))  # a layer remembers its tensors
        for table, own in zip(tables, blanks, strict=True):
            table.update(own)

    def pop_updates(self) -> Updates:
        return self._unused.pop_updates()

    def update(self, everyone: list[Updates]) -> bool:
        return self._unused.update(everyone)

    def as_before(self) -> AbstractContextManager[None]:
        return self._unused.as_before()

    def input_kinds(self, layer: Layer, x: Activation, output: Activation) -> InputKinds:
        if not layer.index:
            return super().input_kinds(layer, x, output)
        numbers = [*[None] * (len(x.tensors) - len(x.skeleton.sent)), *x.skeleton.sent]  # streams come first
        later = [] if layer.is_last else output.skeleton.sent
        log = x.skeleton
        idle = sum(prod(shape) * dtype.itemsize for shape, dtype, *_ in log.left.values())
        masks = sorted(prod(form.shape) * form.dtype.itemsize for form in log.forms.values())
        return InputKinds(
            [n in later for n in numbers],
            [n in log.of_block and n not in log.forms for n in numbers],
            idle,
            sum(masks[:-1]),
        )


def _layers(model: nn.Module, lists: list[str]) -> tuple[ParentModel, list[Layer]]:
    entries = [blocks_in(path, model.get_submodule(path)) for path in lists]
    called = {module: path for listed in entries for path, module in listed}
    parents: dict[str, nn.Module] = {}
    pieces = list(_parts(model, "", called, parents))
    parts = [part for part in pieces if part.module not in called]
    where = places(parents, lists, [part.home for part in parts])
    parent = ParentModel(model, parents, [], {})
    for part in parts:
        parent.others |= {module: path for path, module in _callable(*part) if module not in parent.others}

    layers: list[Layer] = []

    def used_at(place: int) -> tuple[Part, ...]:
        return tuple(part for part in parts if place in where[part.home])

    def add_outer(name: str, place: int) -> None:
        own = used_at(place)
        module, is_last = nn.ModuleList([part.module for part in own]), place == 2 * len(lists)
        layers.append(Outer(len(layers), name, module, attached=own, is_last=is_last))

    for number, (path, listed) in enumerate(zip(lists, entries, strict=True)):
        add_outer(f"(before {path or 'the blocks'})", 2 * number)
        for index, own in enumerate(_layers_of_calls(path, listed, len(layers))):
            span = range(own[0].index, own[-1].index + 1)
            parent.calls.append(BlockCall(*listed[index], span, ends_list=index == len(listed) - 1))
            for layer in own:
                again = (
                    piece for piece in pieces if piece.module is layer.module and piece.path != layer.name
                )
                layer.attached = *used_at(2 * number + 1), *again
                if isinstance(layer, Coupling):
                    layer.takes_planned_chunks = False
            layers += own
    add_outer(f"(after {lists[-1] or 'the blocks'})", 2 * len(lists))
    return parent, layers


def _parts(
    module: nn.Module, path: str, called: dict[nn.Module, str], parents: dict[str, nn.Module]
) -> Iterator[Part]:
    """Yield the model in pieces, some of which are blocks. The modules around those go into `parents`."""
    if module in called or called.keys().isdisjoint(module.modules()):
        yield Part(path, module)
        return
    parents[path] = module
    for key, tensor in (*_torch.parameters_of(module).items(), *_torch.buffers_of(module).items()):
        if tensor is not None:
            yield Part(path, OneTensor(module, key))
    for name, child in _torch.children_of(module).items():
        if child is not None:
            yield from _parts(child, joined(path, name), called, parents)


def _callable(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if is_callable(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _callable(joined(path, name), child)


def _layers_of_calls(path: str, listed: list[tuple[str, nn.Module]], index: int) -> Iterator[Sequence[Layer]]:
    """Yield for each entry of a list the layers that stand for its call. The first is to have `index`."""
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
