"""Follows one rank's program over one batch: its stages' passes, their transfers, and the replicas' means.

`torch.distributed.pipelining` cannot do this. It allows one gradient for each forward tensor, where a
reversed stage gets its streams back too, and it keeps a receive buffer for every microbatch.
"""

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from revpipe import _torch
from revpipe.cutting.stage import Stage, run_jobs
from revpipe.distributed.buckets import Averaging
from revpipe.distributed.transport import Transport
from revpipe.errors import RankError
from revpipe.fingerprints import is_dense
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.graph import Deferred
from revpipe.policies.segments import Tape
from revpipe.runtime.mailbox import Mailbox
from revpipe.runtime.microbatches import Microbatches
from revpipe.schedule.actions import Message, Pass, Program, Schedule, Transfer
from revpipe.spans import span

_SPANS = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}


class _BetweenLayers:
    """What goes on within a pass. The layers' contexts hold it, so it must not lead back to them."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self.averaging: Averaging | None = None  # during a pass that completes its stage's gradients

    def __call__(self, layer: int) -> None:
        self._mailbox.post_ready()
        if self.averaging:
            self.averaging.start_from(layer)


class Executor:
    """`stages` are this rank's by number. It lives for one run of the program."""

    def __init__(
        self,
        schedule: Schedule,
        program: Program,
        stages: Mapping[int, Stage],
        transport: Transport,
        microbatches: Microbatches,
        averaging: Averaging | None,
    ) -> None:
        self._schedule, self._program, self._stages = schedule, program, stages
        self._transport, self._microbatches = transport, microbatches
        self._averaging = averaging
        self._has_backward = microbatches.work.has_backward
        self._mailbox = Mailbox(schedule, program, transport)
        self._after_layer = _BetweenLayers(self._mailbox)
        self._tapes: dict[tuple[int, int], Tape] = {}  # by stage and microbatch, from F to B or I
        self._deferred: dict[tuple[int, int], Deferred] = {}  # likewise, from I to W

    def run(self) -> None:
        for action in self._program:
            if isinstance(action, Transfer):
                self._mailbox.transfer(action)
            elif isinstance(action, Pass):
                self._run_pass(action)
            elif self._averaging:
                self._mailbox.post_all()  # so that all replicas issue transfers and reductions in one order
                self._after_layer.averaging = self._averaging
        if self._averaging:
            self._averaging.finish()

    def _run_pass(self, action: Pass) -> None:
        try:
            self._compute(action)
        except RankError:
            raise  # it is another rank's, and says where that one was
        except Exception as error:
            error.add_note(self._place_of(action))
            raise
        self._after_layer.averaging = None

    def _place_of(self, action: Pass) -> str:
        direction, sizes = "forward" if action.kind == "F" else "backward", self._microbatches.work.sizes
        place = f"in the {direction} pass of microbatch {action.microbatch}"
        if self._microbatches.work.is_trial:  # its microbatches need not be the batch's
            return place
        start = sum(sizes[: action.microbatch])
        return f"{place}, which has the samples [{start}:{start + sizes[action.microbatch]}]"

    def _compute(self, action: Pass) -> None:
        self._transport.await_device()
        if message := self._schedule.consumes(action):
            if not message.forward:
                self._rerun_ahead(action, message)
            self._mailbox.wait_for(message)
        self._mailbox.post_ready()
        with span(_SPANS[action.kind], action):
            if action.kind == "F":
                self._forward(action)
            elif action.kind == "W":
                run_jobs(self._deferred.pop((action.stage, action.microbatch)))
            else:
                self._backward(action)
        self._microbatches.end_pass()

    def _forward(self, action: Pass) -> None:
        stage, microbatch = self._stages[action.stage], action.microbatch
        ctx = self._microbatches.context(microbatch, self._after_layer)
        output, tape = stage.forward(self._input_of(action), ctx)
        if self._has_backward:
            self._tapes[action.stage, microbatch] = tape
        if message := self._schedule.produces(action):
            self._mailbox.activations[message] = output
            if self._has_backward:
                self._mailbox.expect_answer(message, stage.needs_output)
        else:
            self._microbatches.ending.take(microbatch, output, ctx)

    def _input_of(self, action: Pass) -> Activation:
        if not (message := self._schedule.consumes(action)):
            return self._microbatches.input(action.microbatch)
        if self._has_backward:
            self._mailbox.expect_answer(message, self._stages[action.stage].returns_input)
        return self._mailbox.activations.pop(message)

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
        gradient = stage.backward(
            self._tapes.pop(key), self._gradient_of(action), deferred, send_ahead, self._after_layer
        )
        gradient.tensors = list(map(_unshared, gradient.tensors))
        if message:
            self._mailbox.gradients[message] = gradient
        else:
            self._microbatches.take_input_gradient(action.microbatch, gradient)

    def _gradient_of(self, action: Pass) -> Gradient:
        if message := self._schedule.consumes(action):
            return self._mailbox.gradients.pop(message)
        return Gradient(self._microbatches.ending.gradients(action.microbatch))


def _unshared(grad: Tensor | None) -> Tensor | None:
    """Autograd may have made a view of it a parameter's `.grad`, to which the next microbatch would add."""
    return grad.clone() if grad is not None and is_dense(grad) and _torch.shares_memory(grad) else grad
