"""All that a module holds: its attributes, buffers and parameters, and what is in its lists and dicts.

A listing copies the containers and not their items, so it is cheap to take, to compare and to put back.
"""

import random
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import is_dataclass
from itertools import chain, starmap
from operator import attrgetter, call, is_, itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from revpipe import _torch

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
_DEEPEST, _MOST_ITEMS = 4, 64  # beyond these, a container is a log or somebody else's
_needs_gradient = attrgetter("requires_grad")

Place = tuple[int, Any]  # the id of a container, and a key in it


class Held(NamedTuple):
    """A tensor, and where it is."""

    container: Any
    key: Any
    tensor: Tensor
    is_buffer: bool
    in_torchs_module: bool  # in one of torch's own classes

    @property
    def place(self) -> Place:
        return id(self.container), self.key


class Contents:
    """It lists what `module` holds now, and any `others` as if a module of `package` held them."""

    def __init__(self, module: nn.Module, others: Iterable[Any] = (), package: str = "") -> None:
        self.trained: list[Held] = []
        self.untrained: list[Held] = []
        self.computed: list[Held] = []  # results of an earlier run, with their graph
        self.generators: list[Any] = []
        self.has_helpers = False  # containers or objects, which another layer may hold and write too
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._readers: list[tuple[Callable[[Any], tuple[Any, ...]], Any]] = []
        for other in others:
            self._visit(other, package, 0)
        modules = list(module.modules())
        self.modes = tuple(inner.training for inner in modules)
        for inner in modules:
            package = type(inner).__module__.partition(".")[0]
            self._add(_torch.parameters_of(inner), package, 0)
            self._add(_torch.buffers_of(inner), package, 0, buffers=True)
            self._add(vars(inner), package, 0, skipped=_TORCHS_OWN)
            if isinstance(_torch.children_of(inner), dict):
                self._add(_torch.children_of(inner), package, _DEEPEST)
        self._containers = [container for container, _ in self._copies.values()]
        self._lengths = list(map(len, self._containers))
        self._items = list(chain.from_iterable(starmap(call, self._readers)))
        self._counting = [held.tensor for held in self.trained]
        self._frozen = [held.tensor for held in self.untrained]
        self.is_stateless = not (self.untrained or self.computed or self.generators or self.has_helpers)

    def _add(
        self, container: Any, package: str, depth: int, buffers: bool = False, skipped: Collection[Any] = ()
    ) -> None:
        if id(container) in self._copies:
            return
        copy = _copied(container)
        self.has_helpers |= 0 < depth < _DEEPEST and package != "torch"
        self._copies[id(container)] = container, copy
        if not isinstance(copy, dict):
            self._readers.append((tuple, container))
        elif keys := [key for key in copy if key not in skipped]:
            self._readers.append((itemgetter(*keys, keys[0]), container))  # with two keys it gives a tuple
        if depth == _DEEPEST or isinstance(container, set) or (depth and len(copy) > _MOST_ITEMS):
            return
        for key, item in copy.items() if isinstance(copy, dict) else enumerate(copy):
            if key in skipped or item is None:
                continue
            if not isinstance(item, Tensor):
                self._visit(item, package, depth)
            elif _has_values(item) and not (item.requires_grad and item.is_inference()):
                kind = (
                    self.computed if item.grad_fn else self.trained if item.requires_grad else self.untrained
                )
                kind.append(Held(container, key, item, buffers, package == "torch"))

    def _visit(self, item: Any, package: str, depth: int) -> None:
        """Objects of other packages, such as loggers, may have threads and files. They are left alone."""
        if isinstance(item, dict | list | set | deque):
            self._add(item, package, depth + 1)
        elif isinstance(item, _GENERATORS):
            if not isinstance(item, random.SystemRandom):  # which has no state
                self.generators.append(item)
        elif isinstance(getattr(item, "__dict__", None), dict) and not isinstance(item, nn.Module):
            own = package not in ("torch", "builtins") and type(item).__module__.partition(".")[0] == package
            if own or isinstance(item, SimpleNamespace) or is_dataclass(item):
                self._add(vars(item), package, depth + 1)

    def unchanged(self) -> bool:
        """Say whether every container still holds the very same objects."""
        if list(map(len, self._containers)) != self._lengths:
            return False
        try:
            return all(map(is_, chain.from_iterable(starmap(call, self._readers)), self._items))
        except KeyError:
            return False

    def versions(self) -> list[int]:
        """Return the trained tensors' counts of writes in place, which miss those through `.data`."""
        return list(map(_torch.tracked_version, self._counting))

    def written_since(self, versions: list[int]) -> list[Held]:
        changes = zip(self.trained, versions, self.versions(), strict=True)
        return [held for held, before, now in changes if before != now]

    def refrozen(self) -> list[Tensor]:
        """Return the tensors that have since been frozen or thawed."""
        if all(map(_needs_gradient, self._counting)) and not any(map(_needs_gradient, self._frozen)):
            return []
        return [
            *(held.tensor for held in self.trained if not held.tensor.requires_grad),
            *(held.tensor for held in self.untrained if held.tensor.requires_grad and held.tensor.is_leaf),
        ]

    def forget_replaced_results(self) -> None:
        """Let go of computed tensors that a run has replaced, such as an attention map that it keeps."""
        for container, key, tensor, *_ in self.computed:
            if isinstance(container, dict) and container.get(key) is not tensor:
                self._copies[id(container)][1][key], self._items, self._lengths = None, [], []
        self.computed = []

    def present(self) -> list[tuple[Any, Any]]:
        """Return what these containers hold now, for `put_back`."""
        return [(container, _copied(container)) for container, _ in self._copies.values()]

    def put_back(self, copies: Iterable[tuple[Any, Any]] | None = None) -> None:
        for container, copy in self._copies.values() if copies is None else copies:
            now = _copied(container)
            old, new = (c.values() if isinstance(c, dict) else c for c in (copy, now))
            if len(old) == len(new) and all(map(is_, old, new)):
                continue
            if isinstance(container, dict | list | set | deque):
                container.clear()
            if isinstance(copy, dict):
                for key, item in copy.items():
                    container[key] = item
            else:
                (container.update if isinstance(container, set) else container.extend)(copy)


def _has_values(tensor: Tensor) -> bool:
    """A loss may reach the whole model, in which other ranks' tensors are absent."""
    return not (nn.parameter.is_lazy(tensor) or "_absent" in vars(tensor))


def _copied(container: Any) -> Any:
    return list(container) if isinstance(container, list | set | deque) else dict(container.items())
