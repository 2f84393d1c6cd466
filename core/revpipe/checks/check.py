"""The protocol of a check on one attempt at a call."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

Values = dict[Any, list[list[float]]]  # as a check's `wanted` has them, with each tensor as a list


class Check:
    """Every rank makes the same checks, and calls their methods in this order."""

    def begin(self) -> None:
        """Note what has to be known before the passes run."""

    def wanted(self) -> Mapping[Any, Sequence[Tensor]]:
        """Return the tensors whose values it needs. Those of all checks are read in one synchronisation."""
        return {}

    def collect(self, values: Values) -> Any:
        """Return what this rank has to tell the others."""
        raise NotImplementedError

    def verdict(self, everyone: Sequence[Any]) -> str | None:
        """Return why the call is refused, if it is. `everyone` has what each rank collected."""
        return next(filter(None, everyone), None)
