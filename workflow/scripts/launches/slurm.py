"""Reads a time and further options as sbatch does."""

import math
import re
import shlex
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator

from revpipe.errors import ConfigError
from revpipe.experiments.parsing import Count, parsed

# The Slurm plugin takes these only as resources, so they go to the site's keys of the same names.
_KEYS = {"-p": "partition", "-A": "account", "-q": "qos", "-C": "constraint", "-M": "clusters", "-t": "time"}


def minutes(value: Any) -> Any:
    """Read M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, where 0 means no limit. The plugin takes M:S for H:M."""
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(value).strip()):
        parts = [int(part) for part in clock[2].split(":")]
        units = (3600, 60, 1) if clock[1] or len(parts) == 3 else (60, 1)
        seconds = 86400 * int(clock[1] or 0) + sum(n * unit for n, unit in zip(parts, units, strict=False))
        value = math.ceil(seconds / 60) or "unlimited"
    return 365 * 1440 if str(value).lower() in ("unlimited", "infinite") else value


def commas(names: Any) -> Any:
    """Join names without spaces, since Slurm would take the one in "short, long" for a part of a name."""
    if isinstance(names, list):
        names = ",".join(map(str, names))
    return (",".join(names.replace(",", " ").split()) or None) if isinstance(names, str) else names


def words(value: Any) -> Any:
    """Split a text as a shell does. A list has a word in each item, but `--name value` counts as two."""
    if not isinstance(value, list):
        return shlex.split(value) if isinstance(value, str) else value
    found = []
    for item in filter(None, value):
        is_pair = str(item).startswith("--") and "=" not in item.split()[0]
        found += item.split(maxsplit=1) if is_pair else [item]
    return found


def _options(items: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each option's name and value. Each is `--name value`, `--name=value`, `-x value` or `-xvalue`."""
    groups: list[list[str]] = []
    for word in parsed(Annotated[list[str], BeforeValidator(shlex.split)], " ".join(items), "sbatch_options"):
        if word.startswith("-") or not groups:
            groups.append([])
        groups[-1].append(word)
    for first, *rest in groups:
        name, value = first.partition("=")[::2] if first.startswith("--") else (first[:2], first[2:])
        if not name.startswith("-"):
            raise ConfigError(f"sbatch_options: {first!r} is no option")
        yield name, " ".join([value, *rest]).strip()


def sbatch_options(items: list[str]) -> dict[str, Any]:
    """Return the site's keys that the options set, and the other options as `sbatch_options`."""
    from snakemake_executor_plugin_slurm.validation import get_forbidden_slurm_options  # slow to import

    keys: dict[str, Any] = {"sbatch_options": []}
    for name, value in _options(items):
        key = _KEYS.get(name, name.removeprefix("--"))
        if key == "time":
            keys["time_limit"] = parsed(Count, minutes(value), name)
        elif key in _KEYS.values():
            keys[key] = value if key == "constraint" else commas(value)
        elif any(re.match(pattern, f"{name} ") for pattern in get_forbidden_slurm_options()):
            raise ConfigError(f"sbatch_options: each job sets {name} for itself")
        else:
            keys["sbatch_options"].append(
                f"{name}={value}" if value and name.startswith("--") else name + value
            )
    return keys
