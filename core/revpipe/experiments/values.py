"""Numbers, switches and sizes, as people type them in a flag or in `config.yaml`."""

import math
import re
from typing import Any

from revpipe.choices import choose, count
from revpipe.errors import ConfigError

_UNITS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


def real(what: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not (least <= number <= most and math.isfinite(number)):
        span = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ConfigError(f"{what} must be a number {span}, not {value!r}")
    return number


def whole(what: str, value: Any, least: int = 1, most: int | None = 2**40) -> int:
    try:
        if not isinstance(value, bool) and float(value).is_integer():
            value = int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    return count(what, value, most, least)


def switch(what: str, value: Any) -> bool:
    truths = {
        "true": True,
        "yes": True,
        "on": True,
        "1": True,
        "false": False,
        "no": False,
        "off": False,
        "0": False,
    }
    return truths[choose(f"value of {what}:", value, truths)]


def size(what: str, value: Any) -> int:
    if not (match := re.fullmatch(r"([\d.]+(?:e\+?\d+)?)\s*([kmgt]i?)?b?", str(value).strip().lower())):
        raise ConfigError(f"{what} must be a size such as 500MiB, 8GB or a number of bytes, not {value!r}")
    return whole(what, round(real(what, match[1]) * _UNITS[match[2] or ""]), most=None)
