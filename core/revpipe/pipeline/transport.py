"""The only point-to-point calls. The program decides their order; nothing here reorders them.

A forward message is announced by a header with its shapes, so they may change at any microbatch. Each
tensor travels as it is, without packing, and a buffer lives no longer than its message.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from revpipe.pipeline.flow import Flow, Spec, spec_of
from revpipe.pipeline.frames import FRAME_BYTES, as_bytes, as_tensor, framed, overflow, unframed
from revpipe.pipeline.mesh import Mesh

_HEADER_TAG = 1


@dataclass
class Pending:
    """A transfer under way. It owns the tensors until `Transport.wait`, which may be called only once."""

    peer: int
    tensors: list[Tensor]
    works: list[Any]
    host_works: list[Any]  # on gloo


class Transport:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._group = mesh.among_places(range(mesh.ranks))
        self._wire = mesh.device if mesh.nccl else torch.device("cpu")  # gloo sends from host memory only
        self.bytes_sent = 0

    def send(self, tensors: list[Tensor], place: int) -> Pending:
        with record_function("revpipe.transfer"):
            payload = [tensor.contiguous().to(self._wire) for tensor in tensors]
        self.bytes_sent += sum(tensor.nbytes for tensor in payload)
        return self._start(dist.isend, payload, place)

    def receive(self, spec: Spec, place: int) -> Pending:
        return self._start(dist.irecv, [torch.empty(s, dtype=d, device=self._wire) for s, d in spec], place)

    def send_flow(self, flow: Flow, place: int) -> Pending:
        peer = self._mesh.rank_of(place)
        header = framed((spec_of(flow.tensors), flow.needs_grad, flow.skeleton, flow.working_dtype))
        with self._mesh.waiting_for(peer, "transfer"):
            parts = [as_tensor(part) for part in (header[:FRAME_BYTES], header[FRAME_BYTES:]) if part]
            works = [dist.isend(part, peer, self._mesh.control, _HEADER_TAG) for part in parts]
        pending = self.send(flow.tensors, place)
        pending.host_works += works
        return pending

    def receive_flow(self, place: int) -> tuple[Flow, Pending]:
        """Waits for the header. The Flow's tensors are what `wait` returns."""
        header = self._receive_bytes(FRAME_BYTES, place)
        if missing := overflow(header):
            header = header + self._receive_bytes(missing, place)
        spec, *rest = unframed(header)
        return Flow([], *rest), self.receive(spec, place)

    def wait(self, pending: Pending) -> list[Tensor]:
        with self._mesh.waiting_for(pending.peer):
            while pending.works:
                pending.works.pop().wait()  # orders two streams; the host goes on
            while pending.host_works:
                pending.host_works.pop().wait(self._mesh.timeout)
        tensors, pending.tensors = pending.tensors, []
        return tensors

    def arrived(self, pending: Pending) -> list[Tensor]:
        return [tensor.to(self._mesh.device) for tensor in self.wait(pending)]

    def _receive_bytes(self, size: int, place: int) -> bytearray:
        peer, buffer = self._mesh.rank_of(place), bytearray(size)
        with self._mesh.waiting_for(peer):
            work = dist.irecv(as_tensor(buffer), peer, self._mesh.control, _HEADER_TAG)
            assert work is not None
            work.wait(self._mesh.timeout)
        return buffer

    def _start(self, operation: Any, tensors: list[Tensor], place: int) -> Pending:
        peer = self._mesh.rank_of(place)
        raw = [as_bytes(tensor) for tensor in tensors if tensor.numel()]
        with self._mesh.waiting_for(peer, "transfer"):
            works = (
                dist.batch_isend_irecv([dist.P2POp(operation, t, peer, self._group) for t in raw])
                if raw
                else []
            )
        return Pending(peer, tensors, works, []) if self._mesh.nccl else Pending(peer, tensors, [], works)
