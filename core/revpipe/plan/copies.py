"""Copies of layers for the planner to run, so that the model is untouched and need not fit."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from revpipe.cutting import absent
from revpipe.cutting.layers import layers_of
from revpipe.cutting.materialize import materialize
from revpipe.layers.contents import Contents
from revpipe.layers.habits import Habits
from revpipe.layers.layer import Layer


def _duplicate(module: nn.Module, replaced: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, though it may hold computed tensors, as under `weight_norm`, or a lock or a file."""
    memo: dict[int, Any] = {id(held.tensor): held.tensor.detach() for held in Contents(module).computed}
    memo |= replaced or {}
    try:
        return copy.deepcopy(module, dict(memo))
    except (TypeError, RuntimeError):
        for item in (
            item for inner in module.modules() for key, item in vars(inner).items() if key != "_modules"
        ):
            try:
                copy.deepcopy(item, dict(memo))
            except (TypeError, RuntimeError):
                memo[id(item)] = item
        return copy.deepcopy(module, memo)


def _fill(layers: list[Layer], device: torch.device) -> None:
    """Put copied layers on the device. What this rank has no values for gets some."""
    for _, tensor in (pair for layer in layers for pair in layer.named_tensors()):
        if absent.name_of(tensor):
            absent.give_memory(tensor)
    materialize(layers, device, seed=0)


@contextmanager
def _copied(layer: Layer, device: torch.device) -> Iterator[Layer]:
    layer = replace(layer, module=_duplicate(layer.module), habits=Habits())
    _fill([layer], device)
    yield layer


def _without_values(model: nn.Module, but: Collection[nn.Parameter] = ()) -> nn.Module:
    """A copy whose forward the planner may run. Its parameters take no memory, `but` for those."""
    blank = (p for p in model.parameters() if p not in but)
    return _duplicate(
        model, {id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad) for p in blank}
    )


@contextmanager
def _lent(layer: Layer, twin: Layer, device: torch.device) -> Iterator[Layer]:
    """`twin`, a layer of such a copy, with its own copy of the layer's parameters for a while."""
    modules = list(zip(layer.whole().modules(), twin.whole().modules(), strict=True))
    blank, memo = [dict(own._parameters) for _, own in modules], {}  # type: ignore[var-annotated]
    for theirs, own in modules:
        own._parameters.update(copy.deepcopy(dict(theirs._parameters), memo))
    _fill([twin], device)
    yield replace(twin)  # it remembers its tensors
    for (_, own), parameters in zip(modules, blank, strict=True):
        own._parameters.update(parameters)


def one_at_a_time(layers: Sequence[Layer], device: torch.device) -> list[AbstractContextManager[Layer]]:
    """For each layer, a context within which a copy of it is on the device."""
    if not (host := layers[0].host):
        return [_copied(layer, device) for layer in layers]
    twins = layers_of(_without_values(host.model), host.blocks)
    return [_lent(layer, twin, device) for layer, twin in zip(layers, twins, strict=True)]


def of_one_rank(layers: Sequence[Layer], own: Sequence[int], device: torch.device) -> list[Layer]:
    """Copies of all layers, of which those in `own` are on the device."""
    host = layers[0].host
    model = host.model if host else nn.ModuleList(layer.module for layer in layers)
    twin = _without_values(model, {p for index in own for p in layers[index].whole().parameters()})
    if host:
        twins = layers_of(twin, host.blocks)
    else:
        pairs = zip(layers, twin, strict=True)  # type: ignore[call-overload]
        twins = [replace(layer, module=module, habits=Habits()) for layer, module in pairs]
    _fill([twins[index] for index in own], device)
    return twins
