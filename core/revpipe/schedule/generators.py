"""The built-in schedules. Each generator gives one rank's compute order.

With 3 ranks and 4 microbatches (digits are forward passes, letters backward passes):

    gpipe   0 1 2 3 . . . . a b c d        1f1b   0 1 2 . . a 3 b . c . d
            . 0 1 2 3 . . a b c d .               . 0 1 . a 2 b 3 c . d .
            . . 0 1 2 3 a b c d . .               . . 0 a 1 b 2 c 3 d . .

The zero-bubble orders are those of Qi et al., "Zero Bubble Pipeline Parallelism" (arXiv 2401.10241).

With whole backward passes, the last rank idles at least while the first microbatch comes to it and the last
gradient goes back. The tapered V makes the stages on that way thin, and has the thick ones come back up the
ranks. It needs three times as many microbatches in flight, for which a reversed stage keeps nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count as counter
from typing import NamedTuple

from revpipe.choices import MAX_MICROBATCHES, MAX_RANKS, choose, count
from revpipe.errors import ConfigError
from revpipe.schedule.actions import Pass, Progress, Schedule

MAX_STAGE_MICROBATCHES = 2**22
MAX_LAG = 16


class Shape(NamedTuple):
    ranks: int
    chunks_per_rank: int
    microbatches: int
    lag: int = 0


@dataclass(frozen=True)
class BuiltIn:
    """All that the rest of the code knows of a built-in schedule."""

    order: Callable[[int, Shape], Iterator[Pass]]  # that rank's passes
    # The most messages that a rank holds at once, outside the running pass.
    buffer_bound: Callable[[Shape], int] = lambda shape: 4
    # Some patterns close only for certain numbers. We lay those out, and drop the surplus.
    padded: Callable[[Shape], int] = lambda shape: shape.microbatches
    loops: bool = False  # its stages go round the ranks `chunks_per_rank` times
    turns: bool = False  # its stages go down the ranks and back up
    zigzags: bool = False  # they may turn more than once
    splits_backward: bool = False
    lag: int = 0  # the usual number of microbatches by which a rank trails the one above it
    taper: float | None = None  # a rank's later stages usually have that many times the work of its first
    latency: float = 0.0  # that it is made for, in forward passes

    @property
    def usual_chunks(self) -> int:
        """The `chunks_per_rank` that the commands take if none is given."""
        return 2 if self.loops else 1


def placement(name: str, ranks: int, chunks_per_rank: int = 1) -> tuple[int, ...]:
    """Return the rank of each stage."""
    count("the number of ranks", ranks, MAX_RANKS)
    count("chunks_per_rank", chunks_per_rank, 1024)
    if SCHEDULES[name].turns:
        if chunks_per_rank > 2 and not SCHEDULES[name].zigzags:
            raise ConfigError(f"schedule {name} has 2 chunks a rank, not {chunks_per_rank}")
        return _zigzag(ranks, max(chunks_per_rank, 2))
    if chunks_per_rank > 1 and not SCHEDULES[name].loops:
        looping = " or ".join(other for other, kind in SCHEDULES.items() if kind.loops or kind.zigzags)
        raise ConfigError(f"schedule {name} has 1 chunk a rank, not {chunks_per_rank}; use {looping}")
    return tuple(range(ranks)) * chunks_per_rank


def _zigzag(ranks: int, legs: int) -> tuple[int, ...]:
    return tuple(ranks - 1 - rank if leg % 2 else rank for leg in range(legs) for rank in range(ranks))


def generate(
    name: str,
    ranks: int,
    microbatches: int,
    chunks_per_rank: int = 1,
    lag: int | None = None,
    progress: Progress = int,
) -> Schedule:
    name = choose("schedule", name, SCHEDULES)
    if lag and not SCHEDULES[name].lag:
        raise ConfigError(f"schedule {name} has no lag; leave that out, or set the plan's to None")
    lag = count("lag", lag, MAX_LAG) if lag else SCHEDULES[name].lag
    count("num_microbatches", microbatches, MAX_MICROBATCHES)
    places = placement(name, ranks, chunks_per_rank)
    count("stages × microbatches", len(places) * microbatches, MAX_STAGE_MICROBATCHES)
    padded = SCHEDULES[name].padded(Shape(ranks, chunks_per_rank, microbatches))
    what = f"stages × the {padded} microbatches that {name} is laid out for"
    count(what, len(places) * padded, MAX_STAGE_MICROBATCHES)
    orders = []
    for rank in range(ranks):
        passes = SCHEDULES[name].order(rank, Shape(ranks, len(places) // ranks, padded, lag))
        orders.append(
            tuple(passes if padded == microbatches else (p for p in passes if p.microbatch < microbatches))
        )
        progress(len(orders[-1]))
    return Schedule(name, tuple(orders), places, microbatches, lag)


def record_of(name: str) -> BuiltIn:
    """Return that of a built-in schedule. One from a file is taken to have 1F1B's."""
    return SCHEDULES.get(name, SCHEDULES["1f1b"])


def buffer_bound(schedule: Schedule) -> int:
    shape = Shape(schedule.ranks, schedule.stages // schedule.ranks, schedule.microbatches, schedule.lag)
    return record_of(schedule.name).buffer_bound(shape)


def forward_only(places: tuple[int, ...], microbatches: int) -> Schedule:
    """Return a schedule for evaluation. Microbatches go in waves, so that none pile up where stages wrap."""
    ranks = max(places) + 1
    orders: list[list[Pass]] = [[] for _ in range(ranks)]
    for first in range(0, microbatches, ranks):
        for stage, rank in enumerate(places):
            orders[rank] += (Pass(stage, "F", m) for m in range(first, min(first + ranks, microbatches)))
    return Schedule("forward", tuple(map(tuple, orders)), places, microbatches)


def forwards_first(schedule: Schedule) -> Schedule:
    """Return a schedule for the same stages in which no backward pass precedes the last forward pass."""
    places = schedule.placement
    stages = ([stage for stage, home in enumerate(places) if home == rank] for rank in range(schedule.ranks))
    orders = tuple(tuple(_breadth_first(own, schedule.microbatches)) for own in stages)
    return replace(schedule, orders=orders)


def _breadth_first(stages: Sequence[int], microbatches: int) -> Iterator[Pass]:
    yield from (Pass(stage, "F", m) for stage in stages for m in range(microbatches))
    yield from (Pass(stage, "B", m) for stage in reversed(stages) for m in range(microbatches))


def _all_forward_first(rank: int, shape: Shape) -> Iterator[Pass]:
    return _breadth_first(range(rank, shape.ranks * shape.chunks_per_rank, shape.ranks), shape.microbatches)


def _one_forward_one_backward(rank: int, shape: Shape) -> Iterator[Pass]:
    return _alternating(rank, shape.microbatches, warmup=shape.ranks - 1 - rank, postpone=None)


def _eager(rank: int, shape: Shape) -> Iterator[Pass]:
    return _alternating(rank, shape.microbatches, warmup=2 * (shape.ranks - 1 - rank), postpone=None)


def _zero_bubble(lead: int, rank: int, shape: Shape) -> Iterator[Pass]:
    return _alternating(
        rank, shape.microbatches, warmup=lead * (shape.ranks - 1 - rank), postpone=lead * rank
    )


def _alternating(stage: int, microbatches: int, warmup: int, postpone: int | None) -> Iterator[Pass]:
    """Yield forward and backward passes in turn. With `postpone`, weight passes trail by that many."""
    yield from (Pass(stage, "F", m) for m in range(min(warmup, microbatches)))
    for m in range(microbatches):
        if m + warmup < microbatches:
            yield Pass(stage, "F", m + warmup)
        yield Pass(stage, "B" if postpone is None else "I", m)
        if postpone is not None and m >= postpone:
            yield Pass(stage, "W", m - postpone)
    if postpone:
        yield from (Pass(stage, "W", m) for m in range(max(microbatches - postpone, 0), microbatches))


def _interleaved(rank: int, shape: Shape) -> Iterator[Pass]:
    ranks, chunks, microbatches, _ = shape
    if chunks == 1:
        yield from _one_forward_one_backward(rank, shape)
        return

    def sweep(kind: str, stages: range) -> list[Pass]:
        waves = range(0, microbatches, ranks)
        return [Pass(stage, kind, wave + i) for wave in waves for stage in stages for i in range(ranks)]

    own = range(rank, ranks * chunks, ranks)
    forwards, backwards = sweep("F", own), sweep("B", own[::-1])
    warmup = 2 * (ranks - 1 - rank) + (chunks - 1) * ranks
    yield from forwards[:warmup]
    for i, backward in enumerate(backwards):
        yield from forwards[warmup + i : warmup + i + 1]
        yield backward


def _v_shape(rank: int, shape: Shape) -> Iterator[Pass]:
    ranks, _, microbatches, _ = shape
    # A capital is a pass of the stage on the way down, a small letter of the stage on the way back up.
    rest = ranks - rank
    pattern = "F" * (2 * rest - 1) + "fF" * rank + "fiw" * rest
    pattern += "FIWfiw" * (microbatches - ranks) + "Ii" * rank + "IW" * rest + "w" * rank + "W" * rank
    numbers = {letter: counter() for letter in "FIWfiw"}
    meaning = {
        letter: (rank if letter.isupper() else 2 * ranks - 1 - rank, letter.upper()) for letter in numbers
    }
    for letter in pattern:
        if (m := next(numbers[letter])) < microbatches:
            yield Pass(*meaning[letter], m)


def _tapered(rank: int, shape: Shape) -> Iterator[Pass]:
    """Yield the passes in rounds. In each, a rank has one forward and one backward pass for each stage.

    Along its path, a microbatch takes `lag` rounds to hop down a rank and one round to hop up. Where the path
    turns it stays in its round, so the last stage's backward pass follows its forward pass at once.
    """
    ranks, legs, microbatches, lag = shape
    stages = [leg * ranks + (ranks - 1 - rank if leg % 2 else rank) for leg in range(legs)]
    visits = [(stage, "F") for stage in stages] + [(stage, "B") for stage in reversed(stages)]
    down, up = lag * (ranks - 1), ranks - 1
    firsts = [  # the round in which microbatch 0 makes each visit
        leg // 2 * (down + up) + (down + ranks - 1 - rank if leg % 2 else lag * rank)
        for leg in range(2 * legs)
    ]
    passes = [(first + m, leg, m) for leg, first in enumerate(firsts) for m in range(microbatches)]
    return (Pass(*visits[leg], m) for _, leg, m in sorted(passes))


SCHEDULES = {
    "gpipe": BuiltIn(_all_forward_first),
    "1f1b": BuiltIn(_one_forward_one_backward),
    "eager-1f1b": BuiltIn(_eager, buffer_bound=lambda shape: 8, latency=1.0),
    "tapered-v": BuiltIn(
        _tapered,
        buffer_bound=lambda shape: shape.chunks_per_rank * (shape.lag + 3) + 2,
        turns=True,
        zigzags=True,
        lag=2,
        taper=3,
    ),
    "interleaved": BuiltIn(
        _interleaved,
        buffer_bound=lambda shape: shape.ranks + 4,
        padded=lambda shape: math.ceil(shape.microbatches / shape.ranks) * shape.ranks,
        loops=True,
    ),
    # Its messages queue where the stages wrap round.
    "looped-bfs": BuiltIn(_all_forward_first, buffer_bound=lambda shape: shape.microbatches + 3, loops=True),
    "zb-h1": BuiltIn(partial(_zero_bubble, 1), splits_backward=True),
    "zb-h2": BuiltIn(
        partial(_zero_bubble, 2), buffer_bound=lambda shape: shape.ranks + 4, splits_backward=True
    ),
    "zb-v": BuiltIn(
        _v_shape,
        buffer_bound=lambda shape: shape.ranks + 4,
        padded=lambda shape: max(shape.microbatches, 2 * shape.ranks - 1),
        turns=True,
        splits_backward=True,
    ),
}
