"""Runs one rank's program for one batch."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch.profiler import record_function

from revpipe.pipeline.flow import Backflow, Flow, Reply
from revpipe.pipeline.graph import Postponed
from revpipe.pipeline.ops import Backward, Context
from revpipe.pipeline.stage import Stage
from revpipe.pipeline.transport import Pending, Transport
from revpipe.schedule.actions import Message, Pass, Program, Schedule, Transfer

_SPANS = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}


class Ends(Protocol):
    """Where microbatches enter and leave the pipeline."""

    device: torch.device
    training: bool

    def context(self, microbatch: int) -> Context: ...
    def enter(self, microbatch: int) -> Flow: ...
    def turn(self, microbatch: int, output: Flow) -> Backflow: ...
    def leave(self, microbatch: int, back: Backflow) -> None: ...


class Executor:
    def __init__(
        self, schedule: Schedule, stages: Mapping[int, Stage], transport: Transport, ends: Ends
    ) -> None:
        self._schedule, self._stages, self._transport, self._ends = schedule, stages, transport, ends
        self._flows: dict[Message, Flow] = {}
        self._backs: dict[Message, Backflow] = {}
        self._replies: dict[Message, Reply] = {}
        self._pending: dict[Message, Pending] = {}
        self._turned: dict[int, Backflow] = {}
        self._backwards: dict[tuple[int, int], Backward] = {}
        self._postponed: dict[tuple[int, int], Postponed] = {}

    def run(self, program: Program) -> None:
        for action in program:
            if isinstance(action, Transfer):
                self._transfer(action)
                continue
            self._await(self._schedule.consumes(action))
            with record_function(f"revpipe.{_SPANS[action.kind]} {action}"):
                if action.kind == "F":
                    self._forward(action)
                elif action.kind == "W":
                    jobs = self._postponed.pop((action.stage, action.microbatch))
                    while jobs:
                        jobs.pop(0)()
                else:
                    self._backward(action)

    def _transfer(self, action: Transfer) -> None:
        kind, message, peer = action
        transport = self._transport
        if kind == "release":
            transport.wait(self._pending.pop(message))
        elif kind == "send" and message.forward:
            self._pending[message] = transport.send_flow(self._flows.pop(message), peer)
        elif kind == "send":
            tensors = self._replies.pop(message).pack(self._backs.pop(message), self._ends.device)
            self._pending[message] = transport.send(tensors, peer)
        elif message.forward:
            self._flows[message], self._pending[message] = transport.receive_flow(peer)
        else:
            reply = self._replies[message]
            self._pending[message] = transport.receive(reply.grads + reply.streams, peer)

    def _await(self, message: Message | None) -> None:
        if message is None or message not in self._pending:
            return
        tensors = self._transport.arrived(self._pending.pop(message))
        if message.forward:
            self._flows[message].tensors = tensors
        else:
            self._backs[message] = self._replies.pop(message).unpack(tensors)

    def _expect_reply(self, message: Message, flow: Flow, with_streams: bool) -> None:
        places = self._schedule.placement
        if self._ends.training and places[message.source] != places[message.target]:
            self._replies[Message(message.target, message.source, message.microbatch)] = flow.reply(
                with_streams
            )

    def _forward(self, action: Pass) -> None:
        stage, microbatch = self._stages[action.stage], action.microbatch
        if taken := self._schedule.consumes(action):
            flow = self._flows.pop(taken)
            self._expect_reply(taken, flow, stage.sends_streams)
        else:
            flow = self._ends.enter(microbatch)
        backward = stage.forward(flow, self._ends.context(microbatch))
        if self._ends.training:
            self._backwards[action.stage, microbatch] = backward
        if given := self._schedule.produces(action):
            self._flows[given] = flow
            self._expect_reply(given, flow, stage.wants_streams)
        else:
            self._turned[microbatch] = self._ends.turn(microbatch, flow)

    def _backward(self, action: Pass) -> None:
        key, taken = (action.stage, action.microbatch), self._schedule.consumes(action)
        back = self._backs.pop(taken) if taken else self._turned.pop(action.microbatch)
        self._backwards.pop(key)(back, self._postponed.setdefault(key, []) if action.kind == "I" else None)
        if given := self._schedule.produces(action):
            self._backs[given] = back
        else:
            self._ends.leave(action.microbatch, back)
