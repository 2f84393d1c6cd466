"""A model as a list of layers. `sequential.py` and `own_forward/` each have a kind."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from torch import nn

from revpipe import _torch
from revpipe.cutting.stage import Stage, StageOptions
from revpipe.layers.activation import Activation
from revpipe.layers.contents import Contents
from revpipe.layers.layer import Layer
from revpipe.layers.parts import joined


class InputKinds(NamedTuple):
    """The lists have an entry for each tensor of a layer's input."""

    is_carried: list[bool]  # it goes on to later layers, so a stage holds it only once
    is_made: list[bool]  # by the layer before, so that rerunning that layer gives it again
    idle_bytes: int = (
        0  # of tensors that forward still holds and will not use, if one stage had made them all
    )
    mask_bytes: int = 0  # of the whole masks that a pass holds besides the one that the layer uses


class LayeredModel(ABC):
    """`parents` are the modules around the layers that have code of their own, outermost first."""

    needs_targets: ClassVar[bool]  # it has no way to compute a loss itself
    repeats_outputs: ClassVar[bool]  # layers that look alike make alike outputs of alike inputs

    def __init__(self, module: nn.Module, layers: list[Layer], parents: Mapping[str, nn.Module]) -> None:
        self.module, self.layers, self.parents = module, layers, parents

    @property
    @abstractmethod
    def depth(self) -> int:
        """The number of its blocks."""

    @abstractmethod
    def keywords(self, layer: Layer) -> frozenset[str]:
        """Return the names of the side inputs that the rank with that layer has to be given."""

    @abstractmethod
    def is_outside_blocks(self, layer: Layer) -> bool:
        """Say whether that layer may hold a head, which pretrained weights need not have."""

    @abstractmethod
    def stage(self, layers: Sequence[Layer], policies: Sequence[str], options: StageOptions) -> Stage: ...

    @abstractmethod
    def copies(self) -> Iterator[AbstractContextManager["Copy"]]:
        """Yield for each layer a context with a copy of it, whose runs leave the model as it is."""

    def run_with(self, layers: Iterable[Layer]) -> nn.Module:
        """Return all the modules whose code a rank with those layers runs."""
        return nn.ModuleList([*self.parents.values(), *(layer.whole() for layer in layers)])

    def containers(self) -> dict[str, nn.Module]:
        """Return the modules around the layers by path. They may have state that is no layer's."""
        return dict(
            _containers(self.module, "", {part.home for layer in self.layers for part in layer.parts})
        )

    def pop_updates(self) -> Any:
        """Return what this rank's stages have learnt in a call, for the `update` of the other stages."""
        return None

    def update(self, everyone: list[Any]) -> bool:
        """Take in what the ranks have learnt in an attempt, and say whether its stages sent enough."""
        return True

    def as_before(self) -> AbstractContextManager[Any]:
        """Return a context in which the stages do as they did before the latest `update`."""
        return nullcontext()

    def input_kinds(self, layer: Layer, x: Activation, output: Activation) -> InputKinds:
        """Tell the planner what the tensors of that layer's input are."""
        return InputKinds([False] * len(x.tensors), [layer.index > 0] * len(x.tensors))


class Copy(NamedTuple):
    """A copy of a layer, and the model that can make a stage of it."""

    model: LayeredModel
    layer: Layer


def duplicate(module: nn.Module, replaced: dict[int, Any] | None = None) -> nn.Module:
    """Return a deep copy, even if it holds computed tensors, as under `weight_norm`, a lock or a file."""
    memo: dict[int, Any] = {id(held.tensor): held.tensor.detach() for held in Contents(module).computed}
    memo |= replaced or {}
    try:
        return copy.deepcopy(module, dict(memo))
    except (TypeError, RuntimeError):
        for item in (
            item
            for inner in module.modules()
            for item in vars(inner).values()
            if item is not _torch.children_of(inner)
        ):
            try:
                copy.deepcopy(item, dict(memo))
            except (TypeError, RuntimeError):
                memo[id(item)] = item
        return copy.deepcopy(module, memo)


def _containers(module: nn.Module, path: str, layers: Collection[str]) -> Iterator[tuple[str, nn.Module]]:
    if path not in layers:
        yield path, module
        for name, child in _torch.children_of(module).items():
            if child is not None:
                yield from _containers(child, joined(path, name), layers)
