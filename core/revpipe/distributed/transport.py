"""The only point-to-point calls. The program decides their order; nothing here reorders them.

An activation is announced by a header with its shapes, so they may change at any microbatch. Each tensor
travels as it is, without packing, and a buffer lives no longer than its message. A `peer` is a pipeline rank.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from revpipe import shards
from revpipe.distributed.frames import (
    FLAGS_TAG,
    HEADER_BYTES,
    HEADER_TAG,
    OVERFLOW_TAG,
    Incoming,
    as_tensor,
    framed,
    overflow,
    unframed,
)
from revpipe.distributed.mesh import Mesh
from revpipe.layers.activation import Activation, Spec, spec_of
from revpipe.spans import span
from revpipe.tree import as_bytes

# In every byte of a gradient that is None. In fp16 that is a NaN, and in the other types about −4e37 or
# beyond.
_NONE = 0xFD


@dataclass
class Pending:
    """A transfer under way. It owns the tensors until `Transport.wait`, which may be called only once."""

    rank: int
    tensors: list[Tensor]
    nccl_works: list[Any]
    gloo_works: list[Any]
    flags: bytearray | None = None  # of gradients from NCCL: which of them are not None


class Transport:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._control, self._waiting_for = mesh, mesh.control, mesh.watchdog.waiting_for
        self._group, self._members = mesh.pipeline_group(), mesh.members
        self._wire = mesh.device if mesh.nccl else torch.device("cpu")  # gloo sends from host memory only
        self.bytes_sent = self._bytes_held = 0

    def send(self, tensors: list[Tensor], peer: int) -> Pending:
        with span("transfer"):
            payload = [shards.settled(tensor).contiguous().to(self._wire) for tensor in tensors]
        self.bytes_sent += sum(tensor.nbytes for tensor in payload)
        return self._start(dist.isend, payload, peer)

    def receive(self, spec: Spec, peer: int) -> Pending:
        return self._start(dist.irecv, [torch.empty(s, dtype=d, device=self._wire) for s, d in spec], peer)

    def send_activation(self, x: Activation, peer: int) -> Pending:
        rank = self._mesh.rank_of(peer)
        header = framed((spec_of(x.tensors), x.needs_grad, x.skeleton, x.working_dtype), HEADER_BYTES)
        with self._waiting_for(rank, "transfer"):
            parts = ((header[:HEADER_BYTES], HEADER_TAG), (header[HEADER_BYTES:], OVERFLOW_TAG))
            works = [
                dist.isend(as_tensor(part), self._members[rank], self._control.group, tag)
                for part, tag in parts
                if part
            ]
        pending = self.send(x.tensors, peer)
        pending.gloo_works += works
        return pending

    def send_gradients(self, grads: list[Tensor | None], spec: Spec, peer: int) -> Pending:
        """The receiver posts its buffers ahead, so a gradient that is None has to travel as something.

        On gloo that is a tensor full of a mark. On NCCL, reading it would stall the GPU, so flags go to the
        host.
        """
        tensors = [
            self._marked(*own) if grad is None else grad for grad, own in zip(grads, spec, strict=True)
        ]
        rank, pending = self._mesh.rank_of(peer), self.send(tensors, peer)
        if grads and self._mesh.nccl:
            flags = as_tensor(bytearray(grad is not None for grad in grads))
            with self._waiting_for(rank, "transfer"):
                pending.gloo_works.append(
                    dist.isend(flags, self._members[rank], self._control.group, FLAGS_TAG)
                )
        return pending

    def _marked(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._wire)
        as_bytes(tensor).fill_(_NONE)
        return tensor

    def receive_gradients(self, spec: Spec, peer: int) -> Pending:
        rank, pending = self._mesh.rank_of(peer), self.receive(spec, peer)
        if spec and self._mesh.nccl:
            pending.flags = bytearray(len(spec))
            with self._waiting_for(rank, "transfer"):
                flags = as_tensor(pending.flags)
                pending.gloo_works.append(
                    dist.irecv(flags, self._members[rank], self._control.group, FLAGS_TAG)
                )
        return pending

    def gradients_arrived(self, pending: Pending) -> list[Tensor | None]:
        tensors = self.wait(pending)
        flags = pending.flags or [not _is_marked(tensor) for tensor in tensors]
        return [t.to(self._mesh.device) if real else None for t, real in zip(tensors, flags, strict=True)]

    def expect_header(self, peer: int) -> Incoming:
        """For the next activation from that peer that is not yet expected."""
        rank = self._mesh.rank_of(peer)
        with self._waiting_for(rank, "transfer"):
            return Incoming(HEADER_BYTES, self._members[rank], self._control.group, HEADER_TAG)

    def receive_activation(self, expected: Incoming, peer: int) -> tuple[Activation, Pending]:
        """Waits for the header. The Activation's tensors are what `arrived` returns."""
        rank, control = self._mesh.rank_of(peer), self._control
        with self._waiting_for(rank):
            header = expected.wait(control.timeout)
            if missing := overflow(header):
                header = header + Incoming(missing, self._members[rank], control.group, OVERFLOW_TAG).wait(
                    control.timeout
                )
        spec, *rest = unframed(header)
        return Activation([], *rest), self.receive(spec, peer)

    def wait(self, pending: Pending) -> list[Tensor]:
        with self._waiting_for(pending.rank):
            while pending.nccl_works:
                pending.nccl_works.pop().wait()  # orders two streams; the host goes on
            while pending.gloo_works:
                pending.gloo_works.pop().wait(self._control.timeout)
        tensors, pending.tensors = pending.tensors, []
        self._note_held(tensors, -1)
        return tensors

    def arrived(self, pending: Pending) -> list[Tensor]:
        return [tensor.to(self._mesh.device) for tensor in self.wait(pending)]

    def _note_held(self, tensors: list[Tensor], sign: int) -> None:
        """Tells a profiler how much of the device's memory is messages."""
        if self._wire == self._mesh.device:
            self._bytes_held += sign * sum(tensor.nbytes for tensor in tensors)
            with span("messages", self._bytes_held):
                pass

    def _start(self, operation: Any, tensors: list[Tensor], peer: int) -> Pending:
        self._note_held(tensors, 1)
        rank = self._mesh.rank_of(peer)
        raw = [as_bytes(tensor) for tensor in tensors if tensor.numel()]
        with self._waiting_for(rank, "transfer"):
            if not (self._mesh.nccl and raw):
                return Pending(
                    rank, tensors, [], [operation(tensor, self._members[rank], self._group) for tensor in raw]
                )
            batch = [dist.P2POp(operation, tensor, self._members[rank], self._group) for tensor in raw]
            return Pending(rank, tensors, dist.batch_isend_irecv(batch), [])


def _is_marked(tensor: Tensor) -> bool:
    """Its first byte nearly always tells."""
    if not tensor.numel() or ctypes.string_at(tensor.data_ptr(), 1)[0] != _NONE:
        return False
    return bool((as_bytes(tensor) == _NONE).all())
