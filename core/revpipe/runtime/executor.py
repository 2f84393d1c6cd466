"""Follows one rank's program over one batch: the passes of its stages, and the transfers between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from revpipe import tree
from revpipe.layers import extras
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.audit import Audit
from revpipe.layers.context import Autocast, StepContext
from revpipe.layers.graph import Deferred, Grads
from revpipe.layers.random_state import random_state_kept
from revpipe.runtime.batch import Batch
from revpipe.runtime.loss.criteria import own_leaf
from revpipe.runtime.mailbox import Mailbox
from revpipe.runtime.stage import Tape
from revpipe.runtime.worker import Worker
from revpipe.schedule.actions import Message, Pass, Transfer
from revpipe.spans import span
from revpipe.streams import checks

_SPANS = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}


class Ending(Protocol):
    """What becomes of the last stage's outputs."""

    @property
    def criteria(self) -> Sequence[Any]:
        """One for each microbatch, or none."""

    def take(self, microbatch: int, output: Activation, ctx: StepContext) -> None: ...

    def gradients(self, microbatch: int) -> Grads: ...


@dataclass(frozen=True)
class Work:
    """What an Executor is to do."""

    batch: Batch
    sizes: Sequence[int]  # of its microbatches
    samples: int  # in all replicas
    key: tuple[int, ...]  # to the random numbers
    autocast: Autocast
    training: bool = False
    dry: bool = False
    waits: bool = False  # no backward pass may begin before the last forward pass is over
    gain: float = 1.0  # a factor on all gradients
    audit: Audit | None = None


class Executor:
    def __init__(self, worker: Worker, work: Work, ending: Ending) -> None:
        self._worker, self._mesh, self.work, self._ending = worker, worker.mesh, work, ending
        self._stages = worker.stages(work.waits)
        self._token, self.collector = object(), extras.Collector(work.gain)
        self.records: dict[tuple[int, int], checks.Record] = {}
        self.side: dict[int, dict[str, Any]] = {}
        self.input_grads: list[tuple[Tensor, Tensor]] = []
        self._uploads: dict[str, Any] = {}  # the side inputs of the present pass, on the device
        self._tapes: dict[tuple[int, int], Tape] = {}  # by stage and microbatch, from F to B or I
        self._deferred: dict[tuple[int, int], Deferred] = {}  # likewise, from I to W

    def run(self) -> None:
        mesh, work = self._mesh, self.work
        self._schedule, program = self._worker.program(work.training, len(work.sizes), work.waits)
        # Backward runs outside autocast, as torch asks; it is switched on for each forward and rerun.
        with (
            mesh.watchdog.reporting_errors(),
            random_state_kept(mesh.device),
            torch.autocast(mesh.device.type, enabled=False, cache_enabled=False),
            self._worker.tied.catching_strays(),
        ):
            self._mailbox = Mailbox(self._schedule, program, self._worker.transport)
            for action in program:
                if isinstance(action, Transfer):
                    self._mailbox.transfer(action)
                else:
                    self._compute(action)

    def _compute(self, action: Pass) -> None:
        if self._mesh.nccl and self._mesh.pp_size > 1:
            # A message's memory cannot be reused until the GPU is done with it. If the host queued
            # several passes ahead, a rank's memory would grow with the number of microbatches.
            self._mesh.watchdog.await_gpu()
        if (message := self._schedule.consumes(action)) and not message.forward:
            self._rerun_ahead(action, message)
        self._mailbox.wait_for(message)
        with span(_SPANS[action.kind], action):
            if action.kind == "F":
                self._forward(action)
            elif action.kind == "W":
                jobs = self._deferred.pop((action.stage, action.microbatch))
                while jobs:
                    jobs.pop(0)()
            else:
                self._backward(action)
        self._uploads.clear()

    def _forward(self, action: Pass) -> None:
        stage, microbatch = self._stages[action.stage], action.microbatch
        ctx = self._context(microbatch)
        output, tape = stage.forward(self._input_of(action), ctx)
        if self.work.training:
            self._tapes[action.stage, microbatch] = tape
        if message := self._schedule.produces(action):
            self._mailbox.activations[message] = output
            if self.work.training:
                self._mailbox.expect_answer(message, stage.needs_output)
        else:
            self._ending.take(microbatch, output, ctx)

    def _input_of(self, action: Pass) -> Activation:
        if not (message := self._schedule.consumes(action)):
            assert self.work.batch.inputs is not None
            return Activation.of(self.work.batch.inputs[action.microbatch]).to(self._mesh.device)
        if self.work.training:
            self._mailbox.expect_answer(message, self._stages[action.stage].returns_input)
        return self._mailbox.activations.pop(message)

    def _context(self, microbatch: int) -> StepContext:
        work, criteria = self.work, self._ending.criteria
        return StepContext(
            self._mesh.device,
            work.autocast,
            self.side_leaves(microbatch),
            (*work.key, microbatch),
            work.training,
            criterion=criteria[microbatch] if criteria else None,
            local_side=self._worker.local_side,
            audit=work.audit,
            share=work.sizes[microbatch] / (work.samples or 1),
            dry=work.dry,
            step=self._token,
            records=self.records,
            collector=self.collector,
            uploads=self._uploads,
        )

    def side_leaves(self, microbatch: int) -> dict[str, Any]:
        """Leaves of our own catch the gradients, which reach the caller's tensors once, summed over ranks."""
        if microbatch not in self.side:
            given = {name: pieces[microbatch % len(pieces)] for name, pieces in self.work.batch.side.items()}
            self.side[microbatch] = tree.map_tensors(given, own_leaf)
        return self.side[microbatch]

    def _rerun_ahead(self, action: Pass, message: Message) -> None:
        """The first rerun of a backward pass needs no gradient, so it fills the time of waiting for one."""
        if (streams := self._mailbox.wait_for_streams(message)) is not None:
            with span("backward", action):
                self._stages[action.stage].rerun_last(self._tapes[action.stage, action.microbatch], streams)

    def _backward(self, action: Pass) -> None:
        stage, key = self._stages[action.stage], (action.stage, action.microbatch)
        deferred = self._deferred.setdefault(key, []) if action.kind == "I" else None
        message = self._schedule.produces(action)
        send_ahead = partial(self._mailbox.send_ahead, message) if message else None
        gradient = stage.backward(self._tapes.pop(key), self._gradient_of(action), deferred, send_ahead)
        if message:
            self._mailbox.gradients[message] = gradient
            return
        assert self.work.batch.inputs is not None
        given = tree.flatten(self.work.batch.inputs[action.microbatch])[0]
        for tensor, grad in zip(given, gradient.tensors, strict=True):
            if tensor.requires_grad and grad is not None:
                self.input_grads.append((tensor, grad))

    def _gradient_of(self, action: Pass) -> Gradient:
        if message := self._schedule.consumes(action):
            return self._mailbox.gradients.pop(message)
        return Gradient(self._ending.gradients(action.microbatch))
