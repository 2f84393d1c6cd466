"""In a pipeline's first step, notes where the layers' graphs lead. `checks/graphs.py` judges that."""

from bisect import bisect_right
from collections.abc import Iterable

from torch import Tensor

from revpipe import _torch
from revpipe._torch import next_node_number
from revpipe.layers.graph import Graph, depends_on_input, leaves


class Audit:
    def __init__(self) -> None:
        self.leaves: dict[Tensor, str] = {}  # all that get a gradient, each with a layer that uses it
        self.had_gradient: set[Tensor] = set()  # those of them that had one when they were found
        self.accounted: set[Tensor] = set()  # leaves that the runtime made itself
        self._runs: list[tuple[int, int, str]] = []  # the numbers of their nodes, and their layer

    def note(self, layer: str, graph: Graph, first_node: int) -> None:
        """Note the graph of a run that has just ended."""
        self._runs.append((first_node, next_node_number(), layer))
        for leaf in self.leaves_of(graph, first_node):
            if leaf not in self.leaves:
                self.leaves[leaf] = layer
                if leaf.grad is not None:
                    self.had_gradient.add(leaf)

    @staticmethod
    def leaves_of(graph: Graph, first_node: int) -> Iterable[Tensor]:
        return leaves([*graph.roots(), *(edge.node for edge, _ in graph.losses)], first_node)

    def maker(self, tensor: Tensor) -> str | None:
        """Return the layer whose run computed it, unless it is just a weight."""
        if tensor.grad_fn is None:
            return None
        number = _torch.node_number(tensor.grad_fn)
        index = bisect_right(self._runs, number, key=lambda run: run[0]) - 1
        if index < 0 or number >= self._runs[index][1]:
            return None
        return self._runs[index][2] if tensor.dim() == 0 or depends_on_input(tensor) else None
