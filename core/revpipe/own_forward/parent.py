"""A model that is cut while its own forward still says what happens, and in which order."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, get_args

from torch import nn

from revpipe.layers.side import NUM_ITEMS, keywords_of

_caller: ContextVar[Callable[..., Any] | None] = ContextVar("caller of the model", default=None)


@contextmanager
def called_through(caller: Callable[..., Any]) -> Iterator[None]:
    """Let each stage call `caller(model, *args, **kwargs)` in place of the model. All ranks have to.

    It counts as a part of the model's forward, and so has to call the model once.
    """
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


class BlockCall(NamedTuple):
    """A block or a ReversibleSequence that forward has to call, and the layers that stand for it."""

    path: str
    module: nn.Module
    layers: range
    ends_list: bool


@dataclass(eq=False)
class ParentModel:
    model: nn.Module
    parents: dict[str, nn.Module]  # the modules around the blocks by path, outermost first
    calls: list[BlockCall]
    others: dict[nn.Module, str]  # the modules beside the blocks, with their paths
    # By the path of a module that forward calls, the attributes that those calls were seen to set.
    assigned: dict[str, set[tuple[str, str]]] = field(default_factory=dict)

    @cached_property
    def keywords(self) -> frozenset[str]:
        """The arguments that forward names. One with `**kwargs` is taken to pass them on."""
        names: set[str] = set()
        blocks = {type(call.module): call.module for call in self.calls}
        for module in (*self.parents.values(), *blocks.values()):
            if type(module).forward is nn.Module.forward:  # a list
                continue
            own, takes_more = keywords_of(module.forward, first=True)
            names |= own
            if not takes_more:
                break
            names |= _declared(module)
            if hasattr(type(module), "loss_function"):
                names.add(NUM_ITEMS)
        return frozenset(names)

    def call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        caller = _caller.get()
        return caller(self.model, *args, **kwargs) if caller else self.model(*args, **kwargs)

    def arguments(self, inputs: Any, side: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return forward's arguments. As under Hugging Face's Trainer, it keeps no keys and values."""
        defaults = {"use_cache": False} if self._caches else {}
        if isinstance(inputs, dict) and self._are_keywords(inputs):
            return (), {**defaults, **inputs, **side}
        return (inputs,), {**defaults, **side}

    def _are_keywords(self, inputs: dict[Any, Any]) -> bool:
        first = self._first
        lacking = first and first.default is first.empty and first.kind is first.POSITIONAL_OR_KEYWORD
        return first.name in inputs if first and lacking else not self.keywords.isdisjoint(inputs)

    @cached_property
    def _first(self) -> inspect.Parameter | None:
        return next(iter(inspect.signature(self.model.forward).parameters.values()), None)

    @cached_property
    def _caches(self) -> bool:
        configs = (getattr(parent, "config", None) for parent in self.parents.values())
        return "use_cache" in self.keywords and any(hasattr(config, "use_cache") for config in configs)


def _declared(module: nn.Module) -> set[str]:
    """Return the names in `**kwargs: Unpack[SomeTypedDict]`."""
    try:
        *_, last = inspect.signature(module.forward).parameters.values()
    except ValueError:
        return set()
    return {name for kind in get_args(last.annotation) for name in getattr(kind, "__annotations__", ())}
