"""Keep the input and the outputs of matrix products and attention. A rerun computes only the rest."""

from revpipe.layers.activation import Activation
from revpipe.layers.graph import Graph
from revpipe.layers.policies import Policy
from revpipe.layers.products import Products
from revpipe.layers.saved_tensors import SavedTensors


class Selective(Policy):
    keeps_input = True

    def forward(self, x: Activation) -> Activation:
        self._saved = SavedTensors(self.run.layer.name, self.run.ctx.evidence_of)
        with Products(self.run, self._saved) as self._products:
            self._graph, output = self.run.first(x, self._saved)
        self._products.settle()
        return output

    def restore(self, x: Activation | None, to_the_end: bool) -> tuple[Graph, Activation | None]:
        assert x is not None
        with self._products:
            return self._graph, self.run.refill(x, self._saved, to_the_end)

    def release(self) -> None:
        self._saved.drop()
