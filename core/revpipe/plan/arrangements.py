"""The options that are worth trying for a stage.

A *pattern* gives every layer of the model a strategy. Some reverse all branches. In the others each layer
takes its best strategy at one price of memory, so that attention may be stored while the layers between are
rerun. Two more offload or nest every layer.

An option is a lean pattern for the stage's first layers, and a richer one for the rest. Backward then frees
what those hold before it needs room to rebuild, and few streams have to be kept between them.
"""

from itertools import combinations

import numpy as np

from revpipe.plan.costs import (
    CHECKPOINT,
    CHUNKS,
    HELD,
    KEEPING_STRATEGIES,
    NESTED,
    OFFLOAD,
    PEAK,
    RESTART,
    REVERSE,
    STORE,
    LayerCosts,
)

_GRID = 40  # the most places in a stage at which the pattern may change
_MOST_PATTERNS = 5  # of each sort


def _thinned(patterns: list[np.ndarray]) -> list[np.ndarray]:
    distinct = list({pattern.tobytes(): pattern for pattern in patterns}.values())
    picked = np.linspace(0, len(distinct) - 1, min(len(distinct), _MOST_PATTERNS)).round()
    return [distinct[int(index)] for index in picked]


def _reversing(costs: LayerCosts) -> list[np.ndarray]:
    """Return the patterns that reverse: for ever higher limits on a peak, the fewest chunks that fit."""
    strategies = np.array([REVERSE, *np.flatnonzero(CHUNKS > 1)])
    peaks = np.where(costs.usable[:, strategies], costs.table[:, strategies, PEAK], np.inf)
    floor = peaks[costs.invertible].min(1).max(initial=0)
    limits = sorted({floor, *(peak for peak in peaks[costs.invertible].flat if floor < peak < np.inf)})
    return _thinned(
        [np.where(costs.invertible, strategies[(peaks <= limit).argmax(1)], CHECKPOINT) for limit in limits]
    )


def _priced(costs: LayerCosts) -> list[np.ndarray]:
    """Return the patterns that keep, from checkpointing everything to storing everything."""
    strategies = np.array(
        [CHECKPOINT, *(own for own in KEEPING_STRATEGIES if own not in (STORE, OFFLOAD)), STORE]
    )
    seconds = np.where(costs.usable[:, strategies], costs.table[:, strategies, :2].sum(2), np.inf)
    held = costs.table[:, strategies, HELD]
    fair = seconds[:, -1].sum() / max(held[:, -1].sum(), 1)
    chosen = [strategies[(seconds + price * held).argmin(1)] for price in fair * np.geomspace(30, 0.03, 25)]
    # Patterns that differ only in a model's ends are much alike.
    bulk = {pattern[1:-1].tobytes(): pattern for pattern in chosen}
    return _thinned([np.full(len(costs), CHECKPOINT), *bulk.values(), np.full(len(costs), STORE)])


class Arrangements:
    def __init__(self, costs: LayerCosts) -> None:
        self._costs, self._reversing, self._priced = costs, _reversing(costs), _priced(costs)
        # These keep less than checkpoints do, and need no reversible model.
        can_offload = costs.usable[:, OFFLOAD]
        self._leaner = [np.where(can_offload, OFFLOAD, CHECKPOINT)] if can_offload.any() else []
        if not costs.invertible.any():
            self._leaner.append(np.full(len(costs), NESTED))

    def of(self, start: int, end: int) -> np.ndarray:
        """Return the rows for that stage as [option, layer], the most frugal first."""
        costs, position = self._costs, np.arange(end - start)
        places = np.unique(np.linspace(0, end - start, min(end - start, _GRID) + 1).round())[::-1, None]
        # A budget that calls for chunks has little to spare, so those patterns get only a few richer layers.
        pairs = [(pair, places) for pair in combinations([self._reversing[-1], *self._priced], 2)]
        pairs[:0] = [((lean, self._priced[0]), places[:4]) for lean in self._reversing[:-1]]
        pairs += [
            ((lean, rich), places) for lean in self._leaner for rich in (self._priced[0], self._priced[-1])
        ]
        rows = np.concatenate(
            [np.where(position < at, lean[start:end], rich[start:end]) for (lean, rich), at in pairs]
        )
        rows = np.concatenate([rows, np.column_stack([rows[:, :-1], np.full(len(rows), STORE)])])
        if start == 0 and end > 1:  # an embedding is often cheap to store, whatever follows it
            rows = np.concatenate([rows, np.column_stack([np.full(len(rows), STORE), rows[:, 1:]])])
        if any(layer.begins_streams for layer in costs.layers[start:end]) and costs.invertible[end - 1]:
            rows = np.concatenate([rows, np.full((1, end - start), RESTART)])
        return np.array(list({row.tobytes(): row for row in rows.astype(np.int8)}.values()))
