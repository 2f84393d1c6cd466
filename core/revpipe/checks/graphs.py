"""Checks that every gradient reaches a tensor which some rank trains.

A layer might use a tensor that is no parameter of the model, or leave one with its graph for the loss to
find. The first step looks for those. Every step looks for a parameter that a forward pass has made.
"""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from revpipe.checks.check import Check, Values
from revpipe.cutting import absent
from revpipe.cutting.weights import Weights
from revpipe.layers.audit import Audit
from revpipe.layers.closures import reads_only_its_arguments
from revpipe.layers.saved_tensors import Slot


class GraphFindings(NamedTuple):
    refusal: str | None
    outside: dict[tuple[int, ...], str]  # by shape: a layer that gave a gradient to no parameter of the model


class ClosedGraphs(Check):
    """`loss_fn` is None on the rank that calls it."""

    def __init__(self, audit: Audit, weights: Weights, loss_fn: Any, tp_size: int) -> None:
        self._audit, self._weights, self._loss_fn, self._tp_size = audit, weights, loss_fn, tp_size
        self.outside: list[Tensor] = []  # what got a gradient besides parameters and the step's arguments

    def collect(self, values: Values) -> GraphFindings:
        known = {parameter for _, parameter in self._weights.named(parameters=True)} | self._audit.accounted
        found = {leaf: layer for leaf, layer in self._audit.leaves.items() if leaf not in known}
        self.outside = list(found)
        return GraphFindings(self._refusal(), {tuple(leaf.shape): layer for leaf, layer in found.items()})

    def _refusal(self) -> str | None:
        if used := list(filter(absent.name_of, self.outside)):  # compiled code gets past their class
            return str(absent.refusal(used[0]))
        # A kept activation does no harm if the loss cannot be meant to read it.
        if self._loss_fn is not None and (
            layer := self._escaped(not reads_only_its_arguments(self._loss_fn))
        ):
            return (
                f"layer {layer} keeps a tensor with its graph, which the loss on another rank cannot reach; "
                "give an extra loss to revpipe.add_loss, and detach anything else"
            )
        return None

    def _escaped(self, activations: bool) -> str | None:
        """Return a layer that has left a loss with its graph for others to use, or `activations`.

        It may be in an attribute, a global list or anywhere else, so all live tensors are searched.
        """
        found = {
            id(item): (item, layer)
            for item in gc.get_objects()
            if type(item) is Tensor and (activations or not item.dim()) and (layer := self._audit.maker(item))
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

    def verdict(self, everyone: Sequence[GraphFindings]) -> str | None:
        users: dict[tuple[int, ...], list[str]] = {}
        for findings in everyone:
            if findings.refusal:
                return findings.refusal
            for shape, layer in findings.outside.items():
                users.setdefault(shape, []).append(layer)
        for shape, layers in users.items():
            if len(layers) > self._tp_size:
                return (
                    f"layer {layers[0]} or loss_fn gives a gradient to a tensor of shape {shape} that is no "
                    "parameter of the model, and each rank's copy would get only that rank's part; make it a "
                    "parameter of a layer"
                )
        return None


class UnchangedModel(Check):
    """It refuses a parameter that a forward pass has made or replaced, which no optimizer would know."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def collect(self, values: Values) -> str | None:
        return self._weights.change()
