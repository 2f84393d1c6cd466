"""Schedules as torch's compute-only CSV: a row a rank, cells like 0F3, 1B0, 2I1 and 2W1."""

import csv
import re
from pathlib import Path

from revpipe.choices import MAX_MICROBATCHES, MAX_RANKS, count
from revpipe.errors import ConfigError
from revpipe.files import read_text
from revpipe.schedule.actions import Pass, Schedule
from revpipe.schedule.checker import check_passes
from revpipe.schedule.generators import MAX_STAGE_MICROBATCHES, generate

_CELL = re.compile(r"([0-9]{1,9})([FBIW])([0-9]{1,9})")


def is_file(schedule: str | Path) -> bool:
    """Say whether a `schedule` argument names a file rather than a built-in schedule."""
    return isinstance(schedule, Path) or schedule.lower().endswith(".csv") or "/" in schedule


def to_csv(schedule: Schedule) -> str:
    return "".join(",".join(map(str, order)) + "\n" for order in schedule.orders)


def from_csv(text: str, name: str) -> Schedule:
    """Parse and check a table. Empty cells are idle slots."""
    orders = []
    for number, row in enumerate(csv.reader(text.splitlines(), skipinitialspace=True), start=1):
        order = []
        for column, raw in enumerate(row, start=1):
            if not (cell := raw.strip()):
                continue
            if not (match := _CELL.fullmatch(cell.upper())):
                raise ConfigError(
                    f"schedule {name}: cell {cell[:40]!r} in line {number}, column {column} "
                    "is not a pass like 0F3, 1B0, 2I1 or 2W1; cells are separated by commas"
                )
            order.append(Pass(int(match[1]), match[2], int(match[3])))
        if order:
            orders.append(tuple(order))
    if not orders:
        raise ConfigError(f"schedule {name} has no passes")

    count(f"the number of rows in {name}", len(orders), MAX_RANKS)
    homes = {p.stage: rank for rank, order in reversed(list(enumerate(orders))) for p in order}
    microbatches = 1 + max(p.microbatch for order in orders for p in order)
    count(f"the number of microbatches in {name}", microbatches, MAX_MICROBATCHES)
    count(f"stages × microbatches in {name}", len(homes) * microbatches, MAX_STAGE_MICROBATCHES)
    for stage in range(len(homes)):
        if stage not in homes:
            raise ConfigError(f"schedule {name} misses the pass {stage}F0")
    schedule = Schedule(name, tuple(orders), tuple(homes[s] for s in range(len(homes))), microbatches)
    check_passes(schedule)
    return schedule


def read_csv(file: str | Path) -> Schedule:
    return from_csv(read_text(Path(file).expanduser()), str(file))


def resolve(
    schedule: str | Path, ranks: int, microbatches: int, chunks_per_rank: int = 1, lag: int | None = None
) -> Schedule:
    """Return the built-in schedule of that name, or the one in that CSV file."""
    if not is_file(schedule):
        return generate(str(schedule), ranks, microbatches, chunks_per_rank, lag)
    table = read_csv(schedule)
    if (table.ranks, table.microbatches) != (ranks, microbatches):
        raise ConfigError(
            f"schedule {schedule} is for {table.ranks} ranks and {table.microbatches} microbatches, "
            f"not {ranks} and {microbatches}"
        )
    return table
