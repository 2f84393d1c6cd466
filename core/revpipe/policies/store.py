"""Keep everything that autograd saves."""

from revpipe.layers.activation import Activation
from revpipe.layers.graph import Graph
from revpipe.layers.policy import Policy


class Store(Policy):
    reruns = False

    def forward(self, x: Activation) -> Activation:
        self._graph, output = self.run.once(x)
        return output

    def restore(self, x: Activation | None, to_the_end: bool) -> tuple[Graph, Activation | None]:
        return self._graph, None
