"""In a pipeline's first step, looks at where the layers' graphs lead and at what they leave behind."""

import gc
from bisect import bisect_right

from torch import Tensor

from revpipe.layers.graph import Graph, depends_on_input, leaves, next_node_number


class Audit:
    def __init__(self) -> None:
        self.leaves: dict[Tensor, str] = {}  # all that get a gradient, each with a layer that uses it
        self._runs: list[tuple[int, int, str]] = []  # the numbers of their nodes, and their layer

    def note(self, layer: str, graph: Graph, first_node: int) -> None:
        """A run has just ended."""
        self._runs.append((first_node, next_node_number(), layer))
        for leaf in leaves(graph.roots(), first_node):
            self.leaves.setdefault(leaf, layer)

    def escaped(self) -> str | None:
        """After the step: a layer that has left a loss, or an activation with its graph, for others to use.

        It may be in an attribute, a global list or anywhere else, so all live tensors are searched.
        """
        for item in gc.get_objects():
            if type(item) is Tensor and item.grad_fn is not None:
                number = item.grad_fn._sequence_nr()
                index = bisect_right(self._runs, number, key=lambda run: run[0]) - 1
                if (
                    index >= 0
                    and number < self._runs[index][1]
                    and (item.numel() == 1 or depends_on_input(item))
                ):
                    return self._runs[index][2]
        return None
