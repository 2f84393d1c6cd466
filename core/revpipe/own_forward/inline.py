"""What a model's forward computes between one layer's start or block and the next, as a graph of its own."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor

from revpipe._torch import next_node_number, version
from revpipe.layers.graph import Deferred, Graph
from revpipe.own_forward.log import Value


class NumberedGradients(dict[int, Tensor]):
    """It holds one microbatch's gradients by their tensors' numbers, each summed from its last use back."""

    def add(self, numbers: list[int], grads: list[Tensor | None]) -> None:
        for number, grad in zip(numbers, grads, strict=True):
            if grad is not None:
                self[number] = self[number] + grad if number in self else grad.contiguous()

    def take(self, numbers: list[int]) -> list[Tensor | None]:
        return [self.pop(number, None) for number in numbers]


class InlineGraph:
    def __init__(self, name: str) -> None:
        self.name, self.graph, self.first_node = name, Graph(name), next_node_number()
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.made: list[int] = []  # all that it has computed
        self.entered: dict[int, Tensor] = {}  # the earlier tensors that it uses, as part of its graph
        self._versions: dict[int, int] = {}

    def enter(self, number: int, value: Value, copy: bool = False) -> Tensor:
        """Make that tensor an input of the graph.

        With `copy`, it may be overwritten though a block keeps it.
        """
        tensor = value.tensor.clone() if copy else value.tensor.detach()
        with nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
            tensor = self.entered[number] = self.graph.input(tensor, value.needs_grad)
        self._versions[number] = version(tensor)
        self.inputs.append(number)
        return tensor

    def pass_through(self, number: int) -> None:
        """Count it as written, so that its later values and gradient are this graph's."""
        self._versions[number] = -1

    def written(self) -> Iterator[tuple[int, Tensor]]:
        return ((n, tensor) for n, tensor in self.entered.items() if version(tensor) != self._versions[n])

    def finish(self, outputs: Mapping[int, Tensor]) -> None:
        self.outputs = list(outputs)
        if outputs:
            with torch.enable_grad():
                self.graph.finish(list(outputs.values()))
        self.entered, self.made, self._versions = {}, [], {}

    def backward(self, gradients: NumberedGradients, deferred: Deferred | None) -> None:
        gradients.add(self.inputs, self.graph.backward(gradients.take(self.outputs), deferred))
