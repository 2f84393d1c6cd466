"""A segment is consecutive layers of a stage that get their inputs back in the same way.

    Kept             each layer has kept what its policy needs
    NestedGroup      the first layer's input is kept, and the layers run forward again for the others' inputs
    Inverted         the output comes back with the gradient, and each branch is inverted in its turn
    InvertedAtOnce   all branches are inverted first, and then run forward for their graphs
    Recomputed       the first layer's input is kept, and all layers run forward again for their graphs
    Restarted        as Recomputed, but the branches at its end run only for the output, and are then inverted

A segment runs its layers for the runtime, and tells the planner what it adds to their own costs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Final

from torch import Tensor

from revpipe.layers.activation import Activation
from revpipe.layers.context import StepContext
from revpipe.layers.coupling import Coupling
from revpipe.layers.direct import Loop
from revpipe.layers.layer import Layer, Saved
from revpipe.layers.policy import Policy
from revpipe.layers.rerun import LayerRun
from revpipe.policies.chain import chained
from revpipe.policies.nested import Nested
from revpipe.policies.registry import KEEPING
from revpipe.policies.rerun import Rerun, Restart, Reverse
from revpipe.policies.store import Store
from revpipe.streams.formats import ExactStream

REBUILT_STREAMS: Final = None  # it stands for the streams that a layer's backward pass has yet to rebuild


@dataclass(slots=True)
class Entry:
    """What one layer's forward pass left for its backward pass."""

    index: int  # of the layer
    segment: "Segment"
    saved: Saved
    streams_back: list[Tensor] | None  # those that go back with its gradient, if any, or REBUILT_STREAMS
    input: Activation | None = None  # for the layers from this one on, which are recomputed
    recomputed: bool = False
    ready: bool = False  # its backward pass can begin
    nested: Nested | None = None  # its policy, from which the next layer of its group gets its input


Tape = list[Entry]  # what one microbatch's forward pass through a stage left


@dataclass(frozen=True)
class Segment(ABC):
    layers: Sequence[Layer]
    policies: Sequence[str]  # one for each layer
    returns_input: bool  # with the gradient, since the layer before it is inverted

    needs_output: ClassVar[bool] = False  # back from the layer after it
    holds_rebuilt_input: ClassVar[bool] = False  # through the backward passes of all its layers
    rebuilds_inputs: ClassVar[bool] = (
        False  # all but its last layer run once more, for the later ones' inputs
    )

    def units(self, may_share_graph: Callable[[Layer], bool]) -> Sequence[Layer]:
        """Return what the stage has to pass to `forward`, in turn."""
        return self.layers

    def may_loop(self, layer: Layer) -> bool:
        """Say whether that branch on an exact stream may be passed to `forward_in_loop`."""
        return False

    def forward_in_loop(
        self, layers: Sequence[Coupling], x: Activation, ctx: StepContext, tape: Tape
    ) -> tuple[Activation, int]:
        """Act like `forward` for as many of those branches as are plain, and also return their number."""
        first, inverted = layers[0], self.needs_output
        assert isinstance(first.stream, ExactStream)
        streams, loop = self.streams_to_return(first, x), Loop(x, ctx, first.stream, inverted)
        x = loop.forward(layers, x, in_place=inverted or not streams)
        tape.append(Entry(first.index, self, loop, streams))
        return x, len(loop.steps)

    def reruns(self, layer: Layer) -> bool:
        return True

    @abstractmethod
    def forward(self, layer: Any, x: Activation, ctx: StepContext, tape: Tape) -> Activation:
        """Take over `x`, run one of its layers, and add an entry to the tape."""

    def streams_to_return(self, layer: Layer, x: Activation) -> list[Tensor] | None:
        """Return the `streams_back` for the entry of a layer whose input is `x`."""
        is_wanted = self.returns_input and layer.index == self.layers[0].index and any(x.needs_grad)
        return x.tensors[:] if is_wanted else []

    def prepare(self, tape: Tape, streams: list[Tensor]) -> None:
        """Make the tape's last layer ready for backward. `streams` came back with its gradient."""
        tape[-1].saved.prepare_backward(streams)

    # For the planner. The layers are counted from the segment's first.

    @property
    def extra_input(self) -> float:
        """The part of its input that it holds, beyond what its first layer would hold alone."""
        return 0.0

    @property
    def rebuilt_together(self) -> int:
        """The number of layers whose graphs are all rebuilt before the backward pass of any."""
        return 0

    @property
    def run_twice_from(self) -> int:
        """The layers from this one on are rerun twice."""
        return len(self.layers)

    @property
    def prefetched(self) -> Sequence[int]:
        """The layers whose inputs come back while the next layer's backward pass runs."""
        return ()


class Kept(Segment):
    def _policy_of(self, layer: Layer) -> type[Policy]:
        return KEEPING[self.policies[layer.index - self.layers[0].index]]

    def units(self, may_share_graph: Callable[[Layer], bool]) -> Sequence[Layer]:
        return chained(self.layers, lambda layer: self._policy_of(layer) is Store and may_share_graph(layer))

    def may_loop(self, layer: Layer) -> bool:
        return self._policy_of(layer) is Store

    def reruns(self, layer: Layer) -> bool:
        return self._policy_of(layer).reruns

    def forward(self, layer: Layer, x: Activation, ctx: StepContext, tape: Tape) -> Activation:
        streams = self.streams_to_return(layer, x)
        x, saved = layer.forward(x, self._policy_of(layer), ctx)
        tape.append(Entry(layer.index, self, saved, streams))
        return x

    @property
    def extra_input(self) -> float:
        if not self.returns_input:
            return 0.0
        first = self.layers[0]
        if not self._policy_of(first).holds_input:
            return 1.0
        return 0.5 if first.invertible else 0.0  # a branch reads, and so holds, one of the two streams

    @property
    def prefetched(self) -> Sequence[int]:
        return [place for place, policy in enumerate(self.policies) if policy == "offload"]


class NestedGroup(Kept):
    rebuilds_inputs = True

    def forward(self, layer: Layer, x: Activation, ctx: StepContext, tape: Tape) -> Activation:
        streams, policies = self.streams_to_return(layer, x), []

        def policy(run: LayerRun) -> Nested:
            policies.append(Nested(run, tape[-1].nested if tape and tape[-1].segment is self else None))
            return policies[0]

        x, saved = layer.forward(x, policy, ctx)
        tape.append(Entry(layer.index, self, saved, streams, nested=policies[0]))
        return x


class Inverted(Segment):
    needs_output = True

    def may_loop(self, layer: Layer) -> bool:
        return True

    def forward(self, layer: Coupling, x: Activation, ctx: StepContext, tape: Tape) -> Activation:
        streams = self.streams_to_return(layer, x)
        x, saved = layer.forward(x, Reverse, ctx, inverted=True)
        tape.append(Entry(layer.index, self, saved, streams))
        return x

    def streams_to_return(self, layer: Layer, x: Activation) -> list[Tensor] | None:
        return REBUILT_STREAMS if self.returns_input or layer is not self.layers[0] else []

    def prepare(self, tape: Tape, streams: list[Tensor]) -> None:
        entry = tape[-1]
        if (rebuilt := entry.saved.prepare_backward(streams)) and entry.streams_back is REBUILT_STREAMS:
            entry.streams_back = rebuilt  # the stage can now send them ahead of the gradient


class InvertedAtOnce(Segment):
    """It is a baseline, whose memory grows with its depth."""

    needs_output = True
    holds_rebuilt_input = True

    def forward(self, layer: Coupling, x: Activation, ctx: StepContext, tape: Tape) -> Activation:
        # From a float stream the inputs come back with an error, so the results cannot be compared.
        x, saved = layer.forward(x, Rerun if layer.stream.exact else Reverse, ctx, inverted=True)
        tape.append(Entry(layer.index, self, saved, []))
        return x

    def streams_to_return(self, layer: Layer, x: Activation) -> list[Tensor] | None:
        return []

    def prepare(self, tape: Tape, streams: list[Tensor]) -> None:
        start = len(tape)
        while start and tape[start - 1].segment is self:
            if not (rebuilt := tape[start - 1].saved.invert(streams)):
                break
            streams = rebuilt
            start -= 1
        if start < len(tape):
            tape[start].streams_back = streams
            tape[start].input = Activation(streams, [True, True])
            _recompute(tape)

    @property
    def rebuilt_together(self) -> int:
        return len(self.layers)

    @property
    def run_twice_from(self) -> int:
        return 0


class Recomputed(Segment):
    def forward(self, layer: Layer, x: Activation, ctx: StepContext, tape: Tape) -> Activation:
        streams, kept = self.streams_to_return(layer, x), None
        if not tape or tape[-1].segment is not self or tape[-1].ready:
            kept = x.clone() if layer.invertible else x  # a branch takes its input apart
        x, saved = self._run(layer, x, ctx)
        tape.append(Entry(layer.index, self, saved, streams, kept))
        return x

    def _run(self, layer: Any, x: Activation, ctx: StepContext) -> tuple[Activation, Saved]:
        return layer.forward(x, Rerun, ctx)  # type: ignore[no-any-return]

    def prepare(self, tape: Tape, streams: list[Tensor]) -> None:
        _recompute(tape)

    @property
    def extra_input(self) -> float:
        return float(self.layers[0].invertible)

    @property
    def rebuilt_together(self) -> int:
        return len(self.layers)


class Restarted(Recomputed):
    """It ends the stage, and so spares the next stage from sending the streams back."""

    @cached_property
    def run_twice_from(self) -> int:
        return max(place for place, layer in enumerate(self.layers) if layer.begins_streams)

    @property
    def rebuilt_together(self) -> int:
        return self.run_twice_from

    def _is_inverted(self, index: int) -> bool:
        return index >= self.layers[self.run_twice_from].index

    def _run(self, layer: Any, x: Activation, ctx: StepContext) -> tuple[Activation, Saved]:
        if self._is_inverted(layer.index):
            return layer.forward(x, Restart, ctx, inverted=True)  # type: ignore[no-any-return]
        return super()._run(layer, x, ctx)

    def streams_to_return(self, layer: Layer, x: Activation) -> list[Tensor] | None:
        return REBUILT_STREAMS if self._is_inverted(layer.index) else super().streams_to_return(layer, x)

    def prepare(self, tape: Tape, streams: list[Tensor]) -> None:
        if not tape[-1].recomputed:
            output = _recompute(tape, keeps_graph=lambda index: not self._is_inverted(index))
            if tape[-1].ready:
                return
            streams[:] = output.tensors
        tape[-1].saved.prepare_backward(streams)


def _recompute(tape: Tape, keeps_graph: Callable[[int], bool] = lambda index: True) -> Activation:
    """Run forward again from the last entry that has an input, and return the output."""
    start = max(place for place, entry in enumerate(tape) if entry.input is not None)
    x, tape[start].input = tape[start].input, None
    assert x is not None
    for entry in tape[start:]:
        entry.recomputed, entry.ready = True, keeps_graph(entry.index)
        x = entry.saved.recompute(x, keep_graph=entry.ready)
    return x
