"""What is known of how a loss adds up, and whether it holds for the batch at hand.

The counts that went into a loss make a table, with a row for each microbatch. Its first column is the number
of samples, and its last is all ones. A rule names the columns that are the microbatches' weights.

A trial cannot tell apart two columns that were proportional in all that it saw, as the numbers of samples and
of targets are until a batch is padded. Those columns are *tied*, and the rule holds only while they stay so.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from revpipe.runtime.loss.counts import agreed, are_proportional
from revpipe.runtime.loss.lineage import Lineage
from revpipe.streams.checks import to_floats

LOSS = -1  # the *subject* of a rule is the loss, or a pooled output under its number
SAMPLES, SUM = 0, -1  # columns


class CountRow(NamedTuple):
    """How one call computed a subject, and its row of the table."""

    signature: tuple[Any, ...]
    counts: tuple[float, ...]


CountTable = list[dict[int, CountRow]]  # for each microbatch, by subject


def count_table(lineages: Sequence[Mapping[int, Lineage]], sizes: Sequence[int]) -> CountTable:
    """Read the counts that went into each microbatch's subjects."""
    values = iter(
        to_floats([count.value for own in lineages for lineage in own.values() for count in lineage.counts])
    )
    return [
        {
            subject: CountRow(lineage.signature, (size, *(next(values) for _ in lineage.counts), 1.0))
            for subject, lineage in own.items()
        }
        for own, size in zip(lineages, sizes, strict=True)
    ]


def additive_columns(apart: Sequence[Sequence[float]], together: Sequence[float]) -> set[int]:
    """Return those in which the counts of some parts add up to their whole's, as only a weight's can."""
    sums = map(sum, zip(*apart, strict=True))
    pairs = enumerate(zip(sums, together, strict=True))
    return {column for column, (total, whole) in pairs if whole > 0 and abs(total - whole) <= 1e-5 * whole}


@dataclass(frozen=True)
class Rule:
    signature: tuple[Any, ...]
    columns: tuple[int, ...]
    ties: tuple[tuple[int, int], ...]
    zeros: tuple[int, ...]  # columns that were 0 throughout, and may have hidden a term
    positives: tuple[int, ...]  # those that never were, and may be divided by
    idle: frozenset[tuple[Any, ...]] = frozenset()  # the signatures of calls that count for nothing

    @staticmethod
    def of(columns: Iterable[int], tried: Sequence[CountRow], seen: Sequence[CountRow]) -> "Rule | None":
        """Make one from the `columns` that held in a trial, if those agree for the microbatches `seen`.

        `tried` are the trial's calls. The first is one that counted for something.
        """
        signature = tried[0].signature
        idle = frozenset(own.signature for own in tried) - {signature}
        ties: list[tuple[int, int]] = []
        heads: list[int] = []
        tables = [_table(own for own in rows if own.signature == signature) for rows in (tried, seen)]
        for column in range(len(tried[0].counts)):
            for head in heads:
                if all(are_proportional(table[head], table[column]) for table in tables if table):
                    ties.append((head, column))
                    break
            else:
                heads.append(column)
        # Microbatches of other shapes, or in other replicas, cannot be tried together. If the loss counts
        # something that parts from the number of samples there, that is what it goes by.
        held = sorted(columns)
        zeros = tuple(n for n, column in enumerate(tables[0]) if not any(column))
        positives = tuple(n for n, column in enumerate(tables[0]) if all(column))
        for chosen in (held, [column for column in held if column != SAMPLES]):
            if (rule := Rule(signature, tuple(chosen), tuple(ties), zeros, positives, idle)).weights(
                seen
            ) is not None:
                return rule
        return None

    @property
    def is_sum(self) -> bool:
        return self.columns == (SUM,)

    def weights(self, seen: Sequence[CountRow]) -> list[float] | None:
        """Return those microbatches' weights, or None if the rule does not cover them."""
        if not all(own.signature == self.signature or own.signature in self.idle for own in seen):
            return None
        if not (table := _table(own for own in seen if own.signature == self.signature)):
            return [0.0] * len(seen)
        if not all(are_proportional(table[head], table[column]) for head, column in self.ties):
            return None
        if any(any(table[column]) for column in self.zeros):
            return None
        if (weights := agreed([table[column] for column in self.columns])) is None:
            return None
        for column in self.positives:
            if any(weight and not count for weight, count in zip(weights, table[column], strict=True)):
                return None
        remaining = iter(weights)
        return [next(remaining) if own.signature == self.signature else 0.0 for own in seen]


def _table(rows: Iterable[CountRow]) -> list[tuple[float, ...]]:
    """Return its columns."""
    return list(zip(*(row.counts for row in rows), strict=True))
