"""Wall-clock time of work on a device."""

import os
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(device: torch.device, work: Callable[[], object]) -> float:
    began = now(device)
    work()
    return now(device) - began


class Stopwatch:
    """It notes moments in a device's work. On a GPU it records events, so that the GPU never runs dry."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._moments: list[Any] = []

    def mark(self) -> None:
        if self._device.type == "cuda":
            self._moments.append(event := torch.cuda.Event(enable_timing=True))
            event.record()
        else:
            self._moments.append(time.perf_counter())

    def laps(self) -> list[float]:
        """Return the seconds from each mark to the next. It waits for the last."""
        if self._device.type != "cuda":
            return [end - start for start, end in pairwise(self._moments)]
        self._moments[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._moments)]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
