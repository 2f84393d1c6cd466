"""Sizes of memory, as people write and read them."""

import re
from collections.abc import Callable
from functools import cache

from revpipe.choices import count
from revpipe.errors import ConfigError


@cache
def size_reader() -> Callable[[object], int]:
    """Return pydantic's, which is loaded only now, since `make gpu-check` has to run without it."""
    from pydantic import ByteSize, TypeAdapter

    class Bytes(ByteSize):
        """It also takes 2e9 and 8G, and refuses 1,5GB, of which pydantic would read only the 1."""

        byte_string_re = re.compile(r"\s*(\d*\.?\d+(?:e\+?\d+)?)\s*([a-z]+)?\s*$", re.IGNORECASE)
        byte_sizes = ByteSize.byte_sizes | {
            unit.rstrip("b"): size for unit, size in ByteSize.byte_sizes.items()
        }

    return TypeAdapter(Bytes).validate_python


def bytes_in(what: str, size: float | str) -> int:
    """Return a size as a whole number of bytes. It may be text such as `80GiB`, or a float such as 8e9."""
    if isinstance(size, str):
        try:
            size = size_reader()(size)
        except ValueError:
            raise ConfigError(f"{what} must be bytes, or a size such as '80GiB', not {size!r}") from None
    if isinstance(size, float) and 1 <= size < 1e18:
        size = int(size)
    return count(f"{what} (bytes)", size)


def readable(size: float) -> str:
    power, unit = (30, "GiB") if size >= 2**30 else (20, "MiB") if size >= 2**20 else (10, "KiB")
    return f"{size / 2**power:.1f} {unit}"
