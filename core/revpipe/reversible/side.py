"""Hands side inputs (masks, positions, context) to the modules whose `forward` names them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from revpipe.choices import suggestion
from revpipe.errors import ConfigError

Call = Callable[[nn.Module, Any, Mapping[str, Any]], Any]  # `call`, or its compiled form


def is_plain_sequential(module: nn.Module) -> bool:
    """Whether calling the children in turn is all that calling `module` does."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module).forward is nn.Sequential.forward and not hooked


def side_names(module: nn.Module) -> frozenset[str]:
    module = getattr(module, "_orig_mod", module)  # see through torch.compile
    if is_plain_sequential(module) or getattr(module, "routes_side_inputs", False):
        children = (
            c for child in module.children() for c in (child if type(child) is nn.ModuleList else [child])
        )
        return frozenset().union(*map(side_names, children))
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())[1:]
    except ValueError:  # scripted modules have no signature
        return frozenset()
    return frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))


def taken(module: nn.Module, side: Mapping[str, Any]) -> dict[str, Any]:
    """The part of `side` that `module` names."""
    return {name: side[name] for name in sorted(side_names(module) & side.keys())} if side else {}


def call(module: nn.Module, value: Any, side: Mapping[str, Any]) -> Any:
    """`module(value, **side)`, which reaches into an nn.Sequential. `side` is what the module takes."""
    if not side or not is_plain_sequential(module):
        return module(value, **side)
    for child in module:  # type: ignore[attr-defined]
        value = call(child, value, taken(child, side))
    return value


def check_named(given: Iterable[str], known: frozenset[str]) -> None:
    """A misspelt mask must not be dropped in silence."""
    for name in given:
        if name not in known:
            hint = f"; {suggestion(name, sorted(known))}" if known else ""
            raise ConfigError(f"no layer's forward names the side input {name!r}{hint}")
