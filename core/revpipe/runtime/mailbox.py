"""Holds one step's messages from the pass that makes them to the pass that takes them.

Between stages on one rank a message only waits here. Between ranks, the program's transfers move it.
"""

import torch

from revpipe.distributed.transport import Pending, Transport
from revpipe.layers.activation import Activation, Gradient, GradientLayout
from revpipe.schedule.actions import Message, Program, Schedule, Transfer


class Mailbox:
    def __init__(
        self, schedule: Schedule, program: Program, transport: Transport, device: torch.device
    ) -> None:
        self._placement, self._transport, self._device = schedule.placement, transport, device
        self.activations: dict[Message, Activation] = {}
        self.gradients: dict[Message, Gradient] = {}
        self._layouts: dict[Message, GradientLayout] = {}
        self._pending: dict[Message, Pending] = {}
        self._headers = {
            action.message: transport.expect_header(action.peer)
            for action in program
            if isinstance(action, Transfer) and action.kind == "recv" and action.message.forward
        }

    def expect_answer(self, message: Message, with_streams: bool) -> None:
        """Note how the gradient of that activation will travel, if it has to."""
        if self._placement[message.source] != self._placement[message.target]:
            answer = Message(message.target, message.source, message.microbatch)
            self._layouts[answer] = GradientLayout.answering(self.activations[message], with_streams)

    def transfer(self, action: Transfer) -> None:
        kind, message, peer = action
        transport = self._transport
        if kind == "release":
            transport.wait(self._pending.pop(message))
        elif kind == "send" and message.forward:
            self._pending[message] = transport.send_activation(self.activations.pop(message), peer)
        elif kind == "send":
            tensors = self._layouts.pop(message).pack(self.gradients.pop(message), self._device)
            self._pending[message] = transport.send(tensors, peer)
        elif message.forward:
            self.activations[message], self._pending[message] = transport.receive_activation(
                self._headers.pop(message), peer
            )
        else:
            layout = self._layouts[message]
            self._pending[message] = transport.receive(layout.gradients + layout.streams, peer)

    def wait_for(self, message: Message | None) -> None:
        if message is None or message not in self._pending:
            return
        tensors = self._transport.arrived(self._pending.pop(message))
        if message.forward:
            self.activations[message].tensors = tensors
        else:
            self.gradients[message] = self._layouts.pop(message).unpack(tensors)
