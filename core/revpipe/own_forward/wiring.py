"""Connects a stage's layers in backward. They take and give gradients by the tensors' numbers."""

from dataclasses import dataclass, field

from torch import Tensor

from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.graph import Deferred
from revpipe.layers.layer import Saved
from revpipe.own_forward.inline import InlineGraph, NumberedGradients
from revpipe.policies.segments import Entry


class WiredTape(list[Entry]):
    def __init__(self) -> None:
        super().__init__()
        self.gradients = NumberedGradients()
        self.inputs: list[int] = []  # the tensors that came to the stage
        self.outputs: list[int] = []  # and those that left it
        self.streams = 0  # how many came before the inputs


@dataclass(slots=True)
class Wired(Saved):
    """It runs one layer's backward: through the inline graph that followed it, and then through its `saved`.

    Where `inputs` or `outputs` is None, the layer has the two streams there, which the stage hands on.
    """

    gradients: NumberedGradients
    saved: Saved | None = None
    inputs: list[int] | None = None
    outputs: list[int] | None = None
    leaves: dict[int, Tensor] = field(default_factory=dict)  # they catch a branch's other gradients
    inline: InlineGraph | None = None

    def prepare_backward(self, streams: list[Tensor]) -> list[Tensor]:
        return self.saved.prepare_backward(streams) if self.saved else []

    def prefetch(self) -> None:
        if self.saved:
            self.saved.prefetch()

    def recompute(self, x: Activation, keep_graph: bool) -> Activation:
        assert self.saved
        return self.saved.recompute(x, keep_graph)

    def invert(self, streams: list[Tensor]) -> list[Tensor]:
        return self.saved.invert(streams) if self.saved else []

    def backward(self, gradient: Gradient, deferred: Deferred | None) -> Gradient:
        gradients = self.gradients
        if self.inline:
            self.inline.backward(gradients, deferred)
        if not self.saved:
            return gradient
        if self.outputs is not None:
            gradient = Gradient(gradients.take(self.outputs))
        gradient = self.saved.backward(gradient, None if self.leaves else deferred)
        gradients.add(list(self.leaves), [leaf.grad for leaf in self.leaves.values()])
        if self.inputs is None:
            return gradient
        gradients.add(self.inputs, gradient.tensors)
        return Gradient([])
