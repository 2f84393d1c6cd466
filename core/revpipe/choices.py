"""The names and counts that users choose, and the checks on them."""

import difflib
import re
from collections.abc import Iterable
from numbers import Integral

from revpipe.errors import ConfigError

STREAMS = ("exact", "fp64", "fp32", "bf16", "fp16")
ACTIVATIONS = ("store", "selective", "checkpoint", "nested", "offload", "reverse", "restart", "reverse-stage")

# The built-in data sets:
FOLDERS = ("imagenet", "image-folder")
CIFARS = ("cifar-10", "cifar-100")
TEXTS = ("text", "tokens")
DATASETS = ("digits", "fashion-mnist", *CIFARS, *FOLDERS, *TEXTS)
NEED_A_PATH = (*FOLDERS, *CIFARS, "tokens")
TOKEN_TYPES = ("uint8", "uint16", "uint32", "int32", "int64")

MAX_RANKS = 16_384
MAX_MICROBATCHES = 65_536


def suggestion(value: object, options: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the nearest option, or else all of them."""
    options = list(options)
    near = difflib.get_close_matches(str(value).lower(), options, n=1, cutoff=0.7)
    return f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(options)}"


def choose(what: str, value: object, options: Iterable[str]) -> str:
    """Return the option that `value` spells, in any letter case and with `-` or `_`."""
    spelt = {option.lower().replace("_", "-"): option for option in options}
    key = str(value).strip().lower().replace("_", "-")
    if key not in spelt:
        raise ConfigError(f"unknown {what} {value!r}; {suggestion(value, spelt.values())}")
    return spelt[key]


def count(what: str, value: object, most: int | None = None, least: int = 1) -> int:
    """`value` as a whole number within bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{what} must be a whole number of at least {least}, not {value!r}")
    if most is not None and int(value) > most:
        raise ConfigError(f"{what} is {value}, above the limit of {most}")
    return int(value)


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def dataset_named(what: str, value: object) -> str:
    return choose(what, re.sub(r"(?i)cifar ?(?=\d)", "cifar-", str(value)), DATASETS)
