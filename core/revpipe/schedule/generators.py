"""The built-in schedules. Each generator gives one rank's compute order.

With 3 ranks and 4 microbatches (digits are forward passes, letters backward passes):

    gpipe   0 1 2 3 . . . . a b c d        1f1b   0 1 2 . . a 3 b . c . d
            . 0 1 2 3 . . a b c d .               . 0 1 . a 2 b 3 c . d .
            . . 0 1 2 3 a b c d . .               . . 0 a 1 b 2 c 3 d . .

The zero-bubble orders are those of Qi et al., "Zero Bubble Pipeline Parallelism" (arXiv 2401.10241).
"""

from collections.abc import Iterator, Sequence
from itertools import count as counter

from revpipe.choices import MAX_MICROBATCHES, MAX_RANKS, choose, count
from revpipe.errors import ConfigError
from revpipe.schedule.actions import Pass, Progress, Schedule

SCHEDULES = ("gpipe", "1f1b", "interleaved", "looped-bfs", "zb-h1", "zb-h2", "zb-v")
LOOPED = ("interleaved", "looped-bfs")
MAX_STAGE_MICROBATCHES = 2**22


def placement(name: str, ranks: int, chunks: int = 1) -> tuple[int, ...]:
    """The rank of each stage: round the ranks `chunks` times, or for zb-v down and back up."""
    count("the number of ranks", ranks, MAX_RANKS)
    count("chunks_per_rank", chunks, 1024)
    if name == "zb-v":
        if chunks > 2:
            raise ConfigError(f"schedule zb-v has 2 chunks a rank, not {chunks}")
        return (*range(ranks), *reversed(range(ranks)))
    if chunks > 1 and name not in LOOPED:
        raise ConfigError(f"schedule {name} has 1 chunk a rank, not {chunks}; use interleaved or looped-bfs")
    return tuple(range(ranks)) * chunks


def generate(name: str, ranks: int, microbatches: int, chunks: int = 1, progress: Progress = int) -> Schedule:
    name = choose("schedule", name, SCHEDULES)
    count("num_microbatches", microbatches, MAX_MICROBATCHES)
    places = placement(name, ranks, chunks)
    count("stages × microbatches", len(places) * microbatches, MAX_STAGE_MICROBATCHES)

    # Two patterns only close for certain counts: make a longer schedule and drop the surplus.
    padded = microbatches
    if name == "interleaved":
        padded = -(-microbatches // ranks) * ranks
    elif name == "zb-v":
        padded = max(microbatches, 2 * ranks - 1)
    count(
        f"stages × the {padded} microbatches that {name} is laid out for",
        len(places) * padded,
        MAX_STAGE_MICROBATCHES,
    )

    def order(rank: int) -> Iterator[Pass]:
        below = ranks - 1 - rank
        match name:
            case "gpipe" | "looped-bfs":
                return _breadth_first(range(rank, len(places), ranks), padded)
            case "interleaved" if chunks > 1:
                return _interleaved(rank, ranks, chunks, padded)
            case "zb-h1":
                return _alternating(rank, padded, warmup=below, postpone=rank)
            case "zb-h2":
                return _alternating(rank, padded, warmup=2 * below, postpone=2 * rank)
            case "zb-v":
                return _v_shape(rank, ranks, padded)
        return _alternating(rank, padded, warmup=below, postpone=None)

    orders = []
    for rank in range(ranks):
        passes = order(rank)
        orders.append(
            tuple(passes if padded == microbatches else (p for p in passes if p.microbatch < microbatches))
        )
        progress(len(orders[-1]))
    return Schedule(name, tuple(orders), places, microbatches)


def forward_only(places: tuple[int, ...], microbatches: int) -> Schedule:
    """For evaluation. Microbatches go in waves of one a rank, so that none pile up where stages wrap."""
    ranks = max(places) + 1
    orders: list[list[Pass]] = [[] for _ in range(ranks)]
    for first in range(0, microbatches, ranks):
        for stage, rank in enumerate(places):
            orders[rank] += (Pass(stage, "F", m) for m in range(first, min(first + ranks, microbatches)))
    return Schedule("forward", tuple(map(tuple, orders)), places, microbatches)


def waiting(schedule: Schedule) -> Schedule:
    """Return a schedule for the same stages in which no backward pass precedes the last forward pass."""
    places = schedule.placement
    stages = ([stage for stage, home in enumerate(places) if home == rank] for rank in range(schedule.ranks))
    orders = tuple(tuple(_breadth_first(own, schedule.microbatches)) for own in stages)
    return Schedule(schedule.name, orders, places, schedule.microbatches)


def _breadth_first(stages: Sequence[int], microbatches: int) -> Iterator[Pass]:
    yield from (Pass(stage, "F", m) for stage in stages for m in range(microbatches))
    yield from (Pass(stage, "B", m) for stage in reversed(stages) for m in range(microbatches))


def _alternating(stage: int, microbatches: int, warmup: int, postpone: int | None) -> Iterator[Pass]:
    """One forward, one backward. With `postpone`, weight passes trail by that many microbatches."""
    yield from (Pass(stage, "F", m) for m in range(min(warmup, microbatches)))
    for m in range(microbatches):
        if m + warmup < microbatches:
            yield Pass(stage, "F", m + warmup)
        yield Pass(stage, "B" if postpone is None else "I", m)
        if postpone is not None and m >= postpone:
            yield Pass(stage, "W", m - postpone)
    if postpone:
        yield from (Pass(stage, "W", m) for m in range(max(microbatches - postpone, 0), microbatches))


def _interleaved(rank: int, ranks: int, chunks: int, microbatches: int) -> Iterator[Pass]:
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


def _v_shape(rank: int, ranks: int, microbatches: int) -> Iterator[Pass]:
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
