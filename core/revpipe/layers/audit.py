"""In a pipeline's first step, looks at where the layers' graphs lead and at what they leave behind."""

import gc
from bisect import bisect_right
from collections.abc import Iterable

from torch import Tensor

from revpipe.layers.graph import Graph, depends_on_input, leaves, next_node_number
from revpipe.layers.saved_tensors import Slot


class Audit:
    def __init__(self) -> None:
        self.leaves: dict[Tensor, str] = {}  # all that get a gradient, each with a layer that uses it
        self.accounted: set[Tensor] = set()  # leaves that the runtime made itself
        self._runs: list[tuple[int, int, str]] = []  # the numbers of their nodes, and their layer

    def note(self, layer: str, graph: Graph, first_node: int) -> None:
        """A run has just ended."""
        self._runs.append((first_node, next_node_number(), layer))
        for leaf in self.leaves_of(graph, first_node):
            self.leaves.setdefault(leaf, layer)

    @staticmethod
    def leaves_of(graph: Graph, first_node: int) -> Iterable[Tensor]:
        return leaves([*graph.roots(), *(edge.node for edge, _ in graph.losses)], first_node)

    def escaped(self, activations: bool) -> str | None:
        """After the step: a layer that has left a loss with its graph for others to use, or `activations`.

        It may be in an attribute, a global list or anywhere else, so all live tensors are searched.
        """
        found = {
            id(item): (item, layer)
            for item in gc.get_objects()
            if type(item) is Tensor and (activations or not item.dim()) and (layer := self._maker(item))
        }
        if not found:
            return None
        # What only a graph holds, such as the divisor of a normalised weight, is out of anyone's reach.
        tensors, ours = tuple(item for item, _ in found.values()), set(map(id, found.values()))
        holders = [
            holder
            for holder in gc.get_referrers(*tensors)
            if holder is not tensors and id(holder) not in ours and not isinstance(holder, Slot)
        ]
        return next((found[id(item)][1] for item in gc.get_referents(*holders) if id(item) in found), None)

    def _maker(self, tensor: Tensor) -> str | None:
        """The layer whose run computed it, unless it is just a weight."""
        if tensor.grad_fn is None:
            return None
        number = tensor.grad_fn._sequence_nr()
        index = bisect_right(self._runs, number, key=lambda run: run[0]) - 1
        if index < 0 or number >= self._runs[index][1]:
            return None
        return self._runs[index][2] if tensor.dim() == 0 or depends_on_input(tensor) else None
