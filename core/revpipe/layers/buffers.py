"""Lets a module run twice while its buffers (BatchNorm's statistics, say) move once."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

Slot = tuple[nn.Module, str]
Snapshot = Mapping[Slot, Tensor]


class _Before(NamedTuple):
    slot: Slot
    tensor: Tensor
    version: int
    copy: Tensor


class Buffers:
    """The buffers of a module and all within it."""

    def __init__(self, module: nn.Module) -> None:
        self.slots = [
            (owner, name)
            for owner in module.modules()
            for name, tensor in owner._buffers.items()
            if tensor is not None
        ]
        self._has_run = False
        self._written_through_data: set[Slot] = set()

    def before_run(self) -> list[_Before]:
        return [_Before(slot, now := getattr(*slot), now._version, now.clone()) for slot in self.slots]

    def changed(self, before: list[_Before], stall_once: bool) -> Snapshot:
        """The earlier values of the buffers that a run has changed.

        A write through `.data` bumps no version, so only the values show it. Comparing them would stall a
        GPU: there it is done after the first run at most. A buffer that was once so written is taken to be
        from then on.
        """
        may_stall, self._has_run = stall_once and not self._has_run, True
        changed = {}
        for slot, tensor, version, copy in before:
            if (
                getattr(*slot) is tensor
                and tensor._version == version
                and slot not in self._written_through_data
            ):
                if not (copy.is_cpu or may_stall) or copy.layout != torch.strided or copy.equal(tensor):
                    continue
                self._written_through_data.add(slot)
            changed[slot] = copy
        return changed

    def replace(self, snapshot: Snapshot) -> Snapshot:
        """Put in throw-away copies, as they were before the run, and return the real ones.

        All are replaced, since BatchNorm's kernels write without bumping a version.
        """
        real = {slot: getattr(*slot) for slot in self.slots}
        self.put({slot: snapshot.get(slot, tensor).clone() for slot, tensor in real.items()})
        return real

    def put(self, tensors: Snapshot) -> None:
        for (owner, name), tensor in tensors.items():
            owner._buffers[name] = tensor
