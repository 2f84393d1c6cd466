"""Keep the input and the outputs of matrix products and attention. A rerun computes only the rest."""

from revpipe.layers.activation import Activation
from revpipe.layers.graph import Graph
from revpipe.layers.saved_tensors import SavedTensors
from revpipe.policies.checkpoint import Checkpoint
from revpipe.policies.products import Products


class Selective(Checkpoint):
    def forward(self, x: Activation) -> Activation:
        self._saved = SavedTensors(self.run.layer.name, self.run.ctx.fingerprint_of)
        with Products(self.run, self._saved) as self._products:
            self._graph, output = self.run.first(x, self._saved)
        self._products.settle()
        return output

    def restore(self, x: Activation | None, to_the_end: bool) -> tuple[Graph, Activation | None]:
        with self._products:
            return super().restore(x, to_the_end)
