"""Means with their 95% confidence intervals, by Student's t."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """NaN stands for a value that was not measured, or an interval that the runs cannot give."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @staticmethod
    def exactly(value: float) -> "Estimate":
        """Return the estimate of what is counted and not sampled, such as bytes."""
        return Estimate(value, value, value)

    def __format__(self, form: str) -> str:
        if math.isnan(self.value):
            return "–"
        if self.low < self.high:
            return f"{self.value:{form}} ({self.low:{form}} to {self.high:{form}})"
        return format(self.value, form)


def mean(values: Iterable[float]) -> Estimate:
    sample = np.fromiter(values, float)
    if len(sample) < 2:
        return Estimate(*sample)
    centre, reach = sample.mean(), stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) / len(sample) ** 0.5
    return Estimate(float(centre), float(centre - reach), float(centre + reach))


def geometric_mean(values: Iterable[float]) -> Estimate:
    return Estimate(*map(math.exp, mean(map(math.log, values))))


def paired_ratio(values: Iterable[float], others: Iterable[float]) -> Estimate:
    """Return the ratio of two series that were taken in turn, round by round."""
    return geometric_mean(value / other for value, other in zip(values, others, strict=False))
