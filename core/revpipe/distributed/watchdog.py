"""Turns a failed, dead or hung rank into an error that names it, on every other rank."""

import re
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from revpipe.distributed.roll_call import EVERYONE, RollCall
from revpipe.errors import RankError, described
from revpipe.spans import span

_NEVER_SENT = 2**20  # a tag
_GLOO_LOST_RANK = re.compile(r"gloo/|[Cc]onnection|[Ss]ocket|[Tt]imed out|[Tt]imeout|did not finish")
_NCCL_LOST_RANK = re.compile(r"ncclRemoteError|remote process exited|was aborted|[Tt]imed out|[Tt]imeout")


def _lost_a_rank(error: RuntimeError) -> bool:
    """Say whether the error points to another rank. Any other error of a transfer is this rank's own failure.

    Only the text tells. Gloo raises plain RuntimeErrors, and NCCL raises one class for a lost partner and for
    local failures, such as a lack of memory.
    """
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return True
    text = str(error)
    return bool((_NCCL_LOST_RANK if "NCCL" in text else _GLOO_LOST_RANK).search(text))


@dataclass
class Failure:
    """What broke a set of process groups, if anything has. Watchdogs that share groups share this."""

    text: str = ""


class Watchdog:
    """`group` is a gloo group of all ranks, or None if there is only one."""

    def __init__(self, group: Any, timeout: timedelta) -> None:
        self._timeout = timeout
        self.failure = Failure()
        self._roll_call: RollCall | None = None
        self.gloo_groups: list[Any] = []  # to hang up on after a failure, and to destroy in the end
        self.users_groups: list[Any] = []  # on which layers wait for each other; only to hang up on
        if group is not None:
            self._roll_call = RollCall(group.get_group_store(), group.rank(), group.size())
            self.gloo_groups.append(group)
            weakref.finalize(self, _close, self._roll_call, self.gloo_groups)

    @contextmanager
    def waiting_for(self, partner: int = EVERYONE, kind: str = "wait") -> Iterator[None]:
        """Wrap every blocking call, to turn a broken or timed-out one into the culprit's name."""
        if not (roll_call := self._roll_call):
            yield
            return
        if self.failure.text:
            raise RankError(f"this pipeline is closed after an earlier failure: {self.failure.text}")
        began = time.monotonic()
        roll_call.waiting = (partner, began)
        try:
            with span(kind):
                yield
        except RuntimeError as error:
            waited = time.monotonic() - began
            timed_out = waited > 0.95 * self._timeout.total_seconds()
            if not (timed_out or _lost_a_rank(error)):
                self._announce(error)
                raise
            roll_call.report(partner)
            self._hang_up()
            if timed_out:
                blame = roll_call.blame(
                    partner, f"timed out after {waited:.0f} s", "is the timeout too short?"
                )
            else:
                blame = roll_call.blame(partner, "lost a connection", f"its error was: {error}")
            self.failure.text = str(blame)
            raise blame from error
        finally:
            roll_call.waiting = None

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Wrap work in the midst of transfers, so that its error is made known to the other ranks at once."""
        try:
            yield
        except BaseException as error:
            if self.users_groups and type(error) is RuntimeError and _lost_a_rank(error):
                with self.waiting_for():  # a layer's own collective broke, so another rank is to blame
                    raise
            self._announce(error)
            raise

    def _announce(self, error: BaseException) -> None:
        if self._roll_call and not self.failure.text:
            self.failure.text = described(error)
            self._roll_call.report(self.failure.text)
            self._hang_up()

    def await_gpu(self) -> None:
        """Wait for the GPU in a way that can time out: a plain synchronisation hangs with a lost partner."""
        if not self._roll_call:
            return
        done, deadline = torch.cuda.Event(), time.monotonic() + self._timeout.total_seconds()
        done.record()
        with self.waiting_for():
            while not done.query():
                if time.monotonic() > deadline or self._roll_call.alarmed:
                    raise RuntimeError("the device did not finish the step")
                time.sleep(5e-5)

    def _hang_up(self) -> None:
        """Make the others' pending calls fail now. Gloo closes a group's connections when a wait expires."""
        for group in (*self.gloo_groups, *self.users_groups):
            for partner in set(dist.get_process_group_ranks(group)) - {dist.get_rank()}:
                with suppress(RuntimeError):
                    work = dist.irecv(torch.zeros(1), partner, group, _NEVER_SENT)
                    assert work is not None
                    work.wait(timedelta(milliseconds=1))


def _close(roll_call: RollCall, gloo_groups: list[Any]) -> None:
    roll_call.close()
    for group in gloo_groups:
        with suppress(ValueError, RuntimeError, AssertionError):  # already gone with the default group
            dist.destroy_process_group(group)
