"""The default random generators: keyed by a layer's position, or saved and put back."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Generator


def generators(device: torch.device) -> list[Generator]:
    """The default generators that code on `device` may draw from."""
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def seed_of(key: tuple[int | str, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


class RandomState:
    """The generators' state at one moment."""

    def __init__(self, saved: Sequence[Generator]) -> None:
        self._states = [(generator, generator.get_state()) for generator in saved]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    state = RandomState(generators(device))
    try:
        yield
    finally:
        state.restore()
