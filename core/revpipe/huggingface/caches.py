"""transformers' cache of keys and values, of which each rank holds the layers that its own blocks fill.

A model's forward also asks the cache for lengths, to make its masks, and every stage runs that code. So a
rank has a *hollow* copy of every other layer: the same object, with its tensors on the meta device.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partialmethod
from typing import Any

import torch
from transformers import DynamicCache

from revpipe.errors import ConfigError
from revpipe.layers.activation import Spec, spec_of
from revpipe.nests import Nest, Unopened
from revpipe.own_forward.intercept import is_within_call

Described = tuple[Any, Spec]  # a layer's skeleton, and its tensors' shapes and types
# What `generate` may do to a cache between two calls of the model.
_EDITS = (
    "reorder_cache",
    "crop",
    "batch_repeat_interleave",
    "batch_select_indices",
    "activate_past_recording",
)
_in_use: ContextVar["StageCache"] = ContextVar("this rank's cache")


def _described(layer: Any) -> Described:
    nest = Nest()
    return nest.flatten(layer), spec_of(nest.tensors)


def _hollow(described: Described) -> Any:
    skeleton, spec = described
    return Nest(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in spec).build(skeleton)


def _this_ranks() -> "StageCache":
    return _in_use.get()


class _Watched(list[Any]):
    """It tells `note` the number of each layer that is picked."""

    note: Callable[[int], None]

    def __getitem__(self, index: Any) -> Any:
        picked = range(len(self))[index]
        for number in picked if isinstance(picked, range) else [picked]:
            self.note(number)
        return super().__getitem__(index)


class StageCache(DynamicCache, Unopened):
    """Where it is sent to another rank, that rank's own arrives."""

    def __init__(self, config: Any) -> None:
        self._config, self._edits = config, list[Any]()
        self.clear()

    def clear(self) -> None:
        self._own, self._foreign = set[int](), set[int]()
        self._before: list[Any] | None = None  # within a pass, the layers as it found them
        self._has_begun = False  # the running stage has called a module with this cache
        DynamicCache.__init__(self, config=self._config)

    @property
    def layers(self) -> list[Any]:
        """A stage first replays what forward did before its blocks, and has to get the same answers."""
        if self._before is None:
            return self._layers
        self._has_begun = self._has_begun or is_within_call()
        return self._layers if self._has_begun else self._before

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self._layers = _Watched(layers)
        self._layers.note = self._note_use

    def _note_use(self, number: int) -> None:
        if self._before is not None:
            self._own.add(number)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return _this_ranks, ()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def _edit(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        getattr(DynamicCache, name)(self, *args, **kwargs)
        on_host = [value.cpu() if isinstance(value, torch.Tensor) else value for value in args]
        self._edits.append((name, on_host, kwargs))

    def pop_edits(self) -> list[Any]:
        edits, self._edits = self._edits, []
        return edits

    def begin_pass(self, edits: Sequence[Any]) -> None:
        for name, args, kwargs in edits:
            getattr(DynamicCache, name)(self, *args, **kwargs)
        self._before = [
            layer if number in self._foreign else _hollow(_described(layer))
            for number, layer in enumerate(self._layers)
        ]

    def begin_stage(self) -> None:
        self._has_begun = False

    def end_pass(self) -> dict[int, Described]:
        self._before = None
        return {number: _described(self._layers[number]) for number in self._own}

    def update_from(self, pipeline: Sequence[dict[int, Described] | None]) -> None:
        users: set[int] = set()
        for layers in filter(None, pipeline):
            if shared := users & layers.keys():
                raise ConfigError(
                    f"two ranks use layer {min(shared)} of the model's cache, and only one can hold it; "
                    "pass use_cache=False"
                )
            users |= layers.keys()
            for number in layers.keys() - self._own:
                self._layers[number] = _hollow(layers[number])
        self._foreign |= users - self._own


for _name in _EDITS:
    setattr(StageCache, _name, partialmethod(StageCache._edit, _name))
