"""The only point-to-point calls. The program decides their order; nothing here reorders them.

An activation is announced by a header with its shapes, so they may change at any microbatch. Each tensor
travels as it is, without packing, and a buffer lives no longer than its message. A tensor that a model on a
GPU keeps on the host stays there, and travels by gloo. A `partner` is a pipeline rank.

A transfer is first made, which takes all the memory that it needs, then posted, and at last waited for.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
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
from revpipe.layers.activation import Activation, Buffer, buffers_of
from revpipe.spans import span
from revpipe.tree import as_bytes

_HOST = torch.device("cpu")


@dataclass
class Pending:
    """A transfer. It owns the tensors until `Transport.wait`, which may be called only once."""

    partner: int
    sends: bool
    tensors: list[Tensor]
    spec: list[Buffer] = field(default_factory=list)  # of received tensors
    flags: bytearray = field(default_factory=bytearray)  # of gradients: which of them are not None
    nccl_works: list[Any] = field(default_factory=list)
    gloo_works: list[Any] = field(default_factory=list)


class Transport:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._control, self._waiting_for = mesh, mesh.control, mesh.watchdog.waiting_for
        self._members = mesh.members
        self._groups: dict[int, Any] = {}  # by partner
        self._wire = mesh.device if mesh.nccl else _HOST  # gloo sends from host memory only
        self.bytes_sent = self._bytes_held = 0

    def connect(self, links: Iterable[tuple[int, int]]) -> None:
        """Prepare for transfers between those pairs of pipeline ranks. Every rank must call this."""
        self._groups |= self._mesh.link_groups(links)

    def await_device(self) -> None:
        """Call this before each pass, so that the host does not queue several ahead of a GPU.

        A message's memory cannot be reused until the GPU is done with it, so a rank's memory would then grow
        with the number of microbatches. The price is a pause of the GPU, which has not been measured.
        """
        if self._mesh.nccl and self._mesh.pp_size > 1:
            self._mesh.watchdog.await_gpu()

    def send(self, tensors: list[Tensor], partner: int) -> Pending:
        return self.post(self.outgoing(tensors, partner))

    def receive(self, spec: list[Buffer], partner: int) -> Pending:
        return self.post(self.incoming(spec, partner))

    def outgoing(self, tensors: list[Tensor], partner: int) -> Pending:
        with span("transfer"):
            payload = [shards.settled(tensor).contiguous() for tensor in tensors]
            payload = [tensor if tensor.is_cpu else tensor.to(self._wire) for tensor in payload]
        self.bytes_sent += sum(tensor.nbytes for tensor in payload)
        self._note_held(payload, 1)
        return Pending(partner, True, payload)

    def incoming(self, spec: list[Buffer], partner: int) -> Pending:
        buffers = list(map(self._allocated, spec))
        self._note_held(buffers, 1)
        return Pending(partner, False, buffers, spec)

    def outgoing_gradients(self, grads: list[Tensor | None], spec: list[Buffer], partner: int) -> Pending:
        """The receiver posts its buffers ahead, so a blank travels for a gradient that is None.

        Flags on the host say which those are, since to read a mark in the tensor would stall a GPU.
        """
        tensors = [
            self._allocated(own) if grad is None else grad for grad, own in zip(grads, spec, strict=True)
        ]
        pending = self.outgoing(tensors, partner)
        pending.flags = bytearray(grad is not None for grad in grads)
        return pending

    def incoming_gradients(self, spec: list[Buffer], partner: int) -> Pending:
        pending = self.incoming(spec, partner)
        pending.flags = bytearray(len(spec))
        return pending

    def _allocated(self, buffer: Buffer) -> Tensor:
        return torch.empty(buffer.shape, dtype=buffer.dtype, device=_HOST if buffer.on_host else self._wire)

    def post(self, pending: Pending) -> Pending:
        rank, operation = self._mesh.rank_of(pending.partner), dist.isend if pending.sends else dist.irecv
        member, group = self._members[rank], self._groups[pending.partner]
        gloo_group = self._control.group if self._mesh.nccl else group
        raw = [as_bytes(tensor) for tensor in pending.tensors if tensor.numel()]
        with self._waiting_for(rank, "transfer"):
            pending.gloo_works += [operation(tensor, member, gloo_group) for tensor in raw if tensor.is_cpu]
            if batch := [dist.P2POp(operation, tensor, member, group) for tensor in raw if not tensor.is_cpu]:
                pending.nccl_works = dist.batch_isend_irecv(batch)
            if pending.flags:
                flags = as_tensor(pending.flags)
                pending.gloo_works.append(operation(flags, member, self._control.group, FLAGS_TAG))
        return pending

    def announce(self, x: Activation, partner: int) -> Pending:
        """Send its header. Its tensors have to follow."""
        rank = self._mesh.rank_of(partner)
        # If this rank has no GPU, its tensors go to whatever device the next rank has.
        has_gpu = self._mesh.device.type != "cpu"
        spec = [(shape, dtype, on_host and has_gpu) for shape, dtype, on_host in buffers_of(x.tensors)]
        header = framed((spec, x.needs_grad, x.skeleton, x.working_dtype), HEADER_BYTES)
        with self._waiting_for(rank, "transfer"):
            parts = ((header[:HEADER_BYTES], HEADER_TAG), (header[HEADER_BYTES:], OVERFLOW_TAG))
            works = [
                dist.isend(as_tensor(part), self._members[rank], self._control.group, tag)
                for part, tag in parts
                if part
            ]
        return Pending(partner, True, [], gloo_works=works)

    def gradients_arrived(self, pending: Pending) -> list[Tensor | None]:
        return [
            grad if real else None for grad, real in zip(self.arrived(pending), pending.flags, strict=True)
        ]

    def expect_header(self, partner: int) -> Incoming:
        """Post the receive of the next activation's header from that partner."""
        rank = self._mesh.rank_of(partner)
        with self._waiting_for(rank, "transfer"):
            return Incoming(HEADER_BYTES, self._members[rank], self._control.group, HEADER_TAG)

    def receive_activation(
        self, expected: Incoming, partner: int, reserved: Pending | None = None
    ) -> tuple[Activation, Pending]:
        """Wait for the header. The Activation's tensors are what `arrived` returns.

        `reserved` is a receive that was made ahead. It is posted if its shapes fit, and dropped otherwise.
        """
        rank, control = self._mesh.rank_of(partner), self._control
        with self._waiting_for(rank):
            header = expected.wait(control.timeout)
            if missing := overflow(header):
                header = header + Incoming(missing, self._members[rank], control.group, OVERFLOW_TAG).wait(
                    control.timeout
                )
        listed, *rest = unframed(header)
        spec = [Buffer(*own) for own in listed]
        if reserved and reserved.spec != spec:
            self._note_held(reserved.tensors, -1)
            reserved.tensors.clear()
            reserved = None
        return Activation([], *rest), self.post(reserved or self.incoming(spec, partner))

    def wait(self, pending: Pending) -> list[Tensor]:
        with self._waiting_for(self._mesh.rank_of(pending.partner)):
            while pending.nccl_works:
                pending.nccl_works.pop().wait()  # orders two streams; the host goes on
            while pending.gloo_works:
                pending.gloo_works.pop().wait(self._control.timeout)
        tensors, pending.tensors = pending.tensors, []
        self._note_held(tensors, -1)
        return tensors

    def arrived(self, pending: Pending) -> list[Tensor]:
        arrivals = zip(self.wait(pending), pending.spec, strict=True)
        return [tensor if buffer.on_host else tensor.to(self._mesh.device) for tensor, buffer in arrivals]

    def _note_held(self, tensors: list[Tensor], sign: int) -> None:
        """Tell a profiler how much of the device's memory is messages."""
        if self._wire == self._mesh.device:
            self._bytes_held += sign * sum(tensor.nbytes for tensor in tensors)
            with span("messages", self._bytes_held):
                pass
