"""Random generators: keyed by a layer's position, or saved and put back."""

import hashlib
import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Generator

GLOBAL_GENERATORS = (random, np.random)  # these modules have the methods of their generators


def generators(device: torch.device) -> list[Generator]:
    """Return the default generators that code on `device` may draw from."""
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def seed_of(key: tuple[int | str, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


class RandomState:
    """The state at one moment of some generators: torch's, Python's or NumPy's."""

    def __init__(self, saved: Iterable[Any]) -> None:
        self._states = {generator: _state_of(generator) for generator in saved}

    def __bool__(self) -> bool:
        return bool(self._states)

    def now(self) -> "RandomState":
        return RandomState(self._states)

    def moved(self, among: Iterable[Any]) -> list[Any]:
        def same(before: Any, now: Any) -> bool:
            is_tensor = isinstance(now, torch.Tensor)
            return before.equal(now) if is_tensor else pickle.dumps(before) == pickle.dumps(now)

        return [generator for generator in among if not same(self._states[generator], _state_of(generator))]

    def keep(self, only: Iterable[Any]) -> None:
        self._states = {generator: self._states[generator] for generator in only}

    def restore(self) -> None:
        for generator, state in self._states.items():
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.set_state if hasattr(generator, "set_state") else generator.setstate)(state)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    state = RandomState(generators(device))
    try:
        yield
    finally:
        state.restore()
