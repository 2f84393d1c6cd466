"""Finds the longest context that fits a memory, with few steps at long contexts, since those are slow."""

from collections.abc import Callable

_SHORTEST = 16
_CLOSE = 1.03


def longest_context(total_at: Callable[[int], int], limit: int) -> tuple[int, int] | None:
    """Return a context that fits and its total, where 3% more tokens would not. None if 32 do not fit.

    The total is the largest of several lines. So the line through two contexts that fit reaches the limit no
    sooner than the total does, and the line to one that does not fit reaches it no later.
    """
    totals = {tokens: total_at(tokens) for tokens in (_SHORTEST, 2 * _SHORTEST)}
    if max(totals.values()) > limit:
        return None

    def at_limit(first: int, second: int) -> float:
        slope = (totals[second] - totals[first]) / (second - first)
        return first + (limit - totals[first]) / max(slope, 1e-3)

    while True:
        *_, before, fits = sorted(tokens for tokens in totals if totals[tokens] <= limit)
        over = min((tokens for tokens in totals if totals[tokens] > limit), default=None)
        most = min(at_limit(fits, before), over - 1 if over else 4 * fits)
        if most < _CLOSE * fits + 1:
            return fits, totals[fits]
        tokens = max(int(0.99 * (at_limit(fits, over) if over else most)), int(_CLOSE * fits) + 1)
        totals[tokens] = total_at(tokens)
