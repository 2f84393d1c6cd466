"""Keep nothing, not even the graph, which too would grow with depth. A rerun makes a new one.

The layer's segment gives it its input again. These policies differ in which reruns they compare with the
first run. One whose output is taken off a stream needs no comparison, since the stream checks it.
"""

from typing import ClassVar

from revpipe.layers.activation import Activation
from revpipe.layers.graph import Graph
from revpipe.layers.policy import Policy


class Rerun(Policy):
    """Every rerun is compared."""

    compares: ClassVar[bool] = True

    def forward(self, x: Activation) -> Activation:
        return self.run.first(x, compare=self.compares)[1]

    def restore(self, x: Activation | None, to_the_end: bool) -> tuple[Graph, Activation | None]:
        assert x is not None
        return self.run.in_new_graph(x)


class Reverse(Rerun):
    """No rerun is compared."""

    compares = False


class Restart(Rerun):
    """The first rerun goes forward, and is compared. The second inverts the branch."""

    def restore(self, x: Activation | None, to_the_end: bool) -> tuple[Graph, Activation | None]:
        restored = super().restore(x, to_the_end)
        self.run.expected = None
        return restored
