"""How the layers' costs depend on the size of a microbatch.

A few sizes are measured, and the others lie on straight lines between them.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import numpy as np

from revpipe.choices import MAX_MICROBATCHES
from revpipe.plan.costs import BYTES, CHUNKS, PEAK, SECONDS, STORE, LayerCosts

_MOST_TIMED = 5
_STEP = 1.15  # the least ratio of two sizes that are both worth trying
_MOST_FOR_STORING = 0.999  # of the time under any other strategy. It is below 1 so that storing wins a tie


def _on_the_line(measured: Mapping[int, LayerCosts], size: float, name: str) -> np.ndarray:
    """Interpolate that attribute at `size`. Beyond the largest size it does not fall."""
    sizes, figure = sorted(measured), attrgetter(name)
    if size in measured or len(sizes) == 1:
        nearest = min(sizes, key=lambda own: abs(own - size))
        return figure(measured[nearest]) * (size / nearest)
    high = sizes[place := min(max(bisect_left(sizes, size), 1), len(sizes) - 1)]
    low = sizes[place - 1]
    first, second = figure(measured[low]), figure(measured[high])
    line = first + (second - first) * (size - low) / (high - low)
    return np.maximum(line, np.minimum(first, second))


def without_outliers(timed: Mapping[int, LayerCosts]) -> dict[int, LayerCosts]:
    """Each case is timed only a few times, and one slow run could make a rerun look free.

    A strategy's time beside the others' changes little from one size to the next, so it becomes the median of
    three sizes. That does not hold for chunks, which stay as they were measured.
    """
    sizes = sorted(timed)
    tables = np.stack([timed[size].table for size in sizes])
    seconds = np.maximum(tables[:, :, CHUNKS == 1, : len(SECONDS)], 1e-9)  # [size, layer, strategy, kind]
    cycles = seconds[..., :2].sum(-1)
    pace = np.median(cycles / cycles.sum(0), axis=-1)[..., None, None]
    starts = np.clip(np.arange(len(sizes)) - 1, 0, len(sizes) - 3) if len(sizes) >= 3 else ()
    for index, start in enumerate(starts):
        shares = np.median((seconds / pace)[start : start + 3], axis=0)
        tables[index][:, CHUNKS == 1, : len(SECONDS)] = shares * pace[index]
    return {size: replace(timed[size], table=table) for size, table in zip(sizes, tables, strict=True)}


def with_storing_fastest(costs: LayerCosts) -> LayerCosts:
    """Lower each stored layer's seconds, if need be, to less than those of any other strategy.

    The others do all that storing does, and more. If one seems faster, the stored runs were held up by
    something else on the machine, and a plan with memory to spare would rerun layers for nothing.
    """
    table = costs.table.copy()
    forward, backward, inputs, weights = np.moveaxis(table[..., : len(SECONDS)], -1, 0)
    cycles = np.stack([forward + backward, forward + inputs + weights])  # [whole or split, layer, strategy]
    others = costs.usable.copy()
    others[:, STORE] = False
    limits = _MOST_FOR_STORING * np.where(others, cycles, np.inf).min(-1)
    shares = limits / np.maximum(cycles[..., STORE], 1e-12)
    table[:, STORE, : len(SECONDS)] *= np.minimum(shares.min(0), 1)[:, None]
    return replace(costs, table=table)


@dataclass
class Sizes:
    timed: dict[int, LayerCosts] = field(default_factory=dict)
    metered: dict[int, LayerCosts] = field(default_factory=dict)  # those too whose memory alone is known

    def costs(self, mean: float, largest: int) -> LayerCosts:
        """Return the seconds of a microbatch of the mean size, and the bytes of the largest."""
        table = _on_the_line(self.metered, largest, "table")
        sizes: dict[str, Any] = {name: _on_the_line(self.metered, largest, name) for name in BYTES}
        table[..., : len(SECONDS)] = _on_the_line(self.timed, mean, "table")[..., : len(SECONDS)]
        # Chunks are timed only at the sizes that they divide.
        around = [
            min((size for size in self.timed if size >= mean), default=max(self.timed)),
            max((size for size in self.timed if size <= mean), default=min(self.timed)),
        ]
        known = [*(self.timed[size] for size in around), *filter(None, [self.metered.get(largest)])]
        usable = np.all([costs.usable for costs in known], axis=0) & (largest % CHUNKS == 0)
        return with_storing_fastest(replace(known[0], table=table, usable=usable, **sizes))

    def largest_within(self, budget: float, most: int) -> int:
        """Return the largest size at which no layer alone exceeds the budget under every strategy."""

        def too_large(size: int) -> bool:
            return bool(_on_the_line(self.metered, size, "table")[..., PEAK].min(1).max() > budget)

        return max(bisect_left(range(1, most + 1), True, key=too_large), min(self.metered))


def sizes_to_time(smallest: int, largest: int) -> list[int]:
    """Choose the sizes to time. Where possible they are powers of two, which chunks divide."""
    powers = [2**n for n in range(largest.bit_length()) if smallest < 2**n < largest / 1.3]
    return sorted({smallest, *powers[2 - _MOST_TIMED :], largest})


def numbers_to_try(batch: int, smallest: int, largest: int, ranks: int) -> Iterator[int]:
    """Yield numbers of microbatches, the fewest first. Looped schedules like a multiple of the ranks."""
    sizes, size = [], largest
    while size > smallest:
        sizes.append(size)
        size = int(size / _STEP)
    fewest = {-(-batch // size) for size in sizes} | {min(batch // smallest, MAX_MICROBATCHES)}
    numbers = fewest | {-(-number // ranks) * ranks for number in fewest}
    return iter(sorted(n for n in numbers if batch // n >= smallest and n <= MAX_MICROBATCHES))
