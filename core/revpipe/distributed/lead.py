"""Keeps the host from running far ahead of its GPU.

NCCL uses a message on a stream of its own, so torch cannot reuse the message's memory until the GPU has got
that far. A host that queued a whole step would make a rank's memory grow with the number of microbatches.
"""

import torch

from revpipe.distributed.mesh import Mesh


class HostLead:
    """It serves one step, and does nothing unless the ranks use NCCL."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._previous: torch.cuda.Event | None = None

    def before_pass(self) -> None:
        """Wait until the GPU has at most one pass left to run. That pass keeps it busy meanwhile."""
        if not (self._mesh.nccl and self._mesh.pp_size > 1):
            return
        earlier, self._previous = self._previous, _recorded()
        if earlier is not None:
            self._mesh.watchdog.await_gpu(earlier)

    def catch_up(self) -> None:
        """Wait until the GPU has run everything."""
        if self._mesh.nccl:
            self._mesh.watchdog.await_gpu(_recorded())


def _recorded() -> torch.cuda.Event:
    event = torch.cuda.Event()
    event.record()
    return event
