"""Measures the links that a cut may cross: between neighbours, and from the last rank to the first.

On NCCL, a pair's transfers are assumed to wait for one another. On gloo, they are assumed to take time from
the rank's own work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median

import torch

from revpipe.distributed.mesh import Mesh
from revpipe.distributed.transport import Transport
from revpipe.layers.activation import Buffer
from revpipe.measure.timing import seconds
from revpipe.schedule.transfers import Link

_REPEATS = 5
_IN_A_ROW = 8  # messages in one timing, so that a GPU's synchronisation is a small part of it
_BURST_BYTES = 2**26  # large messages need fewer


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
        """Return the link from each stage to the next."""
        return [self.between(*ranks) for ranks in pairwise(placement)]


def slowest(links: Sequence[Link]) -> Link:
    latency, bandwidth = max(link.latency for link in links), min(link.bandwidth for link in links)
    return Link(latency, bandwidth, links[0].occupies, links[0].serial)


def measure_links(mesh: Mesh, size: int) -> Links:
    """Measure them with messages of that size. All replicas do so at once, as in a step."""
    ranks, transport, own = mesh.pp_size, Transport(mesh), {}
    firsts = range(ranks if ranks > 2 else ranks - 1)
    transport.connect((first, (first + 1) % ranks) for first in firsts)
    for first in sorted(firsts, key=lambda rank: rank % 2):  # so that disjoint pairs need not take turns
        if mesh.pp_rank in (pair := (first, (first + 1) % ranks)):
            own[first] = _measure(mesh, transport, pair, max(size, 2**16))
    everyone = mesh.control.gather(own)
    ring = [slowest([other[first] for other in everyone if first in other]) for first in firsts]
    return Links(ring * 2 if ranks == 2 else ring)


def _measure(mesh: Mesh, transport: Transport, pair: tuple[int, int], size: int) -> Link:
    """Time round trips, with tiny and with real messages."""
    payload = torch.zeros(size, dtype=torch.uint8, device=mesh.device)

    def round_trips(trips: int, messages: int, size: int) -> None:
        for sender, receiver in (pair, pair[::-1]) * trips:
            if mesh.pp_rank == sender:
                transport.wait(transport.send([payload[:size]] * messages, receiver))
            else:
                transport.arrived(transport.receive([Buffer((size,), torch.uint8)] * messages, sender))

    def one_way(trips: int, messages: int, size: int) -> float:
        work = partial(round_trips, trips, messages, size)
        work()  # NCCL connects, and the allocator grows
        return median(seconds(mesh.device, work) for _ in range(_REPEATS)) / (2 * trips)

    burst = min(max(_BURST_BYTES // size, 1), _IN_A_ROW)
    small, large = one_way(_IN_A_ROW, 1, 1), one_way(1, burst, size)
    latency = 3 * small  # a message is a header or up to four tensors, each with a handshake of its own
    return Link(latency, burst * size / max(large - small, 1e-9), occupies=not mesh.nccl, serial=mesh.nccl)
