"""Refuses a model on the meta device whose constructor chose initial values that cannot be made again.

A meta tensor keeps no values, and only `reset_parameters` can be run a second time.
"""

import inspect
from typing import Any

from torch import nn

from revpipe.errors import ConfigError
from revpipe.layers.closures import names_in

_WRITES = frozenset(
    {
        *(name for name in dir(nn.init) if name.endswith("_") and name[0] != "_"),
        "zero_",
        "fill_",
        "mul_",
        "div_",
    }
)
_REPEATED = ("torch", "transformers", "peft", "revpipe")  # the packages whose constructors are known


def reset_of(module: Any) -> Any:
    """nn.MultiheadAttention has only the second spelling."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def lost_values(name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{name} is on the meta device, which has lost the initial values that {cause}; set them in a "
        "reset_parameters() of the module that holds it, or after making the Pipeline"
    )


def initialises(module: nn.Module) -> bool:
    """A write through `.data` leaves no trace in a meta tensor, so the constructor's code is read."""
    return _write_in(type(module)) is not None


def refusal(path: str, module: nn.Module) -> ConfigError:
    kind = type(module)
    return lost_values(path or "the model", f"{kind.__name__}'s constructor gave it with {_write_in(kind)}")


def _write_in(kind: type) -> str | None:
    if reset_of(kind) or hasattr(kind, "post_init"):  # transformers has `_init_weights` in its place
        return None
    waiting, seen = [vars(base).get("__init__") for base in kind.__mro__], set()
    while waiting:
        function = waiting.pop()
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if str(function.__module__).partition(".")[0] not in _REPEATED:
            names = names_in(function.__code__)
            if found := names & _WRITES:
                return min(found)
            waiting += [getattr(kind, name, None) or function.__globals__.get(name) for name in names]
    return None
