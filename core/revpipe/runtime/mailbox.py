"""Holds one step's messages from the pass that makes them to the pass that takes them.

Between stages on one rank a message only waits here. Between ranks, the program's transfers move it.
A gradient's streams travel before its tensors, so that the stage upstream can start its rerun sooner.

An activation's receive needs its header, which has the shapes. Until that has come, the receive waits in a
queue, and so do all later transfers, since they must keep their order. The rank computes meanwhile, and looks
for the header between layers. It stands still only for a transfer that it cannot do without.

A receive's buffers are made as it joins the queue, in the shapes of the activation before it. A step's peak
of memory then does not depend on how soon the headers come.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from revpipe.distributed.frames import Incoming
from revpipe.distributed.transport import Pending, Reserved, Transport
from revpipe.layers.activation import Activation, Buffer, Gradient, GradientLayout
from revpipe.schedule.actions import Message, Pass, Program, Schedule, Transfer


class _Queued(NamedTuple):
    message: Message
    post: Callable[[], None]
    header: Incoming | None = None  # that it waits for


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
            x = self.activations.pop(message)
            announced = self._transport.announce(x, partner)  # at once, so that no queue waits for another
            self._enqueue(message, partial(self._send_activation, message, x, announced))
        elif kind == "send":
            gradient = self.gradients.pop(message)
            if message != self._sent_ahead:
                self._enqueue(message, partial(self._send_streams, message, gradient.streams))
            self._enqueue(message, partial(self._send_gradients, message, gradient.tensors))
        elif message.forward:
            header = self._headers.pop(message)
            reserved = self._transport.reserve(self._latest_specs.get(message.source, []))
            self._enqueue(message, partial(self._receive_activation, message, header, reserved), header)
        else:
            self._enqueue(message, partial(self._receive_gradients, message))

    def send_ahead(self, message: Message, streams: list[Tensor]) -> None:
        """Send the streams from within the pass, but only if they are the next transfer anyway."""
        if message in self._sends_after_pass:
            self._sent_ahead = message
            self._enqueue(message, partial(self._send_streams, message, streams[:]))

    def _enqueue(self, message: Message, post: Callable[[], None], header: Incoming | None = None) -> None:
        self._queue.append(_Queued(message, post, header))
        self.post_ready()

    def post_ready(self) -> None:
        """Post the transfers that wait for no header."""
        queue = self._queue
        while queue and (queue[0].header is None or queue[0].header.has_come()):
            queue.popleft().post()

    def post_all(self) -> None:
        while self._queue:
            self._queue.popleft().post()

    def _post_through(self, message: Message) -> None:
        while any(queued.message == message for queued in self._queue):
            self._queue.popleft().post()
        self.post_ready()

    def _send_activation(self, message: Message, x: Activation, announced: Pending) -> None:
        pending = self._pending[message] = self._transport.send(x.tensors, self._placement[message.target])
        pending.gloo_works += announced.gloo_works

    def _send_streams(self, message: Message, streams: list[Tensor]) -> None:
        if self._layouts[message].streams:
            self._pending_streams[message] = self._transport.send(streams, self._placement[message.target])

    def _send_gradients(self, message: Message, grads: list[Tensor | None]) -> None:
        layout, partner = self._layouts.pop(message), self._placement[message.target]
        self._pending[message] = self._transport.send_gradients(layout.pack(grads), layout.gradients, partner)

    def _receive_activation(self, message: Message, header: Incoming, reserved: Reserved) -> None:
        received = self._transport.receive_activation(header, self._placement[message.source], reserved)
        self.activations[message], self._pending[message] = received
        self._latest_specs[message.source] = self._pending[message].spec

    def _receive_gradients(self, message: Message) -> None:
        layout, partner = self._layouts[message], self._placement[message.source]
        if layout.streams:
            self._pending_streams[message] = self._transport.receive(layout.streams, partner)
        self._pending[message] = self._transport.receive_gradients(layout.gradients, partner)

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
