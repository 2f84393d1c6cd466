"""Measuring runs the real loss, and a closure in it or in a layer may reach real tensors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from revpipe.layers.audit import Audit
from revpipe.layers.closures import Variables
from revpipe.layers.graph import Graph
from revpipe.layers.layer import Layer
from revpipe.layers.snapshot import Snapshots
from revpipe.runtime.loss.objective import Objective


class GradientsSetAside(Audit):
    """It sets aside the gradient of every leaf that a run leads to, before backward can add to it."""

    def __init__(self) -> None:
        super().__init__()
        self._earlier = WeakIdKeyDictionary()  # the layers' copies must not stay alive

    def set_aside(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self._earlier:
                self._earlier[tensor], tensor.grad = tensor.grad, None

    def note(self, layer: str, graph: Graph, first_node: int) -> None:
        self.set_aside(self.leaves_of(graph, first_node))

    def put_back(self) -> None:
        for tensor, grad in self._earlier.items():
            tensor.grad = grad


@contextmanager
def left_as_found(layers: Sequence[Layer], objective: Objective) -> Iterator[GradientsSetAside]:
    """Put back the gradients, the model's state, and the state that the loss names or holds."""
    model, loss = nn.ModuleList(layer.whole() for layer in layers), Variables(objective.loss_fn)
    gradients = GradientsSetAside()
    try:
        gradients.set_aside([*model.parameters(), *loss.modules().parameters()])
        gradients.set_aside(item for item in loss.reached() if isinstance(item, Tensor) and item.is_leaf)
        with Snapshots(model, objective.loss_fn).undone():
            yield gradients
    finally:
        gradients.put_back()
