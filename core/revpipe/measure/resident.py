"""The process's resident size, on Linux with glibc, and the malloc settings that bear on it."""

import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_THRESHOLD = "MALLOC_MMAP_THRESHOLD_"
DEFAULT_MALLOC = "REVPIPE_DEFAULT_MALLOC"  # a variable that leaves malloc as it is in a user's own script
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PLUG_BYTES = 12_000


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """Stop malloc from handing freed tensors back, after which each step would fault their pages in again."""
    if _is_glibc() and _THRESHOLD not in os.environ and DEFAULT_MALLOC not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def rss_is_meaningful() -> bool:
    """Only when malloc does hand freed tensors back does the resident size follow them."""
    return _THRESHOLD in os.environ and _is_glibc() and os.access("/proc/self/clear_refs", os.W_OK)


@contextmanager
def _heap_plugged() -> Iterator[None]:
    """Fill the holes that earlier work left. Tensors put into them would stay resident once freed."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.malloc_trim(0)
    end = libc.sbrk(0)
    plugs: list[int] = []
    while libc.sbrk(0) == end and len(plugs) < 2**18:
        plugs.append(libc.malloc(_PLUG_BYTES))
    try:
        yield
    finally:
        for plug in plugs:
            libc.free(ctypes.c_void_p(plug))


def peak_rss_bytes(work: Callable[[], object]) -> int:
    """Return how far the resident size rises during `work`."""

    def status(field: str) -> int:
        found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
        assert found
        return int(found[1]) * 1024

    with _heap_plugged():
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = status("VmRSS")
        work()
        return status("VmHWM") - before
