"""The control plane: Python objects and errors, shared among all ranks.

Shapes, losses and verdicts travel on a gloo group between the hosts, so they never stall a GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from revpipe.distributed.frames import (
    FRAME_BYTES,
    GATHER_TAG,
    Incoming,
    as_tensor,
    framed,
    overflow,
    unframed,
)
from revpipe.distributed.launch import new_group
from revpipe.distributed.watchdog import Watchdog
from revpipe.errors import ConfigError, RankError, RevpipeError, described

T = TypeVar("T")
_MOST_RANKS_PAIRWISE = 8


class ControlPlane:
    """`members` has each rank's number in the default process group."""

    def __init__(self, rank: int, members: list[int], timeout: float) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise ConfigError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.rank, self.world, self.timeout = rank, len(members), timedelta(seconds=timeout)
        self.members = members
        self.group: Any = None
        self.is_partial = self.world > 1 and self.world < dist.get_world_size()  # the others take no part
        if self.world > 1:
            # Ranks reach this point after unequal start-up work, which a short timeout must not cut off.
            try:
                self.group = new_group(
                    members, max(self.timeout, timedelta(seconds=60)), "gloo", self.is_partial
                )
            except RuntimeError as error:
                raise RankError(
                    f"rank {rank} could not reach the others ({error}); if none has failed, "
                    "set GLOO_SOCKET_IFNAME to the network interface between the nodes"
                ) from error
            self.group.set_timeout(self.timeout)
        self.watchdog = Watchdog(self.group, self.timeout)

    def gather(self, item: T, call: str = "") -> list[T]:
        """Return every rank's `item`, on every rank.

        `call` names the public function that begins with this.
        """
        if self.world == 1:
            return [item]
        # Most items are small, and then one round does where all_gather_object takes two.
        message = framed((call, item))
        try:
            parts = self._gather_bytes(message[:FRAME_BYTES])
        except RankError as error:
            if call:  # the others may have skipped it, and ended
                error.add_note(f"in {call}, which every rank must call")
            raise
        if longest := max(map(overflow, parts)):
            rests = self._gather_bytes(message[FRAME_BYTES:].ljust(longest, b"\0"))
            parts = [part + rest for part, rest in zip(parts, rests, strict=True)]
        calls, items = zip(*map(unframed, parts), strict=True)
        if len(set(calls)) > 1:
            rank = calls.index(made := max(calls))
            other = next(number for number, own in enumerate(calls) if own != made)
            raise ConfigError(f"rank {rank} called {made} and rank {other} did not; every rank must call it")
        return list(items)

    def _gather_bytes(self, own: bytearray) -> list[bytearray]:
        with self.watchdog.waiting_for():
            if self.world > _MOST_RANKS_PAIRWISE:
                parts = [bytearray(len(own)) for _ in range(self.world)]
                dist.all_gather(list(map(as_tensor, parts)), as_tensor(own), self.group)
                return parts
            # A few ranks write to each other directly, which saves the collective's thread and its rounds.
            others = [member for member in self.members if member != self.members[self.rank]]
            incoming = {member: Incoming(len(own), member, self.group, GATHER_TAG) for member in others}
            sends: list[Any] = [dist.isend(as_tensor(own), other, self.group, GATHER_TAG) for other in others]
            parts = [
                incoming[member].wait(self.timeout) if member in incoming else own for member in self.members
            ]
            for work in sends:
                work.wait(self.timeout)
            return parts

    def broadcast(self, item: T | None, rank: int) -> T:
        """Return that rank's `item`, on every rank.

        It suits a large one, of which `gather` would make copies.
        """
        items: list[Any] = [item]
        if self.world > 1:
            with self.watchdog.waiting_for(rank):
                dist.broadcast_object_list(items, self.members[rank], self.group, torch.device("cpu"))
        return items[0]

    def send(self, item: Any, rank: int) -> None:
        """Send it to one rank, which calls `receive`."""
        with self.watchdog.waiting_for(rank):
            dist.send_object_list([item], self.members[rank], self.group, torch.device("cpu"))

    def receive(self, rank: int) -> Any:
        items = [None]
        with self.watchdog.waiting_for(rank):
            dist.recv_object_list(items, self.members[rank], self.group, torch.device("cpu"))
        return items[0]

    def agree(self, what: dict[str, Any]) -> None:
        """Raise on all ranks unless they all hold the same `what`."""
        first, *others = self.gather(what)
        for rank, other in enumerate(others, start=1):
            for key, value in first.items():
                if other.get(key) != value:
                    raise ConfigError(
                        f"ranks differ in {key}: rank 0 has {value}, rank {rank} has {other.get(key)}"
                    )

    @contextmanager
    def together(self, call: str = "") -> Iterator[None]:
        """Wrap local work that may fail. If it does on any rank, all raise, and the ranks stay usable."""
        try:
            yield
        except Exception as error:
            self.gather(self.shareable(error), call)
            raise
        if failure := next(filter(None, self.gather(None, call)), None):
            raise failure

    def on_rank_0(self, work: Callable[[], T]) -> T:
        """Do that work on rank 0 alone. Every rank gets its result, or its error."""
        with self.together():
            result = work() if self.rank == 0 else None
        return self.gather(result)[0]  # type: ignore[return-value]

    def shareable(self, error: Exception) -> RevpipeError:
        """Return the error as the other ranks should raise it."""
        if isinstance(error, RevpipeError):
            return error
        return RankError(f"rank {self.rank} failed: {described(error)}")


ALONE = ControlPlane(0, [0], timeout=1)  # for work that one process does by itself
