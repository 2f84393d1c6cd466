"""Foretells from a batch what its loss will divide by, so that a step knows its weights when it begins.

These are only shortcuts. One is kept as long as it agrees with what the loss really counts, and if none does,
a forward pass before each step finds the counts.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from revpipe.fingerprints import is_dense
from revpipe.runtime.loss.torch_losses import class_count
from revpipe.streams.checks import to_floats

IGNORED = -100
_POSITIONS = {"all": slice(None), "later": slice(1, None), "earlier": slice(None, -1)}


class Counter(NamedTuple):
    """One way to count in a microbatch."""

    kind: str  # elements, total, unequal, above or classes
    tensor: str  # its path in the step's arguments
    positions: str = "all"  # a language model leaves out the first or the last
    value: float = 0  # what the elements are compared with
    classes: int = 0  # the number of the class weights

    def apply(self, tensor: Tensor, class_weights: Sequence[Tensor]) -> Tensor | int:
        if self.positions != "all":
            tensor = tensor[..., _POSITIONS[self.positions]]
        match self.kind:
            case "elements":
                return tensor.numel()
            case "total":
                return tensor.detach().double().sum()
            case "unequal":
                return (tensor != self.value).sum()
            case "above":
                return (tensor > self.value).sum()
        return class_count(tensor, int(self.value), class_weights[self.classes])


Predicted = dict[Counter, list[float]]  # for each microbatch


def counters(
    tensors: Mapping[str, Tensor], padding_values: Collection[float], classes: int
) -> Iterator[Counter]:
    """List the ways to count in a microbatch like that one. For each tensor the likeliest come first."""
    for name, tensor in tensors.items():
        if not (tensor.dim() and is_dense(tensor)) or tensor.is_complex():
            continue
        whole_numbers = not tensor.is_floating_point()
        likely = [IGNORED] if IGNORED in padding_values else []
        own_values = dict.fromkeys(
            [*likely, *sorted(padding_values), *([IGNORED, 0] if whole_numbers else [])]
        )
        for positions in _POSITIONS if tensor.dim() > 1 else ["all"]:
            yield Counter("total", name, positions)
            for value in own_values:
                if whole_numbers and math.isfinite(value):
                    yield from (Counter("classes", name, positions, value, n) for n in range(classes))
                yield Counter("unequal", name, positions, value)
                yield Counter("above", name, positions, value)
            yield Counter("elements", name, positions)


def predict(
    wanted: Iterable[Counter], microbatches: Sequence[Mapping[str, Tensor]], class_weights: Sequence[Tensor]
) -> Predicted:
    """Count with those of the counters whose tensor the microbatches have."""
    usable = [counter for counter in wanted if all(counter.tensor in own for own in microbatches)]
    counts = iter(to_floats([c.apply(own[c.tensor], class_weights) for c in usable for own in microbatches]))
    return {counter: [next(counts) for _ in microbatches] for counter in usable}


def shares_of(weights: Sequence[float]) -> list[float]:
    total = math.fsum(weights)
    return [weight / total if total else 0.0 for weight in weights]


def are_proportional(first: Sequence[float], second: Sequence[float]) -> bool:
    if not all(0 <= weight < math.inf for weight in (*first, *second)):
        return False
    if first == second:
        return True
    pairs = zip(shares_of(first), shares_of(second), strict=True)
    return all(math.isclose(one, other, rel_tol=1e-6) for one, other in pairs)


def agreed(weightings: Sequence[Sequence[float]]) -> list[float] | None:
    """Return the first of them, if all give each microbatch the same share."""
    if weightings and all(are_proportional(weightings[0], other) for other in weightings):
        return list(weightings[0])
    return None
