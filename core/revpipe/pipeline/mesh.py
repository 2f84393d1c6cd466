"""The ranks as replicas × pipeline, their process groups, and what happens when one fails.

Rank r is place `r % ranks` of replica `r // ranks`. Tensors travel on the device's backend. Shapes,
losses and verdicts travel on a gloo group between the hosts, so they never stall a GPU.
"""

import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.profiler import record_function

from revpipe.choices import count
from revpipe.errors import ConfigError, RankError, RevpipeError
from revpipe.pipeline.frames import FRAME_BYTES, as_tensor, framed, overflow, unframed
from revpipe.pipeline.watch import EVERYONE, Watch

T = TypeVar("T")
_NEVER_SENT = 2**20  # a tag


class Mesh:
    def __init__(self, replicas: int, device: torch.device, timeout: float) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise ConfigError(f"timeout must be a positive number of seconds, not {timeout!r}")
        started = dist.is_available() and dist.is_initialized()
        self.world, self.rank = (dist.get_world_size(), dist.get_rank()) if started else (1, 0)
        self.replicas = count("data_parallel", replicas)
        if self.world % self.replicas:
            raise ConfigError(f"data_parallel={replicas} does not divide the {self.world} ranks")
        self.ranks = self.world // self.replicas
        self.replica, self.place = divmod(self.rank, self.ranks)
        self.device, self.timeout = device, timedelta(seconds=timeout)
        self.nccl = started and device.type == "cuda" and "cuda:nccl" in dist.get_backend_config()
        self._failure: str | None = None
        self._groups: dict[tuple[int, ...], Any] = {}
        self._closing: list[Any] = []
        if self.world > 1:
            # Ranks reach this point after unequal start-up work, which a short timeout must not cut off.
            try:
                self.control: Any = _new_group(None, max(self.timeout, timedelta(seconds=60)), "gloo")
            except RuntimeError as error:
                raise RankError(
                    f"rank {self.rank} could not reach the others ({error}); if none has failed, "
                    "set GLOO_SOCKET_IFNAME to the network interface between the nodes"
                ) from error
            self._watch = Watch(self.control.get_group_store(), self.rank, self.world)
            self._closing.append(self.control)
            weakref.finalize(self, _close, self._watch, self._closing)
            self.control.set_timeout(self.timeout)

    def rank_of(self, place: int, replica: int | None = None) -> int:
        return (self.replica if replica is None else replica) * self.ranks + place

    def among_places(self, places: Sequence[int]) -> Any:
        """The group of those places in this rank's replica. All ranks must ask, in the same order."""
        groups = [self._group([self.rank_of(p, r) for p in places]) for r in range(self.replicas)]
        return groups[self.replica]

    def among_replicas(self) -> Any:
        """The group of this place in all replicas. All ranks must ask, in the same order."""
        groups = [self._group([self.rank_of(p, r) for r in range(self.replicas)]) for p in range(self.ranks)]
        return groups[self.place]

    def _group(self, ranks: list[int]) -> Any:
        if len(ranks) == 1:
            return None
        if len(ranks) == self.world and not self.nccl:
            return self.control
        if (key := tuple(ranks)) not in self._groups:
            # NCCL's watchdog aborts the process, so it must not fire before a culprit is named.
            backend, timeout = (
                ("nccl", self.timeout + timedelta(seconds=8)) if self.nccl else ("gloo", self.timeout)
            )
            with self.waiting_for():
                group = _new_group(ranks, timeout, backend)
                if self.rank in ranks and self.nccl:  # NCCL needs a collective before point-to-point calls
                    dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            if self.rank in ranks and not self.nccl:
                self._closing.append(group)
            self._groups[key] = group if self.rank in ranks else None
        return self._groups[key]

    def gather(self, item: T) -> list[T]:
        """Every rank's `item`, on every rank."""
        if self.world == 1:
            return [item]
        # Most items are small, and then one round does where all_gather_object takes two.
        message = framed(item)
        parts = self._gather_bytes(message[:FRAME_BYTES])
        if longest := max(map(overflow, parts)):
            rests = self._gather_bytes(message[FRAME_BYTES:].ljust(longest, b"\0"))
            parts = [part + rest for part, rest in zip(parts, rests, strict=True)]
        return list(map(unframed, parts))

    def _gather_bytes(self, own: bytearray) -> list[bytearray]:
        parts = [bytearray(len(own)) for _ in range(self.world)]
        with self.waiting_for():
            dist.all_gather(list(map(as_tensor, parts)), as_tensor(own), self.control)
        return parts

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
    def together(self) -> Iterator[None]:
        """Local work that may fail. If it does on any rank, all raise, and the mesh stays usable."""
        try:
            yield
        except Exception as error:
            self.gather(self.shareable(error))
            raise
        if failure := next(filter(None, self.gather(None)), None):
            raise failure

    def shareable(self, error: Exception) -> RevpipeError:
        """The error as the other ranks should raise it."""
        if isinstance(error, RevpipeError):
            return error
        return RankError(f"rank {self.rank} failed: {type(error).__name__}: {error}")

    @contextmanager
    def waiting_for(self, peer: int = EVERYONE, span: str = "wait") -> Iterator[None]:
        """Wraps every blocking call, to turn a broken or timed-out one into the culprit's name."""
        if self.world == 1:
            yield
            return
        if self._failure:
            raise RankError(f"this pipeline is closed after an earlier failure: {self._failure}")
        began = time.monotonic()
        self._watch.waiting = (peer, began)
        try:
            with record_function(f"revpipe.{span}"):
                yield
        except RuntimeError as error:
            waited = time.monotonic() - began
            timed_out = waited > 0.95 * self.timeout.total_seconds()
            self._watch.report(peer)
            self._hang_up()
            blame = self._watch.blame(
                peer, f"timed out after {waited:.0f} s" if timed_out else "lost a connection"
            )
            self._failure = str(blame)
            raise blame from error
        finally:
            self._watch.waiting = None

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Work in the midst of transfers. An error here is made known to the other ranks at once."""
        try:
            yield
        except BaseException as error:
            if self.world > 1 and not self._failure:
                self._failure = f"{type(error).__name__}: {error}"
                self._watch.report(self._failure)
                self._hang_up()
            raise

    def await_device(self) -> None:
        """Wait for the GPU in a way that can time out: a plain synchronisation hangs with a lost peer."""
        if not self.nccl or self.world == 1:
            return
        done, deadline = torch.cuda.Event(), time.monotonic() + self.timeout.total_seconds()
        done.record()
        with self.waiting_for():
            while not done.query():
                if time.monotonic() > deadline or self._watch.alarmed:
                    raise RuntimeError("the device did not finish the step")
                time.sleep(5e-5)

    def _hang_up(self) -> None:
        """Make the peers' pending calls fail now. Gloo closes a group's connections when a wait expires."""
        for group in self._closing:
            for peer in set(dist.get_process_group_ranks(group)) - {self.rank}:
                with suppress(RuntimeError):
                    work = dist.irecv(torch.zeros(1), peer, group, _NEVER_SENT)
                    assert work is not None
                    work.wait(timedelta(milliseconds=1))


def _new_group(ranks: list[int] | None, timeout: timedelta, backend: str) -> Any:
    """Gloo's threads inherit Linux's batch policy, so that they never interrupt the thread that computes.

    With a rank on every core, they otherwise stall it for milliseconds at each message.
    """
    polite = False
    if backend == "gloo" and hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            polite = True
    try:
        return dist.new_group(ranks, timeout, backend)
    finally:
        if polite:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _close(watch: Watch, gloo_groups: list[Any]) -> None:
    # NCCL groups stay: destroying one is collective, and garbage collection is not.
    watch.close()
    for group in gloo_groups:
        with suppress(ValueError, RuntimeError, AssertionError):  # already gone with the default group
            dist.destroy_process_group(group)
