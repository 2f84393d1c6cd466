"""Takes the tensors out of a value, and puts them back into the *skeleton* that is left.

A nest keeps track of what appears twice, looks into objects such as dataclasses, and notices what a callee
puts into a list, dict or object that it was given. A skeleton is made of plain tuples, so it is quick to
pickle, and its `repr` is the same in every process.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from operator import is_
from types import EllipsisType, NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_ATOMS = frozenset({NoneType, EllipsisType, bool, int, float, complex, str, bytes, torch.dtype, torch.Size})
# A skeleton is an atom, an _Opaque, or a tuple that begins with one of these.
_TENSOR, _SEEN, _TUPLE, _SLICE, _MUTABLE = range(5)
ONE_TENSOR = (_TENSOR, 0)  # the skeleton of a tensor on its own
_EMPTY = (), ()  # the contents of a container without keys, attributes or items

ContextValues = Mapping[ContextVar[Any], Any]  # Hugging Face models collect their blocks' outputs in one
Changes = tuple[tuple[int, Any], ...]  # containers by their number, each with its new contents
Outcome = tuple[Any, Changes]  # the skeleton of a call's result, and what it did to its arguments


class _Opaque:
    """An object that is passed on as it is."""

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item

    def __repr__(self) -> str:
        return type(self.item).__name__

    def __hash__(self) -> int:
        return hash(type(self.item))


class Unopened:
    """An object of this class is passed on as it is, whatever it holds."""


@cache
def _is_mutable(kind: type) -> bool:
    """Say whether its contents are looked into.

    Objects of Python's or torch's own may hold files and threads.
    """
    if issubclass(kind, nn.Module | Enum | type | Unopened):
        return False
    if issubclass(kind, dict | list | SimpleNamespace) or is_dataclass(kind):
        return True
    package = kind.__module__.partition(".")[0]
    return bool(kind.__dictoffset__) and package not in (*sys.stdlib_module_names, "torch", "numpy")


def _contents(container: Any) -> tuple[tuple[Any, ...], tuple[str, ...], list[Any]]:
    """Return its keys, the names of its attributes, and its items followed by those attributes."""
    kind = type(container)
    if kind is dict:
        return tuple(container), (), list(container.values())
    if kind is list:
        return (), (), container[:]
    if hasattr(container, "__dict__") or not is_dataclass(kind):
        attributes = dict(getattr(container, "__dict__", {}))
    else:
        attributes = {field.name: getattr(container, field.name) for field in fields(kind)}
    if isinstance(container, defaultdict):
        attributes["default_factory"] = container.default_factory
    keys = tuple(container) if isinstance(container, dict) else ()
    items = [container[key] for key in keys] if keys or not isinstance(container, list) else container
    return keys, tuple(attributes), [*items, *attributes.values()]


class Nest:
    """It numbers the tensors and the mutable containers of one call, in the order in which it meets them.

    The caller and the callee each have one. What one flattens the other builds, so their numbers agree.
    """

    __slots__ = ("_built", "_numbers", "_opens_objects", "containers", "tensors")

    def __init__(self, tensors: Iterable[Tensor] = (), opens_objects: bool = True) -> None:
        self.tensors = list(tensors)
        self._opens_objects = opens_objects
        self.containers: list[Any] = []
        self._numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)} if tensors else {}
        self._built: list[tuple[int, Any]] = []

    def flatten(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in _ATOMS:
            return value
        if kind is Tensor or isinstance(value, Tensor):
            if (number := self._numbers.setdefault(id(value), len(self.tensors))) == len(self.tensors):
                self.tensors.append(value)
            return _TENSOR, number
        if isinstance(value, tuple):
            return _TUPLE, None if kind is tuple else kind, *map(self.flatten, value)
        if kind is slice:
            return _SLICE, self.flatten(value.start), self.flatten(value.stop), self.flatten(value.step)
        if not (_is_mutable(kind) if self._opens_objects else isinstance(value, dict | list)):
            return _Opaque(value)
        if id(value) in self._numbers:
            return _SEEN, self._numbers[id(value)]
        self._add(value)
        return _MUTABLE, kind, self._flattened_contents(value)

    def _build_each(self, skeletons: Iterable[Any]) -> list[Any]:
        return [skeleton if type(skeleton) in _ATOMS else self.build(skeleton) for skeleton in skeletons]

    def flatten_call(self, args: Any, kwargs: Mapping[str, Any], variables: ContextValues) -> Any:
        """Return the skeleton of a call's arguments, and of the context variables that it runs under."""
        skeletons = map(self.flatten, (*args, *kwargs.values(), *variables.values()))
        return len(args), tuple(kwargs), _Opaque(tuple(variables)) if variables else None, *skeletons

    def build_call(self, skeleton: Any) -> tuple[list[Any], dict[str, Any], ContextValues]:
        positional, names, variables, *skeletons = skeleton
        values = self._build_each(skeletons)
        kwargs = dict(zip(names, values[positional:], strict=False))
        theirs = (
            dict(zip(variables.item, values[positional + len(names) :], strict=True)) if variables else {}
        )
        return values[:positional], kwargs, theirs

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """If these are met again, they count as new."""
        for tensor in tensors:
            del self._numbers[id(tensor)]

    def _add(self, container: Any) -> int:
        number = self._numbers[id(container)] = len(self.containers)
        self.containers.append(container)
        return number

    def _flattened_contents(self, container: Any) -> tuple[Any, ...]:
        if type(container) is dict and not container:
            return _EMPTY
        keys, names, values = _contents(container)
        plain = all(type(key) is str for key in keys)  # others may be ids, which differ between processes
        return keys if plain else _Opaque(keys), names, *map(self.flatten, values)

    def build(self, skeleton: Any) -> Any:
        if type(skeleton) is not tuple:
            return skeleton.item if type(skeleton) is _Opaque else skeleton
        tag, kind = skeleton[0], skeleton[1]
        if tag == _TENSOR:
            return self.tensors[kind]
        if tag == _SEEN:
            return self.containers[kind]
        if tag == _SLICE:
            return slice(*self._build_each(skeleton[1:]))
        if tag == _TUPLE:
            items = tuple(self._build_each(skeleton[2:]))
            return items if kind is None else kind(*items) if hasattr(kind, "_make") else kind(items)
        container = kind.__new__(kind)
        number = self._add(container)
        if skeleton[2] != _EMPTY:
            self._fill(container, skeleton[2])
        self._built.append((number, _contents(container)))
        return container

    def _fill(self, container: Any, contents: tuple[Any, ...]) -> None:
        keys, names, *skeletons = contents
        values = self._build_each(skeletons)
        items = values[: len(values) - len(names)]
        for name, value in zip(names, values[len(items) :], strict=True):
            object.__setattr__(container, name, value)
        if isinstance(container, dict):
            container.clear()
            for key, item in zip(keys if type(keys) is tuple else keys.item, items, strict=True):
                container[key] = item
        elif isinstance(container, list):
            container[:] = items

    def changes(self) -> Changes:
        """Return what has been done to the containers that this nest built."""
        changed = []
        for number, (keys, names, values) in self._built:
            now = _contents(self.containers[number])
            if now[:2] != (keys, names) or len(now[2]) != len(values) or not all(map(is_, now[2], values)):
                changed.append((number, self._flattened_contents(self.containers[number])))
        return tuple(changed)

    def receive(self, outcome: Outcome) -> Any:
        """Return the callee's result. Its changes are made to the containers that this nest flattened."""
        result = self.build(outcome[0])
        for number, contents in outcome[1]:
            self._fill(self.containers[number], contents)
        return result


def flatten(value: Any) -> tuple[list[Tensor], Any]:
    """Return the tensors in its tuples, lists and dicts, and the skeleton. Other objects stay as they are."""
    if isinstance(value, Tensor):
        return [value], ONE_TENSOR
    nest = Nest(opens_objects=False)
    return nest.tensors, nest.flatten(value)


def unflatten(tensors: Sequence[Tensor], skeleton: Any) -> Any:
    return tensors[0] if skeleton == ONE_TENSOR else Nest(tensors).build(skeleton)


def invoke(function: Callable[..., Any], skeleton: Any, nest: Nest) -> Outcome:
    """Call it on copies of the caller's containers. The nest's tensors then include those that it made."""
    args, kwargs, variables = nest.build_call(skeleton)
    tokens = [variable.set(value) for variable, value in variables.items()]
    try:
        result = function(*args, **kwargs)
    finally:
        for token in tokens:
            token.var.reset(token)
    return nest.flatten(result), nest.changes()
