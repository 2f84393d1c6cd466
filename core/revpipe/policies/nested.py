"""A checkpoint that does not keep what the layer before it has made. Rerunning that layer brings it back.

Backward comes to the last layer of a group first. That reruns the others from the group's first, and leaves
each with its input, as a checkpoint would have kept it. An input that forward's own code has changed between
two blocks is no longer what the first has made, and so is kept.

A stage may have several groups. With only one, a deep stage would hold all its layers' inputs during
backward, and further groups cost no more time.
"""

import weakref
from typing import Any, cast

from torch import Tensor

from revpipe._torch import version
from revpipe.layers.activation import Activation
from revpipe.layers.ordinary import Ordinary
from revpipe.layers.rerun import LayerRun
from revpipe.policies.checkpoint import Checkpoint


class Nested(Checkpoint):
    """`previous` is the policy of the layer before it in its group, for the same microbatch."""

    def __init__(self, run: LayerRun, previous: "Nested | None") -> None:
        super().__init__(run)
        self._previous = previous
        self._lacking: dict[int, int] = {}  # by a place in its input, that in the previous layer's output
        self._made: list[tuple[weakref.ref[Tensor], int]] = []  # its output, with each tensor's version

    def keep(self, tensors: list[Tensor]) -> None:
        kept: list[Any] = list(tensors)
        for source, (made, count) in enumerate(self._previous._made if self._previous else ()):
            for place, tensor in enumerate(tensors):
                if made() is tensor and version(tensor) == count:
                    self._lacking[place], kept[place] = source, None
        self.kept = kept

    def forward(self, x: Activation) -> Activation:
        self._blank = x.with_tensors([])
        output = super().forward(x)
        self._made = [(weakref.ref(tensor), version(tensor)) for tensor in output.tensors]
        return output

    def fetch(self) -> list[Tensor]:
        if not self._saved:  # it will not be rerun, as a frozen layer at the model's start is not
            self.kept = []
            return []
        waiting = [self]
        while waiting[-1]._lacking:
            waiting.append(cast(Nested, waiting[-1]._previous))
        for layer in reversed(waiting[:-1]):
            layer._fill()
        return super().fetch()

    def _fill(self) -> None:
        previous = cast(Nested, self._previous)
        x = cast(Ordinary, previous.run.layer).writable(
            previous._blank.with_tensors(previous.kept), copy=True
        )
        output = previous.restore(x, to_the_end=True)[1]
        assert output is not None
        previous.release()
        for place, source in self._lacking.items():
            self.kept[place] = output.tensors[source]
        self._lacking = {}
