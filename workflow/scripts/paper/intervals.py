"""Means with their 95% confidence intervals, by Student's t."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """NaN stands for a value that was not measured, or an interval that the runs cannot give."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @staticmethod
    def exactly(value: float) -> "Estimate":
        """Of what is counted and not sampled, such as bytes."""
        return Estimate(value, value, value)

    def __format__(self, form: str) -> str:
        if math.isnan(self.value):
            return "–"
        return format(self.value, form) + f" ({self.low:{form}} to {self.high:{form}})" * bool(
            self.low < self.high
        )


def mean(values: Iterable[float]) -> Estimate:
    sample = np.fromiter(values, float)
    if len(sample) < 2:
        return Estimate(*sample)
    centre, reach = sample.mean(), stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) / len(sample) ** 0.5
    return Estimate(float(centre), float(centre - reach), float(centre + reach))


def _geometric_mean(values: np.ndarray) -> Estimate:
    return Estimate(*map(math.exp, mean(np.log(values))))


def _seconds(run: Any) -> np.ndarray:
    """Of each timed step in a row of a profiling table. Ranks that share a core give no throughput."""
    timed = isinstance(run.step_seconds, str) and not run.oversubscribed
    return np.array(run.step_seconds.split() if timed else [], float)


def rate(run: Any) -> Estimate:
    """In samples a second."""
    return _geometric_mean(run.batch_size / _seconds(run))


def speed_ratio(run: Any, other: Any) -> Estimate:
    """Round by round. Runs that did not take turns met the machine at other times, and get no interval."""
    if not run.alternated_in or run.alternated_in != other.alternated_in:
        return Estimate(rate(run).value / rate(other).value)
    pairs = zip(run.batch_size / _seconds(run), other.batch_size / _seconds(other), strict=False)
    return _geometric_mean(np.array([own / theirs for own, theirs in pairs]))
