"""Finds the rank that is to blame when a transfer fails.

A rank that times out knows only whom it waited for, and that rank is usually waiting too. So it
raises an alarm in the process group's store, and every rank that is waiting answers with whom it
waits for. The culprit is a rank that reports an error of its own, or the one that does not answer.
"""

import json
import threading
import time
from contextlib import suppress

import torch.distributed as dist

from revpipe.errors import RankConfigError, RankError, RankStreamError

EVERYONE = -1
_POLL_SECONDS = 0.25
_ROLL_CALL_SECONDS = 2.0
_KINDS = {"ConfigError": RankConfigError, "StreamError": RankStreamError}


class RollCall:
    def __init__(self, store: dist.Store, rank: int, world: int) -> None:
        self._store, self._rank, self._world = dist.PrefixStore("revpipe-watch", store), rank, world
        self.waiting: tuple[int, float] | None = None  # for whom, and since when
        self.alarmed = False  # another rank has failed, or has given up waiting
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._answer, name="revpipe-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(1.0)

    def _answer(self) -> None:
        with suppress(RuntimeError):  # the store went down with its host
            while not self._stop.wait(_POLL_SECONDS):
                waiting = self.waiting
                if waiting and time.monotonic() - waiting[1] > _POLL_SECONDS and self._store.check(["alarm"]):
                    self.report(waiting[0])
                    self.alarmed = True
                    return

    def report(self, status: int | str) -> None:
        """Publish whom this rank waits for, or the error that it met."""
        with suppress(RuntimeError):
            self._store.set(str(self._rank), json.dumps(status))
            self._store.set("alarm", "")

    def blame(self, partner: int, symptom: str, hint: str) -> RankError:
        """Name the rank that is at fault. The `hint` is for when there is none."""
        statuses: dict[int, int | str] = {self._rank: partner}
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        with suppress(RuntimeError):
            while len(statuses) < self._world and time.monotonic() < deadline:
                time.sleep(0.02)
                for rank in set(range(self._world)) - statuses.keys():
                    if self._store.check([str(rank)]):
                        statuses[rank] = json.loads(self._store.get(str(rank)))
                for rank, status in sorted(statuses.items()):
                    if isinstance(status, str):
                        return _KINDS.get(status.partition(":")[0], RankError)(
                            f"rank {rank} failed: {status}"
                        )

        suspect, visited = partner, set()
        while suspect in statuses and suspect not in visited:
            visited.add(suspect)
            suspect = int(statuses[suspect])
        silent = [suspect] if suspect != EVERYONE and suspect not in statuses else []
        silent = silent or [rank for rank in range(self._world) if rank not in statuses]
        if not silent:
            return RankError(f"rank {self._rank} {symptom}, though all ranks answer; {hint}")
        who = ", ".join(f"rank {rank}" for rank in silent[:8])
        return RankError(f"{who} stopped answering (rank {self._rank} {symptom})", tuple(silent))
