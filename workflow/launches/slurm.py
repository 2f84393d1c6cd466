"""Reads a time and further options as sbatch does."""

import math
import re
from typing import Any

from snakemake_executor_plugin_slurm.validation import get_forbidden_slurm_options

from revpipe.errors import ConfigError
from revpipe.experiments.values import whole

# The Slurm plugin takes these only as resources, so they go to the site's keys of the same names.
_KEYS = {"-p": "partition", "-A": "account", "-q": "qos", "-C": "constraint", "-M": "clusters", "-t": "time"}


def minutes(what: str, value: Any) -> int:
    """M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, where 0 means no limit. The plugin's parser reads M:S as H:M."""
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(value).strip()):
        parts = [int(part) for part in clock[2].split(":")]
        units = (3600, 60, 1) if clock[1] or len(parts) == 3 else (60, 1)
        seconds = 86400 * int(clock[1] or 0) + sum(n * unit for n, unit in zip(parts, units, strict=False))
        value = math.ceil(seconds / 60) or "unlimited"
    return 365 * 1440 if str(value).lower() in ("unlimited", "infinite") else whole(what, value)


def commas(names: str) -> str:
    """Slurm would take the space in "short, long" for a part of a name."""
    return ",".join(re.findall(r"[^\s,]+", names))


def sbatch_options(items: list[str]) -> dict[str, Any]:
    """The keys that the options set. Each is `--name value`, `--name=value` or `-x value`."""
    keys: dict[str, Any] = {"sbatch_options": []}
    for option in filter(None, re.split(r"\s+(?=--?[a-zA-Z])", " ".join(items).strip())):
        match = re.fullmatch(r"""(--[\w-]+|-\w)[=\s]*(["']?)(.*)\2""", option)
        name, value = (match[1], match[3]) if match else ("", "")
        if (key := _KEYS.get(name, name.removeprefix("--"))) in _KEYS.values():
            keys |= (
                {"time_limit": minutes(name, value)}
                if key == "time"
                else {key: value if key == "constraint" else commas(value)}
            )
        elif not name or any(re.match(pattern, f"{name} ") for pattern in get_forbidden_slurm_options()):
            raise ConfigError(
                f"sbatch_options: {option!r} is no option, or one that each job sets for itself"
            )
        else:
            keys["sbatch_options"].append(name + "=" * bool(value and name.startswith("--")) + value)
    return keys
