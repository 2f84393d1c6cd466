"""Checks that no forward pass has made or replaced a parameter, which no optimizer or sum would know."""

from revpipe.checks.check import Check, Values
from revpipe.cutting.weights import Weights


class UnchangedModel(Check):
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def collect(self, values: Values) -> str | None:
        return self._weights.change()
