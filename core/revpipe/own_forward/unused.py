"""Learns which of the tensors that forward holds at a cut are used after it, so that only those travel.

Python keeps a local variable until its function returns. A Llama thus holds its embeddings to the end, and
sending them would double the traffic. A tensor is known by the operation that made it, so what was learnt
also holds for batches of other lengths or padding.

If forward does use a tensor that was left behind, it gets other values, and that attempt is thrown away. The
tensor travels from then on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from revpipe.own_forward.log import Log, Maker

Usage = dict[tuple[int, Maker], bool]  # by a cut's key and a tensor, whether it was ever used after the cut


class Updates(NamedTuple):
    usage: Usage
    missed: bool  # forward has used a tensor that was left behind


class UnusedTensors:
    def __init__(self) -> None:
        self._used: Usage = {}
        self._before: Usage = {}  # as the latest attempt found it
        self._updates = Updates({}, False)

    def is_unused(self, key: int, maker: Maker) -> bool:
        return not self._used.get((key, maker), True)

    def note(self, log: Log) -> None:
        """Learn from the log of a forward that has returned, which only the last stage has."""
        usage = self._updates.usage
        for key, position, held in log.stage_ends:
            for number, maker in held:
                known = usage.get((key, maker), self._used.get((key, maker)))
                if not known and (is_used := log.last_read.get(number, -1) >= position) != known:
                    usage[key, maker] = is_used
        self._updates = Updates(usage, self._updates.missed or log.missed)

    def pop_updates(self) -> Updates:
        updates, self._updates = self._updates, Updates({}, False)
        return updates

    def update(self, everyone: list[Updates]) -> bool:
        """Take in what the ranks have learnt in an attempt, and say whether that attempt was right."""
        self._before = self._used
        for usage, _ in everyone:
            self._used = self._used | {key: used or self._used.get(key, False) for key, used in usage.items()}
        return not any(updates.missed for updates in everyone)

    @contextmanager
    def as_before(self) -> Iterator[None]:
        now, self._used = self._used, self._before
        try:
            yield
        finally:
            self._used = now
