"""Learns which of the tensors that forward holds at a cut are used after it, so that only those travel.

Python keeps a local variable until its function returns. A Llama thus holds its embeddings to the end, and
sending them would double the traffic. What was learnt applies only where forward has so far done exactly the
same, on the same shapes. Nothing is left behind if forward later asks for a tensor's values, on which it may
branch.
"""

from revpipe.own_forward.log import Log

Unused = dict[int, frozenset[int]]  # by a cut's key, the tensors that were not used after it
_MOST = 4096


class UnusedTensors:
    def __init__(self) -> None:
        self._unused: Unused = {}
        self._updates: Unused = {}

    def unused(self, key: int) -> frozenset[int]:
        return self._unused.get(key, frozenset())

    def note(self, log: Log) -> None:
        """Learn from the log of a forward that has returned, which only the last stage has."""
        for key, position, held in log.stage_ends:
            predictable = log.last_question < position
            unused = frozenset(n for n in held if predictable and log.last_read.get(n, -1) < position)
            known = self._updates.get(key, self._unused.get(key))
            if known is None or not known <= unused:
                self._updates[key] = unused if known is None else known & unused

    def pop_updates(self) -> Unused:
        updates, self._updates = self._updates, {}
        return updates

    def update(self, updates: Unused) -> None:
        if len(self._unused) + len(updates) > _MOST:
            self._unused.clear()
        self._unused |= updates
