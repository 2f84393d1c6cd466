"""Memory by the allocator's own count. `resident.py` has an independent measure."""

import gc
import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.profiler import record_function

from revpipe import _torch

_MARK = "revpipe.mark"


class Reading(NamedTuple):
    """Bytes above the level at which the meter started."""

    peak: int  # since the reading before
    level: int


@cache
def _allocate_workspaces(device: torch.device) -> object:
    """cuBLAS takes up to 32 MiB at each thread's first product, and autograd has a thread of its own.

    The cache keeps the tensors, which that thread might otherwise free after a meter has started.
    """
    with torch.enable_grad():
        matrix, ones = torch.ones(8, 8, device=device, requires_grad=True), torch.ones(8, 8, device=device)
        product = torch.addmm(matrix[0], matrix, matrix)
        return matrix, ones, product, torch.autograd.grad(product, matrix, ones)


def _active(device: torch.device) -> Reading:
    statistics = torch.cuda.memory_stats(device)
    return Reading(statistics["active_bytes.all.peak"], statistics["active_bytes.all.current"])


def release_cache(device: torch.device) -> None:
    """Hand a GPU's unused memory back to the driver, where NCCL and the next model can have it."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


class Meter:
    """It reads tensor memory at each `mark()` and at its end, from CUDA or the profiler's CPU events.

    On a GPU, a freed tensor counts until its memory can be used again. For a message that is only when NCCL's
    stream has finished with it. On CPU, tensors made before the meter started are not seen, even when they
    are freed, and a tensor that another thread frees counts until the meter ends.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.readings: list[Reading] = []

    def __enter__(self) -> "Meter":
        if self._device.type == "cuda":
            _allocate_workspaces(self._device)
            torch.cuda.synchronize(self._device)
            torch.empty(1, device=self._device)  # an allocation takes back what other streams have let go
            torch.cuda.reset_peak_memory_stats(self._device)
            self._start, self._collecting = _active(self._device).level, gc.isenabled()
            gc.disable()  # old garbage that was freed meanwhile would hide part of the peak
        else:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
            self._profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
            self._profile.__enter__()
            _torch.profile_operators(False)  # they are most of the events, and only allocations are read
        return self

    def mark(self) -> None:
        if self._device.type != "cuda":
            _torch.profile_operators(True)
            with _torch.dispatch_modes_off(), record_function(_MARK):  # under one, it would count twice
                pass
            _torch.profile_operators(False)
            return
        peak, level = _active(self._device)
        self.readings.append(Reading(peak - self._start, level - self._start))
        torch.cuda.reset_peak_memory_stats(self._device)

    def __exit__(self, *error: object) -> None:
        if self._device.type == "cuda":
            if self._collecting:
                gc.enable()
            self.mark()
            return
        self.mark()
        _torch.profile_operators(True)
        self._profile.__exit__(None, None, None)
        results = self._profile.kineto_results
        assert results is not None
        peak = level = 0
        marks = [(event.start_ns(), None) for event in results.events() if event.name() == _MARK]
        for _, nbytes in sorted([*changes(results, self._device), *marks], key=lambda moment: moment[0]):
            if nbytes is None:
                self.readings.append(Reading(peak, level))
                peak = level
            else:
                level += nbytes
                peak = max(peak, level)


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    with Meter(device) as meter:
        work()
    return meter.readings[0].peak


class Change(NamedTuple):
    nanoseconds: int  # by the profiler's clock
    nbytes: int  # negative if memory was freed


def changes(recording: Any, device: torch.device) -> Iterator[Change]:
    """Yield the allocations on that kind of device, and their ends, in the order of time.

    The profiler also reports the end of some blocks that are older than the recording. Those would hide part
    of a peak, so they are left out.
    """
    live: set[int] = set()
    for event in sorted(_allocations(recording.experimental_event_tree()), key=lambda e: e.start_time_ns):
        block = event.extra_fields
        if block.device.type == device.type and (block.alloc_size > 0 or block.ptr in live):
            (live.add if block.alloc_size > 0 else live.remove)(block.ptr)
            yield Change(event.start_time_ns, block.alloc_size)


def _allocations(events: list[Any]) -> Iterator[Any]:
    for event in events:
        if event.name == "[memory]":
            yield event
        yield from _allocations(event.children)
