"""Holds one step's messages from the pass that makes them to the pass that takes them.

Between stages on one rank a message only waits here. Between ranks, the program's transfers move it.
A gradient's streams travel before its tensors, so that the stage upstream can start its rerun sooner.
"""

from itertools import pairwise

from torch import Tensor

from revpipe.distributed.transport import Pending, Transport
from revpipe.layers.activation import Activation, Gradient, GradientLayout
from revpipe.schedule.actions import Message, Pass, Program, Schedule, Transfer


class Mailbox:
    def __init__(self, schedule: Schedule, program: Program, transport: Transport) -> None:
        self._placement, self._transport = schedule.placement, transport
        self.activations: dict[Message, Activation] = {}
        self.gradients: dict[Message, Gradient] = {}
        self._layouts: dict[Message, GradientLayout] = {}
        self._pending: dict[Message, Pending] = {}
        self._pending_streams: dict[Message, Pending] = {}
        self._headers = {
            action.message: transport.expect_header(action.partner)
            for action in program
            if isinstance(action, Transfer) and action.kind == "recv" and action.message.forward
        }
        started = (action for action in program if action.kind != "release")
        self._sends_after_pass = {
            action.message
            for before, action in pairwise(started)
            if isinstance(before, Pass) and isinstance(action, Transfer) and action.kind == "send"
        }

    def expect_answer(self, message: Message, with_streams: bool) -> None:
        """Note how the gradient of that activation will travel, if it has to."""
        if self._placement[message.source] != self._placement[message.target]:
            answer = Message(message.target, message.source, message.microbatch)
            self._layouts[answer] = GradientLayout.answering(self.activations[message], with_streams)

    def transfer(self, action: Transfer) -> None:
        kind, message, partner = action
        transport = self._transport
        if kind == "release":
            if message in self._pending_streams:
                transport.wait(self._pending_streams.pop(message))
            transport.wait(self._pending.pop(message))
        elif kind == "send" and message.forward:
            self._pending[message] = transport.send_activation(self.activations.pop(message), partner)
        elif kind == "send":
            gradient = self.gradients.pop(message)
            self._send_streams(message, gradient.streams)
            layout = self._layouts.pop(message)
            self._pending[message] = transport.send_gradients(
                layout.pack(gradient.tensors), layout.gradients, partner
            )
        elif message.forward:
            self.activations[message], self._pending[message] = transport.receive_activation(
                self._headers.pop(message), partner
            )
        else:
            layout = self._layouts[message]
            if layout.streams:
                self._pending_streams[message] = transport.receive(layout.streams, partner)
            self._pending[message] = transport.receive_gradients(layout.gradients, partner)

    def send_ahead(self, message: Message, streams: list[Tensor]) -> None:
        """Send the streams from within the pass, but only if they are the next transfer anyway."""
        if message in self._sends_after_pass:
            self._send_streams(message, streams)

    def _send_streams(self, message: Message, streams: list[Tensor]) -> None:
        if self._layouts[message].streams and message not in self._pending_streams:
            self._pending_streams[message] = self._transport.send(streams, self._placement[message.target])

    def wait_for_streams(self, message: Message) -> list[Tensor] | None:
        """Return the streams that come with a gradient from another rank, or None if it is this rank's."""
        if message not in self._pending:
            return None
        pending = self._pending_streams.pop(message, None)
        self.gradients[message] = Gradient([], self._transport.arrived(pending) if pending else [])
        return self.gradients[message].streams

    def wait_for(self, message: Message | None) -> None:
        if message is None or message not in self._pending:
            return
        pending = self._pending.pop(message)
        if message.forward:
            self.activations[message].tensors = self._transport.arrived(pending)
        else:
            grads = self._transport.gradients_arrived(pending)
            self.gradients[message].tensors = self._layouts.pop(message).unpack(grads)
