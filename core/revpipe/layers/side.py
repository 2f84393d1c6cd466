"""Hands side inputs (masks, positions, context) to the modules whose `forward` names them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import MethodType
from typing import Any

from torch import Tensor, nn

from revpipe import _torch
from revpipe._torch import version
from revpipe.choices import suggestion
from revpipe.errors import ConfigError

Caller = Callable[[nn.Module, Any, Mapping[str, Any]], Any]  # `call`, or its compiled form
NUM_ITEMS = "num_items_in_batch"  # the side input by which a model's own loss divides, if it takes that


def is_plain(module: nn.Module, kind: type[nn.Module] = nn.Sequential) -> bool:
    """Say whether `kind`'s own forward is all that calling `module` does."""
    return _has_forward_of(module, kind) and not _torch.has_call_hooks(module)


def _is_sequential(module: nn.Module) -> bool:
    return _has_forward_of(module, nn.Sequential)


def _has_forward_of(module: nn.Module, kind: type[nn.Module]) -> bool:
    return getattr(type(module), "forward", None) is kind.forward  # a scripted module's class has none


def _childrens_names(module: nn.Module) -> frozenset[str]:
    children = (
        c for child in module.children() for c in (child if type(child) is nn.ModuleList else [child])
    )
    return frozenset().union(*map(side_names, children))


def keywords_of(forward: Callable[..., Any], first: bool = False) -> tuple[frozenset[str], bool]:
    """Return the names of its arguments, the `first` only if asked for, and whether it takes `**kwargs`."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())[0 if first else 1 :]
    except ValueError:  # scripted modules have no signature
        return frozenset(), False
    named = frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


@lru_cache  # reading a signature costs more than a small module's forward
def _method_keywords(method: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    return keywords_of(MethodType(method, object))


def side_names(module: nn.Module) -> frozenset[str]:
    """A forward with `**kwargs` is taken to pass them on, so it also gets what its children name."""
    module = _torch.uncompiled(module)
    if _is_sequential(module):
        return _childrens_names(module)
    method = getattr(module.forward, "__func__", None)
    own, takes_more = _method_keywords(method) if method else keywords_of(module.forward)
    if not takes_more:
        return own
    return _childrens_names(module) | (own - getattr(module, "stream_arguments", frozenset()))


def taken(module: nn.Module, side: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of `side` that `module` names."""
    return {name: side[name] for name in sorted(side_names(module) & side.keys())} if side else {}


def call(module: nn.Module, value: Any, side: Mapping[str, Any]) -> Any:
    """Call `module(value, **side)`, reaching into an nn.Sequential. `side` is what the module takes."""
    if not side or not _is_sequential(module):
        return module(value, **side)

    def in_turn(value: Any) -> Any:
        for child in module:  # type: ignore[attr-defined]
            value = call(child, value, taken(child, side))
        return value

    if is_plain(module):
        return in_turn(value)
    module.forward = in_turn  # for this call only, so that its hooks run
    try:
        return module(value)
    finally:
        del module.forward


class Unchanged:
    """Side inputs as a layer is given them."""

    def __init__(self, side: Mapping[str, Any]) -> None:
        self._side = side
        self._before = {name: self._look(value) for name, value in side.items()}

    @staticmethod
    def _look(value: Any) -> tuple[list[int], list[int]]:
        """Return the ids of all that it holds, and its tensors' versions."""
        ids, versions, stack = [], [], [value]
        while stack:
            ids.append(id(item := stack.pop()))
            if isinstance(item, Tensor):
                versions.append(version(item))
            elif isinstance(item, dict | list | tuple):
                stack += item.values() if isinstance(item, dict) else item
        return ids, versions

    def check(self, layer: str, writable: Callable[[str], bool]) -> None:
        """The tensors of a `writable` side input may be changed in place."""
        for name, (ids, versions) in self._before.items():
            now = self._look(self._side[name])
            if now != (ids, versions) and not (now[0] == ids and writable(name)):
                raise ConfigError(
                    f"layer {layer} changes the side input {name!r} in place, which a rerun or another rank "
                    "would not see as it does; let it change a clone"
                )


def check_named(given: Iterable[str], known: frozenset[str]) -> None:
    """A misspelt mask must not be dropped in silence."""
    for name in given:
        if name not in known:
            hint = f"; {suggestion(name, sorted(known))}" if known else ""
            raise ConfigError(f"no layer's forward names the side input {name!r}{hint}")
