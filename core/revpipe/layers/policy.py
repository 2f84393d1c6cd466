"""What a layer asks of its policy. The policies themselves are in `revpipe.policies`."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from revpipe.layers.activation import Activation
from revpipe.layers.graph import Graph
from revpipe.layers.rerun import LayerRun


class Policy(ABC):
    """It decides what one run of a layer keeps for backward, and brings the run's graph back.

    An instance lives from the forward pass to the backward pass. The layer calls `keep` and `forward` in the
    former, and `prefetch`, `fetch` and `restore` in the latter.
    """

    reruns: ClassVar[bool] = True  # the module runs again, so its first run must not overwrite the input
    holds_input: ClassVar[bool] = False  # what it keeps is the input itself, and no copy somewhere else

    def __init__(self, run: LayerRun) -> None:
        self.run = run
        self.kept: list[Tensor] = []

    def keep(self, tensors: list[Tensor]) -> None:  # noqa: B027
        """Put into `kept` what `fetch` will need of the layer's input, which is `tensors`."""

    @abstractmethod
    def forward(self, x: Activation) -> Activation:
        """Make the first run, and return its output."""

    def prefetch(self) -> None:  # noqa: B027
        """Start to bring the input back, if it is kept elsewhere.

        The backward pass of the next layer is about to run.
        """

    def fetch(self) -> list[Tensor]:
        """Give back the tensors that `keep` was given, if it kept them, and forget them."""
        tensors, self.kept = self.kept, []
        return tensors

    @abstractmethod
    def restore(self, x: Activation | None, to_the_end: bool) -> tuple[Graph, Activation | None]:
        """Return the graph, ready for backward, and with `to_the_end` the output of a rerun on `x`."""

    def release(self) -> None:  # noqa: B027
        """Free what `restore` made. Backward does so itself, except under `retain_graph`."""
