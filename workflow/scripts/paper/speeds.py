"""The speeds of the runs in a profiling table, with their intervals."""

from typing import Any

import numpy as np

from revpipe.measure.intervals import Estimate, geometric_mean, paired_ratio


def _rates(run: Any) -> np.ndarray:
    """Return the samples a second of each timed step. Ranks that share a core give no throughput,
    unless their layers only wait.
    """
    timed = isinstance(run.step_seconds, str) and (not run.oversubscribed or run.emulate > 0)
    return run.batch_size / np.array(run.step_seconds.split() if timed else [], float)


def rate(run: Any) -> Estimate:
    return geometric_mean(_rates(run))


def share(run: Any, seconds: float) -> Estimate:
    """Return those seconds over the seconds of a step."""
    return Estimate(*(end * seconds / run.batch_size for end in rate(run)))


def speed_ratio(run: Any, other: Any) -> Estimate:
    """Runs that did not take turns met the machine at other times, and so their ratio gets no interval."""
    if not run.alternated_in or run.alternated_in != other.alternated_in:
        return Estimate(rate(run).value / rate(other).value)
    return paired_ratio(_rates(run), _rates(other))
