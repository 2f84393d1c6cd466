"""Holds one step's messages from the pass that makes them to the pass that takes them.

Between stages on one rank a message only waits here. Between ranks, the program's transfers move it.
A gradient's streams travel before its tensors, so that the stage upstream can start its rerun sooner.

An activation's receive needs its header, which has the shapes. Until that has come, the receive waits in a
queue, and so do all later transfers, since they must keep their order. The rank computes meanwhile, and looks
for the header between layers. It stands still only for a transfer that it cannot do without.
Guessing the shapes would fail on batches of changing length, and a second thread would issue NCCL's calls in
no fixed order with the layers' own.

A transfer takes its memory as it joins the queue, so that a step's peak does not depend on how soon the
headers come. An activation's buffers get the shapes of the one before it. So they cannot be made before the
step's first header from that stage has been read, and a peak that falls before then is lower than planned.
"""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from revpipe.distributed.frames import Incoming
from revpipe.distributed.transport import Pending, Transport
from revpipe.layers.activation import Activation, Buffer, Gradient, GradientLayout
from revpipe.schedule.actions import Message, Pass, Program, Schedule, Transfer


class _Queued(NamedTuple):
    message: Message
    transfer: Pending | Incoming  # for an activation's receive, the header that it waits for


class Mailbox:
    def __init__(self, schedule: Schedule, program: Program, transport: Transport) -> None:
        self._placement, self._transport = schedule.placement, transport
        self.activations: dict[Message, Activation] = {}
        self.gradients: dict[Message, Gradient] = {}
        self._layouts: dict[Message, GradientLayout] = {}
        self._queue: deque[_Queued] = deque()
        self._pending: dict[Message, Pending] = {}
        self._pending_streams: dict[Message, Pending] = {}
        self._latest_specs: dict[int, list[Buffer]] = {}  # of activations, by the stage that they are from
        self._sent_ahead: Message | None = None
        transfers = (action for action in program if isinstance(action, Transfer))
        self._headers = {
            message: transport.expect_header(partner)
            for kind, message, partner in transfers
            if kind == "recv" and message.forward
        }
        self._sends_after_pass = {
            action.message
            for before, action in pairwise(program)
            if isinstance(before, Pass) and isinstance(action, Transfer) and action.kind == "send"
        }

    def expect_answer(self, message: Message, with_streams: bool) -> None:
        """Note how the gradient of that activation will travel, if it has to."""
        if self._placement[message.source] != self._placement[message.target]:
            answer = Message(message.target, message.source, message.microbatch)
            self._layouts[answer] = GradientLayout.answering(self.activations[message], with_streams)

    def transfer(self, action: Transfer) -> None:
        kind, message, partner = action
        if kind == "release":
            self._post_through(message)
            if message in self._pending_streams:
                self._transport.wait(self._pending_streams.pop(message))
            self._transport.wait(self._pending.pop(message))
        elif kind == "send" and message.forward:
            self._send_activation(message, partner)
        elif kind == "send":
            self._send_gradient(message, partner)
        elif message.forward:
            self._queue.append(_Queued(message, self._headers.pop(message)))
        else:
            self._receive_gradient(message, partner)
        self.post_ready()

    def send_ahead(self, message: Message, streams: list[Tensor]) -> None:
        """Send the streams from within the pass, but only if they are the next transfer anyway."""
        if message in self._sends_after_pass:
            self._sent_ahead = message
            self._send_streams(message, streams)
            self.post_ready()

    def _send_activation(self, message: Message, partner: int) -> None:
        x = self.activations.pop(message)
        announced = self._transport.announce(x, partner)  # at once, so that no queue waits for another
        self._enqueue(self._pending, message, self._transport.outgoing(x.tensors, partner))
        self._pending[message].gloo_works += announced.gloo_works

    def _send_streams(self, message: Message, streams: list[Tensor]) -> None:
        if self._layouts[message].streams:
            pending = self._transport.outgoing(streams, self._placement[message.target])
            self._enqueue(self._pending_streams, message, pending)

    def _send_gradient(self, message: Message, partner: int) -> None:
        gradient = self.gradients.pop(message)
        if message != self._sent_ahead:
            self._send_streams(message, gradient.streams)
        layout = self._layouts.pop(message)
        pending = self._transport.outgoing_gradients(layout.pack(gradient.tensors), layout.gradients, partner)
        self._enqueue(self._pending, message, pending)

    def _receive_gradient(self, message: Message, partner: int) -> None:
        layout = self._layouts[message]
        if layout.streams:
            self._enqueue(self._pending_streams, message, self._transport.incoming(layout.streams, partner))
        self._enqueue(self._pending, message, self._transport.incoming_gradients(layout.gradients, partner))

    def _enqueue(self, table: dict[Message, Pending], message: Message, pending: Pending) -> None:
        table[message] = pending
        self._queue.append(_Queued(message, pending))

    def post_ready(self) -> None:
        """Post the transfers that wait for no header, and make buffers for the activations that do."""
        queue = self._queue
        while queue and (isinstance(queue[0].transfer, Pending) or queue[0].transfer.has_come()):
            self._post_next()
        for message, transfer in queue:
            lacks_buffers = isinstance(transfer, Incoming) and message not in self._pending
            if lacks_buffers and (spec := self._latest_specs.get(message.source)):
                self._pending[message] = self._transport.incoming(spec, self._placement[message.source])

    def post_all(self) -> None:
        while self._queue:
            self._post_next()

    def _post_through(self, message: Message) -> None:
        while any(queued.message == message for queued in self._queue):
            self._post_next()
        self.post_ready()

    def _post_next(self) -> None:
        message, transfer = self._queue.popleft()
        if isinstance(transfer, Pending):
            self._transport.post(transfer)
            return
        partner, reserved = self._placement[message.source], self._pending.get(message)
        received = self._transport.receive_activation(transfer, partner, reserved)
        self.activations[message], self._pending[message] = received
        self._latest_specs[message.source] = self._pending[message].spec

    def wait_for_streams(self, message: Message) -> list[Tensor] | None:
        """Return the streams that come with a gradient from another rank, or None if it is this rank's."""
        self._post_through(message)
        if message not in self._pending:
            return None
        pending = self._pending_streams.pop(message, None)
        self.gradients[message] = Gradient([], self._transport.arrived(pending) if pending else [])
        return self.gradients[message].streams

    def wait_for(self, message: Message) -> None:
        self._post_through(message)
        if (pending := self._pending.pop(message, None)) is None:
            return
        if message.forward:
            self.activations[message].tensors = self._transport.arrived(pending)
        else:
            grads = self._transport.gradients_arrived(pending)
            self.gradients[message].tensors = self._layouts.pop(message).unpack(grads)
