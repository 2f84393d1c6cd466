"""Measures the links that a cut may cross: between neighbours, and from the last rank to the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median

import torch

from revpipe.distributed.mesh import Mesh
from revpipe.distributed.transport import Transport
from revpipe.measure.timing import seconds
from revpipe.schedule.transfers import Link

_REPEATS = 10


@dataclass(frozen=True)
class Links:
    ring: Sequence[Link]  # from each pipeline rank to the next, and from the last to the first

    def between(self, first: int, second: int) -> Link:
        """Ranks that are no neighbours, as in a schedule from a file, are taken to have the slowest."""
        if first == second:
            return Link()
        for one, other in ((first, second), (second, first)):
            if (one + 1) % len(self.ring) == other:
                return self.ring[one]
        return slowest(self.ring)

    def along(self, placement: Sequence[int]) -> list[Link]:
        """From each stage to the next."""
        return [self.between(*ranks) for ranks in pairwise(placement)]


def slowest(links: Sequence[Link]) -> Link:
    latency, bandwidth = max(link.latency for link in links), min(link.bandwidth for link in links)
    return Link(latency, bandwidth, links[0].occupies, links[0].serial)


def measure_links(mesh: Mesh, size: int) -> Links:
    """With messages of that size. All replicas measure at once, and wait for the slowest as in a step."""
    ranks, transport, own = mesh.pp_size, Transport(mesh), {}
    firsts = range(ranks if ranks > 2 else ranks - 1)
    for first in sorted(firsts, key=lambda rank: rank % 2):  # so that disjoint pairs need not take turns
        if mesh.pp_rank in (pair := (first, (first + 1) % ranks)):
            own[first] = _measure(mesh, transport, pair, max(size, 2**16))
    everyone = mesh.control.gather(own)
    ring = [slowest([other[first] for other in everyone if first in other]) for first in firsts]
    return Links(ring * 2 if ranks == 2 else ring)


def _measure(mesh: Mesh, transport: Transport, pair: tuple[int, int], size: int) -> Link:
    """Times round trips, with tiny and with real messages."""
    payload = torch.zeros(size, dtype=torch.uint8, device=mesh.device)

    def round_trip(size: int) -> None:
        for sender, receiver in (pair, pair[::-1]):
            if mesh.pp_rank == sender:
                transport.wait(transport.send([payload[:size]], receiver))
            else:
                transport.arrived(transport.receive([((size,), torch.uint8)], sender))

    small, large = (
        median(seconds(mesh.device, partial(round_trip, n)) / 2 for _ in range(_REPEATS)) for n in (1, size)
    )
    latency = 3 * small  # a message is a header or up to four tensors, each with a handshake of its own
    return Link(latency, size / max(large - small, 1e-9), occupies=not mesh.nccl, serial=mesh.nccl)
