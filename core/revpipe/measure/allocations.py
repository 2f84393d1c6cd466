"""The allocator's events in a recording of the profiler."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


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
