"""Measuring runs the real loss, and a closure in it or in a layer may reach real tensors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from revpipe.fingerprints import is_dense
from revpipe.layers.audit import Audit
from revpipe.layers.closures import state_kept
from revpipe.layers.graph import Graph
from revpipe.layers.layer import Layer
from revpipe.runtime.loss.objective import Objective


class Gradients(Audit):
    """Sets aside the gradient of every leaf that a run leads to, before backward can add to it."""

    def __init__(self) -> None:
        super().__init__()
        self._earlier = WeakIdKeyDictionary()  # the layers' copies must not stay alive

    def set_aside(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self._earlier:
                self._earlier[tensor], tensor.grad = tensor.grad, None

    def note(self, layer: str, graph: Graph, first_node: int) -> None:
        self.set_aside(self.leaves_of(graph, first_node))

    def escaped(self, activations: bool) -> None:
        """That search is for the real first step."""

    def put_back(self) -> None:
        for tensor, grad in self._earlier.items():
            tensor.grad = grad


@contextmanager
def left_as_found(layers: Sequence[Layer], objective: Objective) -> Iterator[Gradients]:
    """Puts back gradients, buffers, and the state that the loss and its weight name or hold."""
    gradients, model = Gradients(), nn.ModuleList(layer.whole() for layer in layers)
    buffers = {own: own.clone() for own in model.buffers() if is_dense(own) and not own.is_meta}
    try:
        gradients.set_aside(model.parameters())
        with state_kept(objective.loss_fn) as reached, state_kept(objective.loss_weight):
            gradients.set_aside(item for item in reached if isinstance(item, Tensor) and item.is_leaf)
            gradients.set_aside(
                p for item in reached if isinstance(item, nn.Module) for p in item.parameters()
            )
            yield gradients
    finally:
        gradients.put_back()
        for buffer, values in buffers.items():
            if not buffer.equal(values):
                buffer.detach().copy_(values)
