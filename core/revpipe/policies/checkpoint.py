"""Keep the input and the graph, but none of the graph's tensors. A rerun puts them back."""

from typing import ClassVar

from torch import Tensor

from revpipe.layers.activation import Activation
from revpipe.layers.graph import Graph
from revpipe.layers.policy import Policy
from revpipe.layers.saved_tensors import SavedTensors


class Checkpoint(Policy):
    holds_input = True
    compares: ClassVar[bool] = True  # the rerun's result is compared with the first run's

    def keep(self, tensors: list[Tensor]) -> None:
        self.kept = tensors

    def forward(self, x: Activation) -> Activation:
        self._saved = SavedTensors(self.run.layer.name, self.run.ctx.fingerprint_of)
        self._graph, output = self.run.first(x, self._saved, self.compares)
        return output

    def restore(self, x: Activation | None, to_the_end: bool) -> tuple[Graph, Activation | None]:
        assert x is not None
        return self._graph, self.run.into_old_graph(x, self._saved, to_the_end)

    def release(self) -> None:
        self._saved.drop()
