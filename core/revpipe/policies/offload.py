"""A checkpoint whose input waits in the host's pinned memory. On a CPU there is nowhere to go, so it stays.

The copies run on a stream of their own: out beside the layer's forward pass, and back beside the next layer's
backward pass. The computing stream waits for a copy before its source is freed or its target is read. So all
device memory belongs to that one stream, and can be used again as soon as the host has freed it.
`record_stream` would hold each input until the GPU had caught up with the host, so the peak would grow with
depth.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from revpipe.fingerprints import is_dense
from revpipe.layers.activation import Activation
from revpipe.layers.rerun import LayerRun
from revpipe.policies.checkpoint import Checkpoint


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class _Copies:
    """Copies that are under way. It keeps their sources alive until `finished`."""

    def __init__(self, sources: list[Tensor], targets: list[Tensor], device: torch.device) -> None:
        self._sources, self._targets = sources, targets
        self._computing, side = torch.cuda.current_stream(device), _side_stream(device)
        side.wait_stream(self._computing)
        with torch.cuda.stream(side), torch.no_grad():
            for source, target in zip(sources, targets, strict=True):
                if target is not source:
                    target.copy_(source, non_blocking=True)
        self._done = side.record_event()

    def finished(self) -> list[Tensor]:
        """Return the targets, which later work on the computing stream will find filled."""
        self._computing.wait_event(self._done)
        return self._targets

    def __del__(self) -> None:
        self.finished()  # after an error too, the memory must not be reused under a running copy


class Offload(Checkpoint):
    holds_input = False

    def __init__(self, run: LayerRun) -> None:
        super().__init__(run)
        self._moved: list[bool] = []
        self._copies: _Copies | None = None
        self._has_run = False

    def keep(self, tensors: list[Tensor]) -> None:
        self.kept, self._moved = tensors, [tensor.is_cuda and is_dense(tensor) for tensor in tensors]
        if any(self._moved):
            sources, self.kept = self.kept, self._blanks(device="cpu", pin_memory=True)
            self._copies = _Copies(sources, self.kept, self.run.ctx.device)
            if self._has_run:  # a reversible branch offers its input only afterwards
                self._finish()

    def _blanks(self, **place: Any) -> list[Tensor]:
        return [
            torch.empty(tensor.shape, dtype=tensor.dtype, **place) if moved else tensor
            for tensor, moved in zip(self.kept, self._moved, strict=True)
        ]

    def _finish(self) -> None:
        if self._copies:
            self.kept, self._copies = self._copies.finished(), None

    def forward(self, x: Activation) -> Activation:
        output = super().forward(x)
        self._has_run = True
        self._finish()
        return output

    def prefetch(self) -> None:
        if any(self._moved) and not self._copies:
            self._copies = _Copies(self.kept, self._blanks(device=self.run.ctx.device), self.run.ctx.device)

    def fetch(self) -> list[Tensor]:
        self.prefetch()
        self._finish()
        return super().fetch()
