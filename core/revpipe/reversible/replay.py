"""What a rerun must find as the first run did: autocast, random state and buffers."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Snapshot = dict[tuple[nn.Module, str], Tensor]


@dataclass(frozen=True)
class Autocast:
    device_type: str
    enabled: bool
    dtype: torch.dtype

    @staticmethod
    def current(device: torch.device) -> "Autocast":
        return Autocast(
            device.type, torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        )

    def applied(self) -> torch.autocast:
        # The cache would keep a low-precision copy of every weight, and keep it past optimizer steps.
        return torch.autocast(self.device_type, self.dtype, self.enabled, cache_enabled=False)


def generators(device: torch.device) -> list[torch.Generator]:
    """The default generators that code on `device` may draw from."""
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def derive_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def reseed(device: torch.device, *key: int | str) -> None:
    """Make the random state a function of `key` alone."""
    seed = derive_seed(*key)
    for generator in generators(device):
        generator.manual_seed(seed)


class RandomState:
    """The default generators' state at one moment."""

    def __init__(self, device: torch.device) -> None:
        self._states = [(generator, generator.get_state()) for generator in generators(device)]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()


class Buffers:
    """Lets a module run twice while its buffers (BatchNorm's statistics, say) move once.

    A write through `.data` bumps no version, so only the values show it. Comparing them would stall a
    GPU: there it is done in the first run at most, and only if `stall_once`.
    """

    def __init__(self, module: nn.Module, stall_once: bool = False) -> None:
        self._may_stall = stall_once
        self._written_unseen: set[tuple[nn.Module, str]] = set()
        self._places = [
            (owner, name) for owner in module.modules() for name, _ in owner.named_buffers(recurse=False)
        ]

    @contextmanager
    def watched(self, snapshot: Snapshot) -> Iterator[None]:
        """Put into `snapshot` the earlier values of the buffers that the body changes."""
        before = [(place, now := getattr(*place), now._version, now.clone()) for place in self._places]
        yield
        for place, tensor, version, copy in before:
            if getattr(*place) is not tensor or tensor._version != version or self._differs(place, copy):
                snapshot[place] = copy
        self._may_stall = False

    def _differs(self, place: tuple[nn.Module, str], copy: Tensor) -> bool:
        """By its values. A buffer that once did is taken to do so from then on."""
        comparable = (copy.is_cpu or self._may_stall) and copy.layout == torch.strided
        if comparable and place not in self._written_unseen and not copy.equal(getattr(*place)):
            self._written_unseen.add(place)
        return place in self._written_unseen

    @contextmanager
    def rewound(self, snapshot: Snapshot) -> Iterator[None]:
        """Run the body on throw-away copies: BatchNorm's kernels write without bumping a version."""
        real = [(place, getattr(*place)) for place in self._places]
        for place, tensor in real:
            setattr(*place, snapshot.get(place, tensor).clone())
        try:
            yield
        finally:
            for place, tensor in real:
                setattr(*place, tensor)
