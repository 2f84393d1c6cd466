"""A stage whose layers run from within the model's own forward."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from revpipe.distributed.tied import Scope
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.blocks import Block, Outer
from revpipe.layers.context import StepContext
from revpipe.layers.graph import Deferred
from revpipe.layers.layer import Layer
from revpipe.layers.policies import policy_named
from revpipe.runtime.replay.needs import Needs
from revpipe.runtime.replay.visit import Visit
from revpipe.runtime.replay.wiring import WiredTape
from revpipe.runtime.stage import Stage, Tape


def make_stage(
    layers: Sequence[Layer],
    policies: Sequence[str],
    after_inverted: bool,
    immediate: bool = False,
    whole_backward: bool = False,
    scope_of: Callable[[int], Scope | None] = lambda index: None,
    needs: Needs | None = None,
) -> Stage:
    """The kind of Stage that those layers need."""
    if layers[0].host is None:
        return Stage(layers, policies, after_inverted, immediate, whole_backward, scope_of)
    return HostedStage(layers, policies, after_inverted, immediate, scope_of, needs or Needs())


def _possible(layer: Layer, policy: str) -> str:
    """Forward's own code is never rerun, so a block cannot have its input recomputed, and keeps it."""
    if isinstance(layer, Outer):
        return "store"
    return "checkpoint" if isinstance(layer, Block) and policy_named(policy).rebuilds_input else policy


class HostedStage(Stage):
    """Its messages have the two streams, at a cut among reversible layers, and then forward's tensors."""

    def __init__(
        self,
        layers: Sequence[Layer],
        policies: Sequence[str],
        after_inverted: bool,
        immediate: bool,
        scope_of: Callable[[int], Scope | None],
        needs: Needs,
    ) -> None:
        super().__init__(layers, list(map(_possible, layers, policies)), after_inverted, scope_of=scope_of)
        self._needs = needs
        self._stores_loss = immediate or policies[-1] == "store"

    def forward(self, x: Activation, ctx: StepContext) -> tuple[Activation, Tape]:
        for index in self._indices:
            ctx.seed(index, 0)
        with torch.set_grad_enabled(ctx.training or ctx.dry), ctx.autocast.applied():
            visit = Visit(self, ctx, self._needs)
            return visit.run(x, self._stores_loss), visit.tape

    def backward(
        self,
        tape: Tape,
        gradient: Gradient,
        deferred: Deferred | None,
        send_ahead: Callable[[list[Tensor]], None] | None = None,
    ) -> Gradient:
        assert isinstance(tape, WiredTape)
        streams = len(gradient.tensors) - len(tape.outputs)
        tape.gradients.add(tape.outputs, gradient.tensors[streams:])
        del gradient.tensors[streams:]
        gradient = super().backward(tape, gradient, deferred, send_ahead)
        gradient.tensors = [*(gradient.tensors or [None] * tape.streams), *tape.gradients.take(tape.inputs)]
        return gradient
